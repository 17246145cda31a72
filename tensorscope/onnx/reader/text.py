"""The names in a file, made readable and unique."""


class Namer:
    """Hands out names that differ from all before: `x`, `x_1`, `x_2`."""

    def __init__(self, separator: str = "_", first: int = 1) -> None:
        self._separator, self._first = separator, first
        self._next: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._next

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._next:
            name = f"{wanted}{self._separator}{self._next[wanted]}"
            self._next[wanted] += 1
        self._next[name] = self._first
        return name


def text(field: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return field.decode(errors="backslashreplace") if isinstance(field, bytes) else field
