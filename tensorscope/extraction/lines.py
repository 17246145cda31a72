"""Statements as lines of Python, inside the `with` blocks that their modes need."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorscope.codegen.names import Namespace
from tensorscope.extraction.statements import OpStatement, Variable
from tensorscope.extraction.torch_calls import TorchCallWriter
from tensorscope.record.notation import dtype_text, shape_text, shortened
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.global_state import Modes
from tensorscope.tracing.source import place

INDENT = "    "
IMPORTS = {
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
}


class LineInContext(NamedTuple):
    text: str
    contexts: tuple[str, ...] = ()


class VariableNames(dict[Variable, str]):
    """Gives each variable a name of its own when it is first asked for."""

    def __init__(self, *reserved: str) -> None:
        self.claim = Namespace([*IMPORTS, *reserved]).claim

    def __missing__(self, variable: Variable) -> str:
        name = self[variable] = self.claim(variable.hint)
        return name


def assignment(statement: OpStatement, writer: TorchCallWriter) -> str:
    """`y = x.relu()`, or `x.relu_()` where the op gives nothing new."""
    call = writer.call(statement.func, statement.arguments)
    if set(statement.makes) <= set(statement.reads):
        return call
    return f"{_targets(statement.result, statement, writer)} = {call}"


def contexts(modes: Modes, grad: bool) -> tuple[str, ...]:
    """`grad` says whether turning gradients off was the model's own doing."""
    casts = (f"torch.autocast({kind!r}, {dtype})" for kind, on, dtype in modes.autocast if on)
    return (*(["torch.no_grad()"] if grad and not modes.grad else []), *casts)


def in_blocks(lines: Iterable[LineInContext]) -> Iterator[str]:
    for opened, group in itertools.groupby(lines, key=lambda line: line.contexts):
        if opened:
            yield f"with {', '.join(opened)}:"
        yield from (INDENT * bool(opened) + line.text for line in group)


def comment(text: str, most: int = 200) -> str:
    """The user's text cannot end the line, and so cannot become code."""
    return "# " + "".join(x if x.isprintable() else "?" for x in shortened(text, most))


def location_text(step: Step) -> str:
    return " ".join(
        filter(
            None,
            [step.module and f"in {step.module}", place(step.site) and f"at {place(step.site)}"],
        )
    )


def type_text(value: Value) -> str:
    return f"{shape_text(value.shape)} {dtype_text(value.dtype)}"


def _targets(
    result: object, statement: OpStatement, writer: TorchCallWriter, top: bool = True
) -> str:
    if isinstance(result, Variable) and result not in statement.reads:
        return writer.name(result)
    if not isinstance(result, tuple | list):
        return "_"
    items = ", ".join(_targets(x, statement, writer, top=False) for x in result)
    if top and len(result) > 1:
        return items
    return f"({items}{',' if len(result) == 1 else ''})"
