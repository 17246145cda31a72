"""What a value is, where the dataflow tells: a size, a mask, an input reshaped, a query."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch

from tensorscope.onnx.convert.node_code import Unit
from tensorscope.onnx.convert.patterns.attention import ATTEND
from tensorscope.onnx.convert.patterns.sizes import Size
from tensorscope.onnx.convert.state_tensors import is_constant
from tensorscope.onnx.lowering.symbols import Value

_MADE_UP = re.compile(r"(s|u|unk_+)\d+|.*_dim_\d+|.*\W.*|.")
_RESULTS = {
    "DynamicQuantizeLinear": ("quantized", "scale", "zero_point"),
    "Range": ("positions",),
    "TopK": ("values", "indices"),
}
_KEEPING = {"Cast", "Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Flatten", "Slice"}
_SCALING = {"Mul", "Div", "Sub", "Where"}
_FARTHEST = 8  # nodes between a softmax and its products, or a product and a projection


def meanings_of(units: Sequence[Unit], inputs: Mapping[str, Value]) -> dict[Value, str]:
    """Names that hold in every method that a value passes through."""
    # A model's only input is its `x`, whatever the file calls it.
    names = {value: name for name, value in inputs.items() if len(inputs) > 1}
    for unit in units:
        op_type, source = _op_type(unit), _source(unit)
        inherited = names.get(source, "") if source else ""
        if op_type in _KEEPING or (op_type in _SCALING and "mask" in inherited):
            names |= dict.fromkeys(unit.writes if inherited else (), inherited)
        names |= zip(unit.writes, _RESULTS.get(op_type, ()), strict=False)
        for value in unit.writes:
            if isinstance(value, Size):
                names[value] = _size_name(value)
            elif value.dtype == torch.bool:
                names.setdefault(value, "mask")
    names.update(_attention(units))
    return names


def _size_name(size: Size) -> str:
    if size.symbol and not _MADE_UP.fullmatch(size.symbol):
        return size.symbol
    if size.source is None:
        return size.hint
    is_length = size.axis == 1 and size.source.rank in (2, 3)
    return "batch" if size.axis == 0 else "length" if is_length else "size"


def _attention(units: Sequence[Unit]) -> Iterator[tuple[Value, str]]:
    """The parts of softmax(query @ key) @ value."""
    makers = {value: unit for unit in units for value in unit.writes}
    for unit in units:
        if unit.body[0].expression.startswith(ATTEND):
            yield from _roles(_tensors(unit)[:3], makers)
        if _op_type(unit) != "MatMul" or len(operands := _tensors(unit)) != 2:
            continue
        probs = _chain(operands[0], makers, {*_KEEPING, "Where"})
        softmax = makers.get(probs[-1])
        if not softmax or _op_type(softmax) != "Softmax" or not softmax.reads:
            continue
        scores = _chain(softmax.reads[0], makers, {*_KEEPING, *_SCALING, "Add"})
        product = makers.get(scores[-1])
        if product and _op_type(product) == "MatMul" and len(factors := _tensors(product)) == 2:
            yield from ((value, "probs") for value in probs)
            yield from ((value, "scores") for value in scores)
            yield from _roles([*factors, operands[1]], makers)


def _roles(operands: Sequence[Value], makers: Mapping[Value, Unit]) -> Iterator[tuple[Value, str]]:
    chains = [_chain(x, makers, {*_KEEPING, "Mul", "Div"}) for x in operands]
    for name, chain in zip(("query", "key", "value"), chains, strict=False):
        yield from ((x, name) for x in chain if sum(x in each for each in chains) == 1)


def _chain(value: Value, makers: Mapping[Value, Unit], through: set[str]) -> list[Value]:
    """`value` and what it was made from, back through nodes of these kinds."""
    chain = [value]
    while len(chain) < _FARTHEST and (unit := makers.get(chain[-1])) and _op_type(unit) in through:
        numbers = [x for x in _tensors(unit) if x.is_floating]
        if not numbers or not all(map(is_constant, unit.attributes)):
            break
        chain.append(numbers[0])
    return chain


def _op_type(unit: Unit) -> str:
    return unit.body[0].origin.op_type


def _tensors(unit: Unit) -> list[Value]:
    return [value for value in unit.reads if not isinstance(value, Size)]


def _source(unit: Unit) -> Value | None:
    """The one tensor that a unit without weights works on."""
    tensors = _tensors(unit)
    return tensors[0] if len(tensors) == 1 and all(map(is_constant, unit.attributes)) else None
