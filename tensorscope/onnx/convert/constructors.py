"""A call that makes a module or a tensor, kept in parts so that a class can take its arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorscope.onnx.lowering.symbols import literal

REPEATED = "*"
"""The callee of a stretch of equal members. Its one argument is their number."""


@dataclass(frozen=True)
class ConstructorArgument:
    """One argument of a constructor, as code."""

    name: str
    text: str
    default: str | None = None
    """Where there is one, the argument goes by keyword, and only if it differs."""


@dataclass(frozen=True)
class Constructor:
    """A call such as `nn.Linear(4, 8)`, whose arguments can become a class's parameters."""

    callee: str
    arguments: tuple[ConstructorArgument, ...] = ()
    members: tuple["Constructor", ...] = ()
    """What a container is given."""
    fixed: str = ""
    """Arguments that never become a class's parameters."""

    def all_arguments(self) -> Iterator[ConstructorArgument]:
        """Every argument, those of the members too."""
        yield from self.arguments
        for member in self.members:
            yield from member.all_arguments()

    def form(self) -> object:
        """What is equal in two constructors that differ only in the values of arguments."""
        names = tuple(argument.name for argument in self.arguments)
        return self.callee, self.fixed, names, tuple(member.form() for member in self.members)

    def text(self, values: Iterator[str]) -> str:
        """The call, with `values` in place of those of `all_arguments`."""
        if not self.callee:
            return self.fixed
        parts = [
            value if argument.default is None else f"{argument.name}={value}"
            for argument, value in zip(self.arguments, values, strict=False)
            if value != argument.default
        ]
        members = [member.text(values) for member in self.members]
        if self.callee == REPEATED:
            return f"*({members[0]} for _ in range({parts[0]}))"
        if members and self.callee != "nn.Sequential":
            is_generated = [member.callee for member in self.members] == [REPEATED]
            members = [members[0][2:-1] if is_generated else f"[{', '.join(members)}]"]
        return f"{self.callee}({', '.join(filter(None, [*members, *parts, self.fixed]))})"


def constructor(
    callee: str, positional: Mapping[str, object], **optional: tuple[object, object]
) -> Constructor:
    """Each optional argument is given as (value, default)."""
    first = (ConstructorArgument(name, literal(value)) for name, value in positional.items())
    rest = (ConstructorArgument(name, *map(literal, pair)) for name, pair in optional.items())
    return Constructor(callee, (*first, *rest))
