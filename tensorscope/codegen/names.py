"""Python names for whatever a file calls its values."""

import builtins
import keyword
import re
from collections.abc import Iterable

_LONGEST = 60
_BUILTINS = frozenset(dir(builtins)) - {"input"}  # many models call their input so


class Namespace:
    """Hands out names that differ from each other and from those that are reserved."""

    def __init__(self, reserved: Iterable[str] = (), *, attributes: bool = False) -> None:
        """Names of attributes hide no builtin, and keep their underscores."""
        self._taken = {*keyword.kwlist, *reserved, *([] if attributes else [*_BUILTINS, "self"])}
        self._attributes = attributes
        self._counts: dict[str, int] = {}

    def claim(self, hint: str, joint: str = "_") -> str:
        """A new name like `hint`. It is ASCII, because Python merges other names by NFKC."""
        stem = re.sub("[^A-Za-z0-9]+", "_", hint)[-_LONGEST:].strip("_") or "value"
        if self._attributes and re.fullmatch("_?[A-Za-z][A-Za-z0-9_]*", hint):
            stem = hint
        name = stem = f"value_{stem}" if stem[0].isdigit() else stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}{joint}{self._counts[stem]}"
        self._taken.add(name)
        return name

    def is_free(self, name: str) -> bool:
        return name not in self._taken

    def reserve(self, name: str) -> None:
        self._taken.add(name)

    def release(self, name: str) -> None:
        """Let a name that was claimed be claimed again."""
        self._taken.discard(name)
