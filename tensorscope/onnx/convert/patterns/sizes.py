"""Arithmetic on shapes, as Python integers in place of Shape, Gather and Concat tensors."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from tensorscope.onnx.convert.patterns.context import Site
from tensorscope.onnx.convert.state_tensors import is_constant
from tensorscope.onnx.lowering.symbols import SMALL, Code, Value, literal


@dataclass(eq=False, kw_only=True)
class Size(Value):
    """A variable that holds a Python integer."""

    source: Value | None = None
    axis: int = 0
    """Where there is a source, this is `source.shape[axis]`."""
    natural: bool = True
    """It cannot be negative."""

    @property
    def symbol(self) -> str | None:
        """What the file calls this axis."""
        dim = self.source.dims[self.axis] if self.source and self.source.dims else None
        return dim.value if isinstance(dim, ir.SymbolicDim) else None


Item: TypeAlias = int | Size


@dataclass(eq=False, kw_only=True)
class Sizes(Value):
    """A small int64 tensor of known items. Its own line stays only if a tensor is needed."""

    items: np.ndarray

    def tolist(self) -> Code:
        return literal(self.items.tolist())

    def item(self) -> Code:
        return literal(self.items.item()) if self.items.size == 1 else super().item()


def items_of(value: Value | None) -> np.ndarray | None:
    """The elements of `Sizes`, or of a small constant of integers or booleans."""
    if isinstance(value, Sizes):
        return value.items
    if value and is_constant(value) and value.dtype in (torch.int64, torch.bool):
        const = value.const
        return None if const is None else np.array(const, object).reshape(value.shape)  # type: ignore[arg-type]
    return None


def compute(site: Site) -> Value | None:
    """The node's result in terms of sizes, if it reads a shape or works on one."""
    try:
        result = _from_shape(site)
        if result is None:
            result = _from_sizes(site)
    except (IndexError, ValueError, TypeError, KeyError, ZeroDivisionError):
        return None  # a faulty node, or one that takes a size where only a constant is handled
    if result is None or (items := np.array(result, object)).size > SMALL:
        return None
    dtype = ir.DataType.BOOL if site.origin.op_type == "Equal" else ir.DataType.INT64
    if not any(isinstance(item, Size) for item in items.flat):
        return site.node.weight(items.astype(dtype.numpy()), site.output.hint)
    sizes = Sizes("sizes", "variable", ir.TensorType(dtype), ir.Shape(items.shape), items=items)
    return site.define(sizes, f"torch.tensor({sizes.tolist()}, device={site.draft.anchor}.device)")


def _from_shape(site: Site) -> Item | list[Item] | None:
    op_type, inputs = site.origin.op_type, site.origin.inputs
    if op_type in ("Shape", "Size") and (x := inputs[0]):
        if op_type == "Size":
            return site.define(Size("count"), f"{x}.numel()")
        if x.rank is not None:
            axes = range(x.rank)[site.node.get("start") : site.node.get("end")]
            return [_size(site, x, axis) for axis in axes]
    if op_type == "Gather" and inputs[1] and inputs[1].is_number:  # the rank need not be known
        shape = site.node.maker(inputs[0], "Shape")
        if shape and (x := shape.inputs[0]) and x.rank is None:
            is_whole = not shape.attributes.get("start") and "end" not in shape.attributes
            return _size(site, x, inputs[1].const) if is_whole else None
    return None


def _size(site: Site, x: Value, axis: int) -> Item:
    if (fixed := x.size(axis)) is not None:
        return fixed
    return site.define(Size("size", source=x, axis=axis), f"{x}.shape[{literal(axis)}]")


def _from_sizes(site: Site) -> Any:
    node, inputs = site.node, site.origin.inputs
    if not any(isinstance(value, Sizes) for value in inputs):
        return None
    known = [items for value in inputs if (items := items_of(value)) is not None]
    if len(known) < len(inputs):
        return None
    x, *rest = known
    match node.op_type:
        case "Cast" if node["to"] == ir.DataType.INT64:
            return x
        case "Gather":
            return x.take(rest[0].astype(int), node["axis"])
        case "Concat":
            return np.concatenate(known, node["axis"])
        case "Unsqueeze":
            return np.expand_dims(x, tuple(site.origin.axes))  # type: ignore[arg-type]
        case "Squeeze" if not rest or site.origin.axes:
            return x.squeeze(tuple(site.origin.axes or ()) or None)
        case "Reshape":
            return x.reshape(rest[0].tolist())
        case "Transpose":
            return x.transpose(node.get("perm"))
        case "Slice":
            given = [node.get(name) for name in ("starts", "ends", "axes") if node.get(name)]
            return _slice(x, *given or [part.astype(int).tolist() for part in rest])
        case "Where" if x.astype(int).size:
            return np.where(x.astype(bool), *rest)
        case "Equal":
            return np.frompyfunc(_equal, 2, 1)(x, rest[0])
        case name if name in _ARITHMETIC and len(rest) == 1 and not node.get("fmod"):
            return np.frompyfunc(lambda a, b: _combine(site, a, b), 2, 1)(x, rest[0])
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


def _is_natural(item: Item) -> bool:
    return item.natural if isinstance(item, Size) else item >= 0


def _equal(a: Item, b: Item) -> bool:
    """Exporters ask whether a size is -1, to write `expand`."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    if any(isinstance(x, int) and x < 0 and _is_natural(y) for x, y in ((a, b), (b, a))):
        return False
    raise ValueError("Only a run can tell.")


_ARITHMETIC: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "Add": ("{} + {}", operator.add),
    "Sub": ("{} - {}", operator.sub),
    "Mul": ("{} * {}", operator.mul),
    "Div": ("int({} / {})", lambda a, b: math.trunc(a / b)),
    "Mod": ("{} % {}", operator.mod),
    "Max": ("max({}, {})", max),
    "Min": ("min({}, {})", min),
}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def _combine(site: Site, a: Item, b: Item) -> Item:
    op_type = site.origin.op_type
    form, function = _ARITHMETIC[op_type]
    if isinstance(a, int) and isinstance(b, int):
        return function(a, b)
    if b == _NEUTRAL.get(op_type):
        return a
    natural = _is_natural(a) and _is_natural(b)
    if op_type == "Div" and natural:
        form = "{} // {}"
    natural = (natural and op_type != "Sub") or (op_type == "Max" and 0 in (a, b))
    return site.define(Size("size", natural=natural), form.format(literal(a), literal(b)))
