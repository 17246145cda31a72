"""What expressions are made of: symbols, which get their names last, and literals."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code, ExpressionWriter
from tensorscope.errors import LoadError
from tensorscope.onnx.reader.weights import to_numpy, torch_dtype

SMALL = 64
"""A constant with at most this many elements can be read while the code is written."""

# `repr` escapes NUL, so no string from a file can pass for a symbol.
_MARK = re.compile("\0([0-9]+)\0")
_BASES: tuple[type, ...] = (int, float, str, tuple, list)
_numbers = itertools.count()


@dataclass(eq=False)
class Symbol:
    """A variable or an attribute in generated code. In an f-string it stands for itself.

    >>> f"{x}.reshape({shape.tolist()})"  # x.reshape([2, -1]) or x.reshape(shape.tolist())
    """

    hint: str
    kind: Literal["variable", "parameter", "buffer", "field"] = "variable"
    type: ir.TypeProtocol | None = None
    dims: ir.Shape | None = None
    tensor: ir.TensorProtocol | None = None
    constructor: str = ""
    number: int = field(default_factory=lambda: next(_numbers))

    def __str__(self) -> str:
        return f"\0{self.number}\0"

    @property
    def dtype(self) -> torch.dtype | None:
        """The type of the elements, if the file tells it."""
        return None if self.onnx_dtype is None else dtype_in_torch(self.onnx_dtype)

    @property
    def onnx_dtype(self) -> ir.DataType | None:
        """The same as ONNX names it."""
        return (self.type.dtype or None) if self.type else None

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The shape, if its length is known, with None for each size that is not fixed."""
        if self.dims is None:
            return None
        return tuple(size if isinstance(size, int) and size >= 0 else None for size in self.dims)

    @property
    def rank(self) -> int | None:
        """The number of axes, if it is known."""
        return None if self.dims is None else len(self.dims)

    def size(self, axis: int) -> int | None:
        """The size of one axis, if it is fixed."""
        shape = self.shape or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    @property
    def is_floating(self) -> bool:
        """Whether the elements are known to be floating-point numbers."""
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_number(self) -> bool:
        """Whether this is a constant with no axes, which a Python number can stand for."""
        return self.rank == 0 and isinstance(self.const, int | float)

    @property
    def const(self) -> Any:
        """A small constant's content as a Python number or nested lists, else None."""
        tensor = self.tensor
        if tensor is None or tensor.size > SMALL or isinstance(tensor, ir.ExternalTensor):
            return None
        return to_python(to_numpy(tensor))

    def tolist(self) -> Code:
        """An expression for the content as Python data: a literal where it is constant."""
        const = self.const
        return Code(f"{self}.tolist()") if const is None else literal(const)

    def truth(self) -> Code:
        """An expression for `if` to test."""
        return Code(f"{self}")

    def item(self) -> Code:
        """An expression for the only element as a Python number, whatever the rank."""
        const = self.const
        if const is None or np.size(const) != 1:
            return Code(f"{self}.item()")
        return literal(np.asarray(const).item())


def dtype_in_torch(dtype: ir.DataType) -> torch.dtype | None:
    """The dtype that holds this type's elements, or None where torch has none."""
    try:
        return torch_dtype(dtype)
    except LoadError:
        return None


def to_python(array: np.ndarray) -> Any:
    """Like `tolist`, but a float32 takes the fewest digits that give it back: 0.1, 1e-05."""
    if array.dtype == np.float32:
        # The largest would round up, to a number that torch refuses as a float32.
        is_largest = np.abs(array) == np.finfo(np.float32).max
        array = np.where(is_largest, array, array.astype(str).astype(np.float64))
    return array.tolist()


class _SymbolWriter(ExpressionWriter):
    def other(self, item: Any) -> str:
        if isinstance(item, Symbol):
            return str(item)
        if isinstance(item, np.ndarray | np.generic):
            return self.literal(to_python(np.asarray(item)))
        for base in _BASES:  # such as an enum, or a named tuple
            if isinstance(item, base):
                return self.literal(base(item))
        raise TypeError(f"A {type(item).__name__} cannot be written as a literal.")


WRITER = _SymbolWriter()
"""Symbols and `Code` stay expressions, and all else stays data."""
literal, arguments = WRITER.literal, WRITER.arguments


def mentioned(expression: str) -> list[int]:
    """The numbers of the values that an expression reads."""
    return [int(number) for number in _MARK.findall(expression)]


def with_names(expression: str, names: Mapping[int, str]) -> str:
    """The expression as Python, given the name of each value by its number."""
    return _MARK.sub(lambda mark: names[int(mark[1])], expression)
