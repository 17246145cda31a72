"""Traces one call of a scope's model."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tensorscope.loading.arrays import Attempt, has_arrays
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.stepping.rewinding import Rewinder
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer

View = TypeVar("View")


def traced_call(setup: Setup, inputs: Arguments, view: Callable[[Run], View]) -> View:
    """Trace a call, and make it the workspace's latest.

    A call that works with its NumPy arrays is made once. One that fails is undone, and made again
    with tensors.

    Args:
        setup: The model, with its hooks and options.
        inputs: The arguments as the user gave them.
        view: Makes what the user holds of a run.
    """
    loaded = setup.loaded.taking(inputs[1])
    setup = setup if loaded is setup.loaded else replace(setup, loaded=loaded)

    def attempt(arguments: Arguments, *observers: Observer) -> tuple[View, Attempt]:
        recording = Recording(setup, observers)
        shown = workspace.announce(view(recording.run))  # first, so that an interrupt leaves it
        run = recording.call(loaded.model, *arguments)
        return shown, Attempt(run.error, len(run.record.steps))

    if loaded.takes_only_tensors or not has_arrays(inputs):
        return attempt(loaded.prepare(inputs))[0]
    arguments = loaded.moved(inputs)
    rewinder, rng = Rewinder(arguments), RngState.now()
    rewinder.begin_turn()
    first, with_arrays = attempt(arguments, rewinder)
    if not with_arrays.may_need_tensors:
        return first
    rewinder.end_turn()
    rewinder.rewind()
    rng.restore()
    second, with_tensors = attempt(loaded.converted(inputs))
    return second if with_tensors.is_better_than(with_arrays) else workspace.announce(first)
