"""Allocates names that differ from each other: any text, or Python identifiers."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterable

from torch import nn

MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))
"""What no weight or submodule of a generated class can be called."""

_MAX_LENGTH = 60
_BUILTINS = frozenset(dir(builtins)) - {"input"}  # many models call their input so


class UniqueNames:
    """Hands out each name once: `x`, then `x_1` and `x_2`."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_", first: int = 1) -> None:
        """`first` is the number of the first name that needs one."""
        self._taken, self._separator, self._first = set(taken), separator, first
        self._next: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, and else `wanted` with a number."""
        name = wanted
        while name in self._taken:
            number = self._next.get(wanted, self._first)
            name, self._next[wanted] = f"{wanted}{self._separator}{number}", number + 1
        self._taken.add(name)
        return name

    def is_free(self, name: str) -> bool:
        return name not in self._taken

    def reserve(self, name: str) -> None:
        self._taken.add(name)

    def release(self, name: str) -> None:
        """Let a name that was claimed be claimed again."""
        self._taken.discard(name)


def graph_names(taken: Iterable[str] = ()) -> UniqueNames:
    """For a graph's nodes, ports and clusters: `relu`, then `relu#2`."""
    return UniqueNames(taken, "#", 2)


class Identifiers(UniqueNames):
    """Hands out Python names that resemble any text, and hide no keyword or builtin."""

    def __init__(
        self, reserved: Iterable[str] = (), separator: str = "_", *, attributes: bool = False
    ) -> None:
        """Names of `attributes` may be those of builtins, and keep their underscores."""
        hidden = [] if attributes else [*_BUILTINS, "self"]
        super().__init__([*keyword.kwlist, *reserved, *hidden], separator)
        self._attributes = attributes

    def claim(self, wanted: str) -> str:
        """The name is ASCII, because Python merges other names by NFKC."""
        if self._attributes and is_plain_name(wanted):
            return super().claim(wanted)
        stem = re.sub("[^A-Za-z0-9]+", "_", wanted)[-_MAX_LENGTH:].strip("_") or "value"
        return super().claim(f"value_{stem}" if stem[0].isdigit() else stem)


def is_plain_name(text: str) -> bool:
    """Whether it is an ASCII name that a class does not mangle. It may be a keyword."""
    return re.fullmatch("_?[A-Za-z][A-Za-z0-9_]*", text) is not None


def is_identifier(text: str) -> bool:
    """Whether Python reads it as a name, and as this very name."""
    is_normalized = unicodedata.is_normalized("NFKC", text)
    return text.isidentifier() and is_normalized and not keyword.iskeyword(text)


def camel_case(name: str) -> str:
    """`SelfAttn` for `self_attn`."""
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))
