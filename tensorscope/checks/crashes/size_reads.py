"""Tells which axes of which tensor an expression in a frame has read the sizes of."""

import ast
from typing import Any, NamedTuple

import torch

from tensorscope.checks.crashes.variables import Activation
from tensorscope.checks.operand_names import text

_MAX_HOPS = 8  # from a variable to its assignment or its caller; `n = n` would go on for ever


class SizeRead(NamedTuple):
    """One size of a tensor, a row of them, or its rank if `axes` is None."""

    name: str
    tensor: torch.Tensor
    axes: int | tuple[int, ...] | None

    @property
    def found(self) -> int | tuple[int, ...]:
        if isinstance(self.axes, tuple):
            return tuple(self.tensor.shape[axis] for axis in self.axes)
        return self.tensor.ndim if self.axes is None else self.tensor.shape[self.axes]


def size_read(node: ast.expr, frame: Activation, hops: int = _MAX_HOPS) -> SizeRead | None:
    """What the expression stands for, be it `x.size(1)` or the `t` of `b, t = x.shape`."""
    match node:
        case ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), []):
            return _shape(owner, frame)
        case ast.Call(ast.Attribute(owner, "size"), [index]):
            return _item(_shape(owner, frame), frame.value(index))
        case ast.Attribute(owner, "ndim") | ast.Call(ast.Attribute(owner, "dim" | "ndimension")):
            return _rank(_shape(owner, frame))
        case ast.Call(ast.Name("len"), [owner]):
            return _item(_shape(owner, frame), 0) or _rank(size_read(owner, frame, hops))
        case ast.Call(ast.Name("tuple" | "list" | "int"), [inner]):
            return size_read(inner, frame, hops)
        case ast.Subscript(sizes, index):
            return _item(size_read(sizes, frame, hops), frame.value(index))
        case ast.Name(name) if hops and isinstance(held := frame.value(node), int | tuple):
            read = _variable(name, frame, hops - 1)
            if read is not None and read.found == held:  # else one of them was set again since
                return read
            return _tensor_of_shape(held, frame) if isinstance(held, torch.Size) else None
    return None


def _variable(name: str, frame: Activation, hops: int) -> SizeRead | None:
    if (binding := frame.binding(name)) is not None:
        read = None if binding.is_loop else size_read(binding.source, frame, hops)
        return read if binding.position is None else _item(read, binding.position)
    passed = frame.argument(name)
    return size_read(passed, frame.caller, hops) if passed and frame.caller else None


def _tensor_of_shape(shape: torch.Size, frame: Activation) -> SizeRead | None:
    """A library such as einops asks a backend for the shape, and works on that alone."""
    for outer in frame.outwards():
        for name, x in outer.frame.f_locals.items():
            if _is_regular(x) and x.shape == shape:
                return SizeRead(name, x, tuple(range(x.ndim)))
    return None


def _shape(owner: ast.expr, frame: Activation) -> SizeRead | None:
    x = frame.value(owner)
    return SizeRead(text(owner), x, tuple(range(x.ndim))) if _is_regular(x) else None


def _item(read: SizeRead | None, index: Any) -> SizeRead | None:
    if read is None or not isinstance(read.axes, tuple):
        return None
    exists = isinstance(index, int) and -len(read.axes) <= index < len(read.axes)
    return read._replace(axes=read.axes[index]) if exists or isinstance(index, slice) else None


def _rank(read: SizeRead | None) -> SizeRead | None:
    is_whole = read is not None and read.axes == tuple(range(read.tensor.ndim))
    return read._replace(axes=None) if read is not None and is_whole else None


def _is_regular(x: object) -> bool:
    return isinstance(x, torch.Tensor) and not (x.is_nested or torch.nn.parameter.is_lazy(x))
