"""A forward pass that is held paused while the notebook goes on."""

import operator
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

import torch

from tensorscope.api.breakpoint import Breakpoint
from tensorscope.api.live import Live
from tensorscope.api.trace import Trace, run_of
from tensorscope.errors import UsageError
from tensorscope.record.notation import counted
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.stepping.breakpoints import NONFINITE, Condition, Trap
from tensorscope.stepping.frames import frame_to_show
from tensorscope.stepping.stepper import Session
from tensorscope.tracing.observer import Arguments, Observer
from tensorscope.tracing.sites import invoker, is_machinery, is_users
from tensorscope.views.reports.debugger import debugger_report, source_text


class Debugger(Live):
    """`scope.debug` makes one. Each command returns the debugger, which shows where it is.

    >>> dbg = scope.debug(ids)
    >>> dbg.break_at("*.h.3.attn")
    >>> dbg.resume()
    >>> dbg.output = dbg.output[0] * 0
    """

    def __init__(self, setup: Setup, arguments: Arguments) -> None:
        self._setup = setup
        self._made = 0  # breakpoints so far
        # A model made only of torch's modules has no line of the user's but this one.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        from_here = invoker(next(x for x in frames if is_users(x.f_code.co_filename)))

        def set_up(observers: Sequence[Observer]) -> Recording:
            return Recording(setup, observers, has_body=True)

        def perform(recording: Recording) -> None:
            from_here(recording.attempt, (setup.loaded.model, *arguments), {})

        self._live = Session(arguments, set_up, perform)
        self._trace = Trace(self._live.run.run)
        weakref.finalize(self, self._live.stop)  # the thread holds the session, but never this
        try:
            with self._moving() as session:
                session.start()
        except BaseException:  # nobody gets the debugger, so nobody else can stop it
            self._live.stop()
            raise

    def step(self) -> Self:
        """Run one op."""
        with self._moving() as session:
            session.step()
        return self

    def next(self) -> Self:
        """Run over the next module, or one op if that comes first."""
        with self._moving() as session:
            session.next()
        return self

    def out(self) -> Self:
        """Run to the end of this module."""
        with self._moving() as session:
            session.out()
        return self

    def into(self) -> Self:
        """Open the op that just ran, if torch wrote it in Python, and pause at its first step."""
        with self._moving() as session:
            session.into()
        return self

    def resume(self, *, backwards: bool = False) -> Self:
        """Run to the next breakpoint or the end; backwards, to the previous one or step 0.

        Args:
            backwards: Whether to go back, which replays the pass.
        """
        with self._moving() as session:
            if not backwards:
                session.resume()
            elif session.position >= 0:
                session.resume_backwards()
        return self

    def back(self) -> Self:
        """Go to the step before this one."""
        with self._moving() as session:
            if session.position >= 0:
                session.goto(max(session.position - 1, 0))
        return self

    def goto(self, step: int) -> Self:
        """Pause after that step. Going back replays the pass, and drops any edits made later.

        Args:
            step: The step's number, counted from 0.
        """
        with self._moving() as session:
            if not hasattr(step, "__index__") or step < 0 or (self.done and step > self.position):
                known = counted(self.position + 1, "step")
                raise UsageError(f"There is no step {step!r}: {known} ran, counted from 0.")
            session.goto(operator.index(step))
        return self

    def stop(self) -> Self:
        """Abandon the pass. As after an interrupt, what it has done to buffers so far stays."""
        self._live.stop()
        self._announce()
        return self

    def break_at(
        self,
        pattern: str | Sequence[str] = "*:*",
        *,
        when: Condition | str | None = None,
        hit: int | None = None,
        on: str = "return",
        exclude: str | Sequence[str] | None = None,
    ) -> Breakpoint:
        """Pause after the ops and taps that match, or as a matching module returns.

        Args:
            pattern: A glob, or several, as for `scope.hook`. By default it is every op.
            when: A function of the first tensor there, or "nonfinite". Pause only if that holds.
            hit: Pause only at that match, counted from 1.
            on: "return", or "entry" to pause before a module runs.
            exclude: Globs for what is not to match.

        Returns:
            The breakpoint, which can be disabled or removed.

        >>> dbg.break_at("*.mlp", when=lambda t: t.abs().max() > 50)
        """
        if on not in ("return", "entry"):
            raise UsageError(f"`on` is 'return' or 'entry', not {on!r}.")
        if not (when is None or callable(when) or when == NONFINITE):
            raise UsageError(f"`when` is a function of a tensor, or 'nonfinite'; got {when!r}.")
        if hit is not None and not (isinstance(hit, int) and hit >= 1):
            raise UsageError(f"`hit` counts from 1; got {hit!r}.")
        target = self._setup.target(pattern, exclude)
        if on == "entry" and any(x.reaches_ops for x in target.selector.patterns):
            raise UsageError("Only a module has an entry. After an op, its inputs are in view too.")
        with self._live.held():
            self._made += 1
            trap = Trap(self._made, target, on == "entry", when, hit)
            self._live.traps.append(trap)
        self._announce()
        return Breakpoint(trap, self._live.traps)

    @property
    def breakpoints(self) -> list[Breakpoint]:
        """In the order in which they were set."""
        return [Breakpoint(trap, self._live.traps) for trap in self._live.traps]

    @property
    def done(self) -> bool:
        """Whether the pass has ended: with a result, with an error, or by `stop`."""
        with self._live.held():
            return self._live.pause is None and not self._live.is_running

    @property
    def position(self) -> int:
        """The number of the last step that ran."""
        with self._live.held():
            return self._live.position

    @property
    def op(self) -> str:
        """The op of that step."""
        steps = self._session.run.tracer.record.steps
        return steps[-1].op if steps else ""

    @property
    def module(self) -> str:
        """The module that the op is in, or that is being entered or left."""
        return next(reversed(self.stack), "")

    @property
    def stack(self) -> list[str]:
        """The running modules, outermost first; after an error, those that it came out of."""
        with self._live.held():
            calls = call.stack() if (call := self._live.call) else []
        return [call.path for call in calls if call.kind]

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The positional arguments of the op or module, then the tensors given by keyword."""
        args, kwargs = pause.event.arguments if (pause := self._session.pause) else ((), {})
        return (*args, *(x for x in kwargs.values() if isinstance(x, torch.Tensor)))

    @property
    def output(self) -> Any:
        """What the op or module gave; at the end, the model's result. Assign to replace it."""
        with self._live.held():
            return self.trace.output if self.done else self._live.draft.output

    @output.setter
    def output(self, value: Any) -> None:
        with self._moving() as session:
            if self.done:
                raise UsageError("The pass has ended. Go back to a step, and change its output.")
            session.draft.assign(value)

    @property
    def locals(self) -> dict[str, Any]:
        """The variables of the innermost frame of yours; after an error, where it was raised."""
        frame = self._frame()
        variables = frame.f_locals if frame else {}
        return {name: value for name, value in variables.items() if name.isidentifier()}

    @property
    def source(self) -> str:
        """The source round that frame's line, which is marked."""
        return source_text(self._frame())

    @property
    def trace(self) -> Trace:
        """The trace so far. Going back starts a new one."""
        return self._trace_of(self._session.run.run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        with self._live.held():
            return debugger_report(self._live, self._frame()).text()

    def _repr_html_(self) -> str:
        with self._live.held():
            return debugger_report(self._live, self._frame()).html()

    @property
    def _session(self) -> Session[Recording]:
        self._live.settle()
        return self._live

    @contextmanager
    def _moving(self) -> Iterator[Session[Recording]]:
        if self._live.is_inside:
            raise UsageError("A callback or a condition cannot move the pass that is calling it.")
        try:
            with self._live.held():
                yield self._live
        finally:
            self._announce()

    def _announce(self) -> None:
        """In the caller's thread and with no lock held, since a listener may take its own."""
        if not (self._live.is_running or self._live.is_inside):
            workspace.announce(self._trace_of(self._live.run.run))
            workspace.announce(self)

    def _trace_of(self, run: Run) -> Trace:
        if run_of(self._trace) is not run:
            self._trace = Trace(run)
        return self._trace

    def _frame(self) -> FrameType | None:
        if (pause := self._session.pause) is not None:
            return pause.frame
        entries = traceback.walk_tb(self._live.run.run.traceback)
        return frame_to_show(
            [frame for frame, _ in entries if not is_machinery(frame.f_code)][::-1]
        )


def session_of(debugger: Debugger) -> Session[Recording]:
    """The engine's side of a debugger. It does not wait for a pass that is running."""
    return debugger._live  # noqa: SLF001


def trace_now(debugger: Debugger) -> Trace:
    """`debugger.trace`, without waiting for a pass that is running."""
    return debugger._trace_of(debugger._live.run.run)  # noqa: SLF001


def debugger_setup(debugger: Debugger) -> Setup:
    return debugger._setup  # noqa: SLF001
