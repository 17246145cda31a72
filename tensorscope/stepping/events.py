"""The points at which a pass can pause, and the goals that choose among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tensorscope.record.steps import ModuleCall, Step
from tensorscope.torch_compat.nesting import Arguments

EventKind = Literal["op", "entry", "return", "tap", "node"]


@dataclass(slots=True)
class Event:
    """One point of a pass: an op, a tap, an ONNX node, or a module's entry or return."""

    moment: int  # events are numbered from 1, and a faithful replay numbers them alike
    kind: EventKind
    name: str  # as a hook would call this point
    call: ModuleCall | None
    arguments: Arguments
    output: Any = None
    step: Step | None = None  # for an op
    error: Exception | None = None  # for an op that failed


Goal = Callable[[Event], bool]


def the_end(event: Event) -> bool:
    return False


def next_op(event: Event) -> bool:
    return event.kind == "op"


def step_number(number: int) -> Goal:
    return lambda event: event.step is not None and event.step.index >= number


def moment(number: int) -> Goal:
    return lambda event: event.moment >= number


def return_of(call: ModuleCall | None) -> Goal:
    """If the call ends in an error that the model catches, the first event after that."""
    return lambda event: call is not None and call.stop is not None


def over_next_module() -> Goal:
    """The return of the next module to be entered, unless an op comes first."""
    goal: Goal | None = None

    def reached(event: Event) -> bool:
        nonlocal goal
        if goal is None and event.kind == "entry":
            goal = return_of(event.call)
        return goal(event) if goal else next_op(event)

    return reached
