"""Data, calls and assignments as Python source. Text is always data, unless it is `Code`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_list

from tensorscope.codegen.names import is_identifier

_BY_REPR = (
    type(None),
    bool,
    int,
    str,
    bytes,
    range,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


class Code(str):
    """Text that is an expression. Wherever literals are made, a plain `str` is data instead."""

    __slots__ = ()


class ExpressionWriter(ABC):
    """Writes the types of Python and torch that have literals. A subclass writes all others."""

    @abstractmethod
    def other(self, item: Any) -> str:
        """An expression for an object that has no literal, such as a variable."""

    def literal(self, item: Any) -> Code:
        """An expression for `item`, which needs no import but `torch`.

        >>> writer.literal(["it's", float("inf"), torch.int8])
        '["it\\'s", torch.inf, torch.int8]'
        """
        kind = type(item)  # exact, since a subclass's `repr` could be any text
        if kind is Code:
            text = item
        elif kind in _BY_REPR:
            text = repr(item)
        elif item is ...:
            text = "..."
        elif kind is float:
            text = repr(item).replace("inf", "torch.inf").replace("nan", "torch.nan")
        elif kind is complex:
            text = self.call("complex", item.real, item.imag)
        elif kind is torch.device:
            text = self.call("torch.device", str(item))
        elif kind is slice:
            text = self.call("slice", item.start, item.stop, item.step)
        elif kind in (tuple, torch.Size):
            text = f"({self.arguments(*item)}{',' if len(item) == 1 else ''})"
        elif kind in (list, immutable_list):
            text = f"[{self.arguments(*item)}]"
        elif kind is dict:
            pairs = (f"{self.literal(key)}: {self.literal(x)}" for key, x in item.items())
            text = f"{{{', '.join(pairs)}}}"
        else:
            text = self.other(item)
        return Code(text)

    def arguments(self, /, *args: Any, **kwargs: Any) -> Code:
        """What stands between the brackets of a call."""
        keywords = (
            f"{key}={self.literal(x)}" if is_identifier(key) else f"**{self.literal({key: x})}"
            for key, x in kwargs.items()
        )
        return Code(", ".join([*map(self.literal, args), *keywords]))

    def call(self, callee: str, /, *args: Any, **kwargs: Any) -> Code:
        """`callee` is code, and the arguments are data."""
        return Code(f"{callee}({self.arguments(*args, **kwargs)})")

    def assignment(self, target: Any, expression: str) -> str:
        """`target` is a variable, or a tuple of targets into which the result is unpacked."""
        is_several = type(target) is tuple and len(target) > 1
        return f"{self.arguments(*target) if is_several else self.literal(target)} = {expression}"

    def empty_tensor(self, shape: Any, dtype: torch.dtype, **options: Any) -> Code:
        """A tensor whose elements are loaded later, or play no part."""
        typed = {} if dtype is torch.float32 else {"dtype": dtype}
        return self.call("torch.empty", shape, **typed, **options)
