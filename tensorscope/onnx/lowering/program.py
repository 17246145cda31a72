"""The form between operators and text: statements whose symbols have no names yet."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorscope.onnx.hierarchy.scopes import Calls
from tensorscope.onnx.lowering.symbols import Symbol, mentioned, with_names


@dataclass(frozen=True, eq=False)
class SourceNode:
    """The node that statements were written for. All of its statements share this object."""

    name: str
    scope: Calls
    """The calls of the original's modules around the node, outermost first."""
    domain: str
    op_type: str
    opset: int
    inputs: tuple[Symbol | None, ...]
    attributes: Mapping[str, Any]

    @property
    def axes(self) -> list[int] | None:
        """Those of a reduction or a squeeze, which later opsets take as the second input."""
        axes: Any = self.attributes.get("axes")
        if len(self.inputs) > 1 and self.inputs[1]:
            axes = self.inputs[1].const
        return None if axes is None else list(np.ravel(axes).tolist())


@dataclass(frozen=True)
class Statement:
    """`targets = expression`, or the bare expression if there are none."""

    targets: tuple[Symbol, ...]
    expression: str
    origin: SourceNode
    unpacks: bool = False
    """The expression gives a sequence, even for a single target."""


@dataclass(frozen=True)
class CodeBlock:
    """`if`, `else` or `for`. A value that a body assigns may be assigned elsewhere too."""

    expression: str
    """The header without its colon."""
    body: Sequence["Statement | CodeBlock"]
    origin: SourceNode


@dataclass(frozen=True)
class Program:
    """A whole model. Only the weights and fields that it mentions are declared."""

    inputs: Mapping[str, Symbol]
    """By their names in the file."""
    body: Sequence[Statement | CodeBlock]
    outputs: Sequence[Symbol]
    values: Mapping[int, Symbol]
    """Every value by its number."""
    functions: Sequence[Callable[..., Any]] = field(default=())
    """Their source is copied into the file if they are still called."""

    def reads(self, statement: Statement | CodeBlock) -> list[Symbol]:
        """The values in a statement's expression, or in a block's header."""
        return [self.values[number] for number in mentioned(statement.expression)]

    def attributes(self) -> list[Symbol]:
        """The weights and fields that are in use, in the order of first use."""
        used = [value for statement in walk(self.body) for value in self.reads(statement)]
        return [v for v in dict.fromkeys([*used, *self.outputs]) if v.kind != "variable"]


def walk(body: Sequence[Statement | CodeBlock]) -> Iterator[Statement | CodeBlock]:
    """Every statement and block, in the order of the text."""
    for statement in body:
        yield statement
        if isinstance(statement, CodeBlock):
            yield from walk(statement.body)


def assigned(body: Sequence[Statement | CodeBlock]) -> list[Symbol]:
    """The targets of the statements, each once."""
    lines = (line for line in walk(body) if isinstance(line, Statement))
    return list(dict.fromkeys(target for line in lines for target in line.targets))


def rewritten(
    body: Sequence[Statement | CodeBlock], change: Callable[[str], str]
) -> list[Statement | CodeBlock]:
    """The same statements and blocks, with every expression changed."""
    return [
        replace(line, expression=change(line.expression), body=rewritten(line.body, change))
        if isinstance(line, CodeBlock)
        else replace(line, expression=change(line.expression))
        for line in body
    ]


def replace_symbols(expression: str, texts: Mapping[int, str]) -> str:
    """The expression with `texts` in place of some of its values, given by their numbers."""
    return with_names(expression, {n: texts.get(n, f"\0{n}\0") for n in mentioned(expression)})


def substituted(
    body: Sequence[Statement | CodeBlock], values: Mapping[Symbol, Symbol]
) -> list[Statement | CodeBlock]:
    """The same statements and blocks, reading other values."""
    texts = {old.number: str(new) for old, new in values.items()}
    return rewritten(body, lambda expression: replace_symbols(expression, texts))
