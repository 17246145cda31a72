"""What a value is, where the dataflow tells: a size, a mask, an input reshaped, a query."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch

from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.node_code import NodeCode
from tensorscope.onnx.convert.patterns.attention import ATTEND
from tensorscope.onnx.convert.patterns.sizes import SizeVariable
from tensorscope.onnx.convert.state_tensors import is_constant
from tensorscope.onnx.lowering.symbols import Symbol

_GENERATED_NAME = re.compile(r"(s|u|unk_+)\d+|.*_dim_\d+|.*\W.*|.")
_RESULTS = {
    "DynamicQuantizeLinear": ("quantized", "scale", "zero_point"),
    "Range": ("positions",),
    "TopK": ("values", "indices"),
}
_VALUE_PRESERVING = {
    "Cast",
    "Reshape",
    "Transpose",
    "Unsqueeze",
    "Squeeze",
    "Expand",
    "Flatten",
    "Slice",
}
_SCALING = {"Mul", "Div", "Sub", "Where"}
_MAX_DISTANCE = 8  # nodes between a softmax and its products, or a product and a projection


def infer_name_hints(conversion: Conversion) -> None:
    """Names that hold in every method that a value passes through."""
    nodes, inputs = conversion.nodes, conversion.program.inputs
    # A model's only input is its `x`, whatever the file calls it.
    names = {value: name for name, value in inputs.items() if len(inputs) > 1}
    for node in nodes:
        op_type, source = _op_type(node), _source(node)
        inherited = names.get(source, "") if source else ""
        if op_type in _VALUE_PRESERVING or (op_type in _SCALING and "mask" in inherited):
            names |= dict.fromkeys(node.writes if inherited else (), inherited)
        names |= zip(node.writes, _RESULTS.get(op_type, ()), strict=False)
        for value in node.writes:
            if isinstance(value, SizeVariable):
                names[value] = _size_name(value)
            elif value.dtype == torch.bool:
                names.setdefault(value, "mask")
    names.update(_attention(nodes))
    conversion.hints = names


def _size_name(size: SizeVariable) -> str:
    if size.dim_name and not _GENERATED_NAME.fullmatch(size.dim_name):
        return size.dim_name
    if size.source is None:
        return size.hint
    is_length = size.axis == 1 and size.source.rank in (2, 3)
    return "batch" if size.axis == 0 else "length" if is_length else "size"


def _attention(nodes: Sequence[NodeCode]) -> Iterator[tuple[Symbol, str]]:
    """The parts of softmax(query @ key) @ value."""
    makers = {value: node for node in nodes for value in node.writes}
    for node in nodes:
        if node.body[0].expression.startswith(ATTEND):
            yield from _roles(_tensors(node)[:3], makers)
        if _op_type(node) != "MatMul" or len(operands := _tensors(node)) != 2:
            continue
        probs = _chain(operands[0], makers, {*_VALUE_PRESERVING, "Where"})
        softmax = makers.get(probs[-1])
        if not softmax or _op_type(softmax) != "Softmax" or not softmax.reads:
            continue
        scores = _chain(softmax.reads[0], makers, {*_VALUE_PRESERVING, *_SCALING, "Add"})
        product = makers.get(scores[-1])
        if product and _op_type(product) == "MatMul" and len(factors := _tensors(product)) == 2:
            yield from ((value, "probs") for value in probs)
            yield from ((value, "scores") for value in scores)
            yield from _roles([*factors, operands[1]], makers)


def _roles(
    operands: Sequence[Symbol], makers: Mapping[Symbol, NodeCode]
) -> Iterator[tuple[Symbol, str]]:
    chains = [_chain(x, makers, {*_VALUE_PRESERVING, "Mul", "Div"}) for x in operands]
    for name, chain in zip(("query", "key", "value"), chains, strict=False):
        yield from ((x, name) for x in chain if sum(x in each for each in chains) == 1)


def _chain(value: Symbol, makers: Mapping[Symbol, NodeCode], through: set[str]) -> list[Symbol]:
    """`value` and what it was made from, back through nodes of these kinds."""
    chain = [value]
    while (
        len(chain) < _MAX_DISTANCE and (node := makers.get(chain[-1])) and _op_type(node) in through
    ):
        numbers = [x for x in _tensors(node) if x.is_floating]
        if not numbers or not all(map(is_constant, node.attributes)):
            break
        chain.append(numbers[0])
    return chain


def _op_type(node: NodeCode) -> str:
    return node.body[0].origin.op_type


def _tensors(node: NodeCode) -> list[Symbol]:
    return [value for value in node.reads if not isinstance(value, SizeVariable)]


def _source(node: NodeCode) -> Symbol | None:
    """The one tensor that a node without weights works on."""
    tensors = _tensors(node)
    return tensors[0] if len(tensors) == 1 and all(map(is_constant, node.attributes)) else None
