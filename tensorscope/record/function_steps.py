"""The steps of code that torch's ops do not show: custom autograd functions and raw kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorscope.record.steps import Step, Value


@dataclass(slots=True, eq=False)
class FunctionStep(Step):
    """The return of a custom autograd function, whose class is `func`, or a kernel's write.

    The ops of the function's forward are steps of their own, just before this one. Its operands
    are its tensor arguments, then what else its kernels could read, then the `returned` values.

    Attributes:
        start: The first step of its forward, or its own number if that has none.
        outer: The custom function that it ran inside.
        modes: The `Modes` that it was called in.
        raw: The positions of the outputs whose elements no op computed.
        overwritten: The arguments in whose memory such an output lies.
    """

    start: int = 0
    outer: FunctionStep | None = None
    modes: Any = None
    raw: frozenset[int] = frozenset()
    overwritten: tuple[Value, ...] = ()

    @property
    def is_kernel(self) -> bool:
        """Whether it is only a write through a pointer, which has no backward of its own."""
        return not isinstance(self.func, type)

    @property
    def returned(self) -> list[Value]:
        """Each output as the last op to touch it left it."""
        return self.operands[len(self.operands) - len(self.outputs) :]


def before_return(step: Step | None, value: Value) -> Value | None:
    """If this is an output that a custom function only handed on, the value that its ops gave."""
    if isinstance(step, FunctionStep) and value.position not in (None, *step.raw):
        return step.returned[value.position or 0]
    return None
