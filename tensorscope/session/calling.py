"""Traces one call of a scope's model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from tensorscope.errors import ReplayError
from tensorscope.loading.attempts import (
    CONVERTED_FOR_STEPS,
    NO_OP,
    Attempt,
    Plan,
    advances_iterator,
)
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.stepping.rewinding import Rewinder
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer

View = TypeVar("View")

_NOT_TRIED_AGAIN = (
    "The call was not tried again with its NumPy arrays in another form, since it has taken from "
    "an iterator. Convert the arrays yourself."
)


def traced_call(setup: Setup, inputs: Arguments, view: Callable[[Run], View]) -> View:
    """Trace a call, and make it the workspace's latest.

    Args:
        setup: The model, with its hooks and options.
        inputs: The arguments as the user gave them.
        view: Makes what the user holds of a run.
    """
    setup, inputs = setup.for_call(inputs)
    loaded, caller = setup.loaded, _Caller(setup, view)
    if (plan := loaded.plan(inputs)) is None:
        return caller.call(loaded.prepare(inputs))[0]
    return workspace.announce(caller.call_with_arrays(inputs, plan))


class _Caller(Generic[View]):
    """Makes a call once or, if it holds NumPy arrays that the model cannot take, twice."""

    def __init__(self, setup: Setup, view: Callable[[Run], View]) -> None:
        self._setup, self._loaded, self._view = setup, setup.loaded, view

    def call(self, arguments: Arguments, *observers: Observer) -> tuple[View, Run]:
        recording = Recording(self._setup, observers)
        shown = workspace.announce(self._view(recording.run))  # first, so an interrupt leaves it
        return shown, recording.call(self._loaded.model, *arguments)

    def call_with_arrays(self, inputs: Arguments, plan: Plan) -> View:
        loaded = self._loaded
        arguments = loaded.arguments(inputs, plan.tensors_first)
        rewinder, rng = Rewinder(arguments), RngState.now()
        rewinder.begin_turn()
        shown, run = self.call(arguments, rewinder)
        first = _attempt(run)
        if plan.first_note:
            run.record.note(plan.first_note)
        elif first.ran_no_op:
            run.record.add_gap(NO_OP)
            return self._repeated_in_torch(inputs, first, shown)
        if not plan.needs_second(first):
            return shown
        if advances_iterator(loaded.model, arguments):
            run.record.note(_NOT_TRIED_AGAIN)
            return shown
        rewinder.end_turn()
        rewinder.rewind()
        rng.restore()
        second, run = self.call(loaded.arguments(inputs, not plan.tensors_first))
        run.record.note(plan.second_note(first))
        return second if plan.accepts_second(_attempt(run)) else shown

    def _repeated_in_torch(self, inputs: Arguments, first: Attempt, shown: View) -> View:
        """The first call's effects stand, and this one's are undone."""
        snapshot = CallSnapshot.take(self._loaded.model, *self._loaded.converted(inputs))
        with suppress(ReplayError), Isolation("replay") as isolation:
            second, run = self.call(isolation.restore(snapshot), isolation)
            if _attempt(run).reproduces(first):
                run.record.note(CONVERTED_FOR_STEPS)
                return second
        return shown


def _attempt(run: Run) -> Attempt:
    return Attempt(run.error, len(run.record.steps), run.output)
