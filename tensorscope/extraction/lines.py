"""What the lines of recorded ops need: variable names, `with` blocks for modes, and notes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorscope.codegen.lines import IMPORTS, block
from tensorscope.codegen.names import Identifiers
from tensorscope.extraction.statements import Variable
from tensorscope.record.notation import dtype_text, shape_text
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.global_state import Modes
from tensorscope.tracing.source import place


class LineInContext(NamedTuple):
    """A line of code, and the context managers that it runs under."""

    text: str
    contexts: tuple[str, ...] = ()


class VariableNames(dict[Variable, str]):
    """Gives each variable a name of its own when it is first asked for."""

    def __init__(self, *reserved: str) -> None:
        self.claim = Identifiers([*IMPORTS, *reserved]).claim

    def __missing__(self, variable: Variable) -> str:
        name = self[variable] = self.claim(variable.hint)
        return name


def contexts(modes: Modes, grad: bool) -> tuple[str, ...]:
    """`grad` says whether turning gradients off was the model's own doing."""
    casts = (f"torch.autocast({kind!r}, {dtype})" for kind, on, dtype in modes.autocast if on)
    return (*(["torch.no_grad()"] if grad and not modes.grad else []), *casts)


def in_blocks(lines: Iterable[LineInContext]) -> Iterator[str]:
    for opened, group in itertools.groupby(lines, key=lambda line: line.contexts):
        texts = (line.text for line in group)
        yield from block(f"with {', '.join(opened)}", texts) if opened else texts


def location_text(step: Step) -> str:
    return " ".join(
        filter(
            None,
            [step.module and f"in {step.module}", place(step.site) and f"at {place(step.site)}"],
        )
    )


def type_text(value: Value) -> str:
    return f"{shape_text(value.shape)} {dtype_text(value.dtype)}"
