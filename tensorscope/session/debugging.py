"""One debugger from start to end: its commands, its breakpoints and what is in view."""

import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

import torch

from tensorscope.errors import UsageError
from tensorscope.record.notation import counted
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.stepping.breakpoints import NONFINITE, BreakpointState, Condition
from tensorscope.stepping.frames import frame_to_show
from tensorscope.stepping.stepper import Stepper
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.sites import invoker, is_machinery, is_users


class DebugSession(Stepper[Recording]):
    """Steps through one call of a scope's model. A `Debugger` is the user's view of it.

    It checks the user's arguments. What it says of the position, it says once the pass is at rest.
    """

    def __init__(self, setup: Setup, arguments: Arguments) -> None:
        self.setup = setup
        self._breakpoints_made = 0
        # A model made only of torch's modules has no line of the user's but this one.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._invoke = invoker(next(x for x in frames if is_users(x.f_code.co_filename)))
        super().__init__(arguments)

    @property
    def run(self) -> Run:
        """That of the current pass, even if it is running."""
        return self.recording.run

    @contextmanager
    def command(self, announce: Callable[[], None]) -> Iterator[Self]:
        """A block that may move the pass. However it ends, `announce` follows with no lock held."""
        if self.is_own_thread:
            raise UsageError("A callback or a condition cannot move the pass that is calling it.")
        try:
            with self.at_rest():
                yield self
        finally:
            announce()

    def goto(self, step: int) -> None:
        if not hasattr(step, "__index__") or step < 0 or (self.done and step > self.position):
            known = counted(self.position + 1, "step")
            raise UsageError(f"There is no step {step!r}: {known} ran, counted from 0.")
        super().goto(operator.index(step))

    def replace_output(self, value: Any) -> None:
        if self.done:
            raise UsageError("The pass has ended. Go back to a step, and change its output.")
        self.pending_output.assign(value)

    def add_breakpoint(
        self,
        pattern: str | Sequence[str],
        when: Condition | str | None,
        hit: int | None,
        on: str,
        exclude: str | Sequence[str] | None,
    ) -> BreakpointState:
        """The arguments are those of `Debugger.break_at`."""
        if on not in ("return", "entry"):
            raise UsageError(f"`on` is 'return' or 'entry', not {on!r}.")
        if not (when is None or callable(when) or when == NONFINITE):
            raise UsageError(f"`when` is a function of a tensor, or 'nonfinite'; got {when!r}.")
        if hit is not None and not (isinstance(hit, int) and hit >= 1):
            raise UsageError(f"`hit` counts from 1; got {hit!r}.")
        target = self.setup.target(pattern, exclude)
        if on == "entry" and any(x.reaches_ops for x in target.selector.patterns):
            raise UsageError("Only a module has an entry. After an op, its inputs are in view too.")
        with self.at_rest():
            self._breakpoints_made += 1
            point = BreakpointState(self._breakpoints_made, target, on == "entry", when, hit)
            self.breakpoints.append(point)
        return point

    @property
    def done(self) -> bool:
        with self.at_rest():
            return self.pause is None and not self.is_running

    @property
    def op(self) -> str:
        with self.at_rest():
            steps = self.run.record.steps
            return steps[-1].op if steps else ""

    @property
    def stack(self) -> list[str]:
        with self.at_rest():
            calls = call.stack() if (call := self.call) else []
        return [call.path for call in calls if call.kind]

    @property
    def inputs(self) -> tuple[Any, ...]:
        with self.at_rest():
            args, kwargs = self.pause.event.arguments if self.pause else ((), {})
        return (*args, *(x for x in kwargs.values() if isinstance(x, torch.Tensor)))

    @property
    def frame(self) -> FrameType | None:
        """The user's innermost frame; after an error, the one that it was raised in."""
        with self.at_rest():
            if self.pause is not None:
                return self.pause.frame
            frames = [frame for frame, _ in traceback.walk_tb(self.run.traceback)]
        return frame_to_show([x for x in reversed(frames) if not is_machinery(x.f_code)])

    @property
    def variables(self) -> dict[str, Any]:
        """Those of `frame`, without the compiler's own, such as a comprehension's `.0`."""
        variables = frame.f_locals if (frame := self.frame) else {}
        return {name: value for name, value in variables.items() if name.isidentifier()}

    def _new_recording(self, observers: Sequence[Observer]) -> Recording:
        return Recording(self.setup, observers, has_body=True)

    def _call_model(self, arguments: Arguments) -> None:
        self._invoke(self.recording.attempt, (self.setup.loaded.model, *arguments), {})

    def _show_error(self, error: Exception | None) -> None:
        self.run.error = error
