"""Arithmetic on shapes, as Python integers in place of Shape, Gather and Concat tensors."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.convert.patterns.context import PatternContext
from tensorscope.onnx.convert.state_tensors import is_constant
from tensorscope.onnx.lowering.symbols import SMALL, Symbol, literal

_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


@dataclass(eq=False, kw_only=True)
class SizeVariable(Symbol):
    """A variable that holds a Python integer, or the result of comparing two."""

    source: Symbol | None = None
    axis: int = 0
    """Where there is a source, this is `source.shape[axis]`."""
    natural: bool = True
    """It cannot be negative."""

    @property
    def dim_name(self) -> str | None:
        """What the file calls this axis."""
        dim = self.source.dims[self.axis] if self.source and self.source.dims else None
        return dim.value if isinstance(dim, ir.SymbolicDim) else None


SizeItem: TypeAlias = int | SizeVariable


@dataclass(eq=False, kw_only=True)
class SizeTensor(Symbol):
    """A small integer tensor of known items. Its own line stays only if a tensor is needed."""

    items: np.ndarray

    def tolist(self) -> Code:
        return literal(self.items.tolist())

    def truth(self) -> Code:
        return self.item()

    def item(self) -> Code:
        return literal(self.items.item()) if self.items.size == 1 else super().item()


def items_of(value: Symbol | None) -> np.ndarray | None:
    """The elements of `SizeTensor`, or of a small constant of integers or booleans."""
    if isinstance(value, SizeTensor):
        return value.items
    if value and is_constant(value) and value.dtype in (torch.int64, torch.int32, torch.bool):
        const = value.const
        return None if const is None else np.array(const, object).reshape(value.shape)  # type: ignore[arg-type]
    return None


def compute(context: PatternContext) -> Symbol | None:
    """The node's result in terms of sizes, if it reads a shape or works on one."""
    try:
        result = _from_shape(context)
        if result is None:
            result = _from_sizes(context)
        if result is None or (items := np.array(result, object)).size > SMALL:
            return None
        return _tensor_of(context, items)
    except (IndexError, ValueError, TypeError, KeyError, ArithmeticError):
        return None  # a faulty node, or one that takes a size where only a constant is handled


def split(context: PatternContext, count: int) -> list[Symbol] | None:
    """The parts of a shape, as TensorFlow's `unstack` and `split` take them."""
    x, *rest = context.origin.inputs
    if context.origin.op_type != "Split" or not isinstance(x, SizeTensor) or x.items.ndim != 1:
        return None
    given = rest[0].const if rest and rest[0] else context.node.get("split")
    lengths = given or ([] if rest else [x.items.size // count] * count)
    if len(lengths) != count or sum(lengths) != x.items.size or min(lengths) < 1:
        return None
    return [_tensor_of(context, part) for part in np.split(x.items, np.cumsum(lengths)[:-1])]


def _dtype(context: PatternContext) -> ir.DataType:
    match context.origin.op_type, context.origin.inputs:
        case name, _ if name in _COMPARISONS:
            return ir.DataType.BOOL
        case "Cast", _:
            return ir.DataType(context.node["to"])
        case "Shape" | "Size", _:
            return ir.DataType.INT64
        case ("Where", (_, x, _)) | (_, (x, *_)) if x and x.onnx_dtype:
            return x.onnx_dtype
    return ir.DataType.INT64


def _tensor_of(context: PatternContext, items: np.ndarray) -> Symbol:
    dtype = _dtype(context)
    if not any(isinstance(item, SizeVariable) for item in items.flat):
        return context.node.weight(items.astype(dtype.numpy()), context.output.hint)
    sizes = SizeTensor(
        "sizes", "variable", ir.TensorType(dtype), ir.Shape(items.shape), items=items
    )
    narrow = "dtype=torch.int32, " * (dtype == ir.DataType.INT32)
    device = f"device={context.builder.anchor}.device"
    return context.define(sizes, f"torch.tensor({sizes.tolist()}, {narrow}{device})")


def _from_shape(context: PatternContext) -> SizeItem | list[SizeItem] | None:
    op_type, inputs = context.origin.op_type, context.origin.inputs
    if op_type in ("Shape", "Size") and (x := inputs[0]):
        if op_type == "Size":
            return context.define(SizeVariable("count"), f"{x}.numel()")
        if x.rank is not None:
            axes = range(x.rank)[context.node.get("start") : context.node.get("end")]
            return [_size(context, x, axis) for axis in axes]
    if op_type in ("Gather", "Slice") and (x := _measured(context, inputs[0])):
        match op_type, [value and value.const for value in inputs[1:]]:
            case "Gather", [int(axis)]:
                return _size(context, x, axis)
            case "Gather", [[*taken]] if all(isinstance(axis, int) for axis in taken):
                return [_size(context, x, axis) for axis in taken]
            case "Slice", [[start], [end], *rest] if end == start + 1 != 0:
                return [_size(context, x, start)] if rest[1:] in ([], [[1]]) else None
    return None


def _measured(context: PatternContext, shape: Symbol | None) -> Symbol | None:
    """The tensor of unknown rank whose whole shape this is. Single axes can still be read."""
    cast = context.node.maker(shape, "Cast")
    if cast and cast.attributes["to"] in _INTEGERS:
        return _measured(context, cast.inputs[0])
    maker = context.node.maker(shape, "Shape")
    if not maker or maker.attributes.get("start") or "end" in maker.attributes:
        return None
    return x if (x := maker.inputs[0]) and x.rank is None else None


def _size(context: PatternContext, x: Symbol, axis: int) -> SizeItem:
    if (fixed := x.size(axis)) is not None:
        return fixed
    return context.define(SizeVariable("size", source=x, axis=axis), f"{x}.shape[{literal(axis)}]")


def _from_sizes(context: PatternContext) -> Any:
    node, inputs = context.node, context.origin.inputs
    if not any(isinstance(value, SizeTensor) for value in inputs):
        return None
    known = [items for value in inputs if (items := items_of(value)) is not None]
    if len(known) < len(inputs):
        return None
    x, *rest = known
    is_boolean = any(value and value.dtype == torch.bool for value in inputs)
    match node.op_type:
        case "Cast" if node["to"] in _INTEGERS and not is_boolean:
            return x
        case "Not":
            return np.frompyfunc(lambda a: _negate(context, a), 1, 1)(x)
        case "Neg":
            return np.frompyfunc(functools.partial(_combine, context, "Mul", -1), 1, 1)(x)
        case name if name in _REDUCTIONS and x.ndim == 1 and x.size and not is_boolean:
            is_whole = context.origin.axes in ([0], [-1]) or not (rest or context.origin.axes)
            if not is_whole or node.get("noop_with_empty_axes"):
                return None
            total = functools.reduce(functools.partial(_combine, context, _REDUCTIONS[name]), x)
            return [total] if node["keepdims"] else total
        case "Gather":
            return x.take(rest[0].astype(int), node["axis"])
        case "Concat":
            return np.concatenate(known, node["axis"])
        case "Unsqueeze":
            return np.expand_dims(x, tuple(context.origin.axes))  # type: ignore[arg-type]
        case "Squeeze" if not rest or context.origin.axes:
            return x.squeeze(tuple(context.origin.axes or ()) or None)
        case "Reshape":
            return x.reshape(rest[0].tolist())
        case "Transpose":
            return x.transpose(node.get("perm"))
        case "Slice":
            given = [node.get(name) for name in ("starts", "ends", "axes") if node.get(name)]
            return _slice(x, *given or [part.astype(int).tolist() for part in rest])
        case "Where" if x.astype(int).size:
            return np.where(x.astype(bool), *rest)
        case name if name in _COMPARISONS:
            return np.frompyfunc(functools.partial(_compare, context, name), 2, 1)(x, rest[0])
        case name if name in _ARITHMETIC and len(rest) == 1 and not node.get("fmod"):
            return np.frompyfunc(functools.partial(_combine, context, name), 2, 1)(x, rest[0])
    return None


def _slice(
    x: np.ndarray,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> np.ndarray:
    index = [slice(None)] * x.ndim
    spans = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in spans:
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _is_natural(item: SizeItem) -> bool:
    return item.natural if isinstance(item, SizeVariable) else item >= 0


_COMPARISONS: dict[str, tuple[str, Callable[[int, int], bool]]] = {
    "Equal": ("==", operator.eq),
    "Less": ("<", operator.lt),
    "LessOrEqual": ("<=", operator.le),
    "Greater": (">", operator.gt),
    "GreaterOrEqual": (">=", operator.ge),
}


def _compare(context: PatternContext, op_type: str, a: SizeItem, b: SizeItem) -> SizeItem:
    """Exporters ask whether a size is -1 to write `expand`, and whether it is 1 for `squeeze`."""
    sign, function = _COMPARISONS[op_type]
    if isinstance(a, int) and isinstance(b, int):
        return function(a, b)
    pairs = (a, b), (b, a)
    if sign == "==" and any(isinstance(x, int) and x < 0 and _is_natural(y) for x, y in pairs):
        return False
    return context.define(SizeVariable("holds"), f"{literal(a)} {sign} {literal(b)}")


def _negate(context: PatternContext, a: SizeItem) -> SizeItem:
    return not a if isinstance(a, int) else context.define(SizeVariable("holds"), f"not {a}")


def divide_toward_zero(a: int, b: int) -> int:
    """With `int(a / b)`, an export would keep the sizes of its example."""
    return a // b if a * b >= 0 else -(-a // b)


_ARITHMETIC: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "Add": ("{} + {}", operator.add),
    "Sub": ("{} - {}", operator.sub),
    "Mul": ("{} * {}", operator.mul),
    "Div": ("{} // {}", divide_toward_zero),
    "Mod": ("{} % {}", operator.mod),
    "Max": ("max({}, {})", max),
    "Min": ("min({}, {})", min),
}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def _combine(context: PatternContext, op_type: str, a: SizeItem, b: SizeItem) -> SizeItem:
    form, function = _ARITHMETIC[op_type]
    if isinstance(a, int) and isinstance(b, int):
        return function(a, b)
    if b == _NEUTRAL.get(op_type):
        return a
    natural = _is_natural(a) and _is_natural(b)
    if op_type == "Div" and not natural:
        code = context.node.call(divide_toward_zero, a, b)
        return context.define(SizeVariable("size", natural=False), code)
    natural = (natural and op_type != "Sub") or (op_type == "Max" and 0 in (a, b))
    return context.define(
        SizeVariable("size", natural=natural), form.format(literal(a), literal(b))
    )
