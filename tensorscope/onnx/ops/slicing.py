"""Slices and lookups along one axis, as subscripts wherever Python has one."""

from collections.abc import Mapping

import numpy as np
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import SMALL, Symbol, literal
from tensorscope.onnx.ops.shapes import span
from tensorscope.onnx.ops.unsigned import in_int64

OPEN_END = 2**31 - 1
"""Exporters write this, or a larger number, for an open end."""


def subscript(x: Symbol, parts: Mapping[int, str]) -> str | None:
    """`x[:, part]` for a part on each of some axes, or None if their order is not known."""
    if min(parts) < 0 <= max(parts):
        if x.rank is None:
            return None
        parts = {axis + x.rank if axis < 0 else axis: part for axis, part in parts.items()}
    if min(parts) >= 0:
        return f"{x}[{', '.join(parts.get(axis, ':') for axis in range(max(parts) + 1))}]"
    return f"{x}[..., {', '.join(parts.get(axis, ':') for axis in range(min(parts), 0))}]"


@operator("Gather")
def gather(node: OpNode, x: Symbol, indices: Symbol) -> str | None:
    index = indices.item() if indices.is_number else literal(indices)
    return subscript(x, {node.axis(x): index})


@operator("Slice", until=9)
def slice_by_attributes(node: OpNode, x: Symbol) -> str:
    starts, ends = node["starts"], node["ends"]
    axes, steps = node.get("axes", list(range(len(starts)))), [1] * len(starts)
    return _plain(x, starts, ends, axes, steps) or node.call(slice_axes, x, starts, ends, axes)


@operator("Slice", since=10)
@in_int64()
def slice_(
    node: OpNode,
    x: Symbol,
    starts: Symbol,
    ends: Symbol,
    axes: Symbol | None = None,
    steps: Symbol | None = None,
) -> str:
    count = next(filter(None, (v.size(0) for v in (starts, ends, axes, steps) if v)), None)
    if count:
        dims = axes.const if axes else list(range(count))
        strides = steps.const if steps else [1] * count
        if text := _plain(x, _elements(starts, count), _elements(ends, count), dims, strides):
            return text
    lists = {name: v.tolist() for name, v in (("dims", axes), ("steps", steps)) if v}
    return node.call(slice_axes, x, starts.tolist(), ends.tolist(), **lists)


def slice_axes(
    x: torch.Tensor,
    starts: list[int],
    ends: list[int],
    dims: list[int] | None = None,
    steps: list[int] | None = None,
) -> torch.Tensor:
    """Slice several axes. A step may be negative."""
    ranges = zip(dims or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for dim, start, end, step in ranges:
        size, index = x.shape[dim], [slice(None)] * x.ndim
        if step < 0:
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            x, start, end = x.flip(dim), size - 1 - start, size - 1 - end
        index[dim] = slice(max(start, -size), max(end, -size), min(abs(step), size + 1))
        x = x[tuple(index)]
    return x


def _elements(vector: Symbol, count: int) -> list[int | Code]:
    if vector.const is not None:
        return list(np.ravel(vector.const).tolist())
    if count == 1:
        return [vector.item()]
    return [Code(f"{vector.tolist()}[{index}]") for index in range(count)]


def _plain(
    x: Symbol,
    starts: list[int | Code],
    ends: list[int | Code],
    axes: list[int] | None,
    steps: list[int] | None,
) -> str | None:
    if not axes or not steps or not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    if max(map(abs, axes)) > (x.rank or SMALL):
        return None
    if (starts, steps) == ([-1], [-1]) and isinstance(ends[0], int) and ends[0] <= -OPEN_END:
        return f"{x}.flip({literal(axes[0])})"
    if min(steps) < 1 or max(steps) >= OPEN_END:
        return None
    parts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, last = (0 if isinstance(at, int) and at <= -OPEN_END else at for at in (start, end))
        is_open = isinstance(last, int) and last >= OPEN_END
        parts[axis] = span(first or None, None if is_open else last, None if step == 1 else step)
    return subscript(x, parts)
