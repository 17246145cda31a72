"""A forward pass that is held paused while the notebook goes on."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from tensorscope.api.breakpoint import Breakpoint
from tensorscope.api.live import Live
from tensorscope.api.trace import Trace, run_of
from tensorscope.session.debugging import DebugSession
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.stepping.breakpoints import Condition
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.views.reports.debugger import debugger_report, source_text


class Debugger(Live):
    """A paused forward pass, which can be moved, inspected and edited. `scope.debug` makes one.

    Each command returns the debugger, which shows where it is.

    >>> dbg = scope.debug(ids)
    >>> dbg.break_at("*.h.3.attn")
    >>> dbg.resume()
    >>> dbg.output = dbg.output[0] * 0
    """

    def __init__(self, setup: Setup, arguments: Arguments) -> None:
        self._session = DebugSession(setup, arguments)
        self._trace = Trace(self._session.run)
        weakref.finalize(self, self._session.stop)  # the thread holds the session, but never this
        try:
            with self._command() as session:
                session.start()
        except BaseException:  # nobody gets the debugger, so nobody else can stop it
            self._session.stop()
            raise

    def step(self) -> Self:
        """Run one op."""
        with self._command() as session:
            session.step()
        return self

    def next(self) -> Self:
        """Run over the next module, or one op if that comes first."""
        with self._command() as session:
            session.next()
        return self

    def out(self) -> Self:
        """Run to the end of this module."""
        with self._command() as session:
            session.out()
        return self

    def into(self) -> Self:
        """Open the op that just ran, if torch wrote it in Python, and pause at its first step."""
        with self._command() as session:
            session.into()
        return self

    def resume(self, *, backwards: bool = False) -> Self:
        """Run to the next breakpoint or the end; backwards, to the previous one or step 0.

        Args:
            backwards: Whether to go back, which replays the pass.
        """
        with self._command() as session:
            if backwards:
                session.resume_backwards()
            else:
                session.resume()
        return self

    def back(self) -> Self:
        """Go to the step before this one."""
        with self._command() as session:
            session.back()
        return self

    def goto(self, step: int) -> Self:
        """Pause after that step. Going back replays the pass, and drops any edits made later.

        Args:
            step: The step's number, counted from 0.
        """
        with self._command() as session:
            session.goto(step)
        return self

    def stop(self) -> Self:
        """Abandon the pass. As after an interrupt, what it has done to buffers so far stays."""
        self._session.stop()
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
        point = self._session.add_breakpoint(pattern, when, hit, on, exclude)
        self._announce()
        return Breakpoint(point, self._session.breakpoints)

    @property
    def breakpoints(self) -> list[Breakpoint]:
        """In the order in which they were set."""
        return [Breakpoint(x, self._session.breakpoints) for x in self._session.breakpoints]

    @property
    def done(self) -> bool:
        """Whether the pass has ended: with a result, with an error, or by `stop`."""
        return self._session.done

    @property
    def position(self) -> int:
        """The number of the last step that ran."""
        with self._session.at_rest():
            return self._session.position

    @property
    def op(self) -> str:
        """The op of that step."""
        return self._session.op

    @property
    def module(self) -> str:
        """The module that the op is in, or that is being entered or left."""
        return next(reversed(self.stack), "")

    @property
    def stack(self) -> list[str]:
        """The running modules, outermost first; after an error, those that it came out of."""
        return self._session.stack

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The positional arguments of the op or module, then the tensors given by keyword."""
        return self._session.inputs

    @property
    def output(self) -> Any:
        """What the op or module gave; at the end, the model's result. Assign to replace it."""
        with self._session.at_rest():
            return self.trace.output if self.done else self._session.pending_output.output

    @output.setter
    def output(self, value: Any) -> None:
        with self._command() as session:
            session.replace_output(value)

    @property
    def locals(self) -> dict[str, Any]:
        """The variables of the innermost frame of yours; after an error, where it was raised."""
        return self._session.variables

    @property
    def source(self) -> str:
        """The source around that frame's line, which is marked."""
        return source_text(self._session.frame)

    @property
    def trace(self) -> Trace:
        """The trace so far. Going back starts a new one."""
        with self._session.at_rest():
            return self._current_trace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        with self._session.at_rest():
            return debugger_report(self._session).text()

    def _repr_html_(self) -> str:
        with self._session.at_rest():
            return debugger_report(self._session).html()

    def _command(self) -> AbstractContextManager[DebugSession]:
        return self._session.command(self._announce)

    def _announce(self) -> None:
        """In the caller's thread and with no lock held, since a listener may take its own."""
        if not (self._session.is_running or self._session.is_own_thread):
            workspace.announce(self._current_trace())
            workspace.announce(self)

    def _current_trace(self) -> Trace:
        if run_of(self._trace) is not (run := self._session.run):
            self._trace = Trace(run)
        return self._trace


def session_of(debugger: Debugger) -> DebugSession:
    """The engine's side of a debugger. It does not wait for a pass that is running."""
    return debugger._session  # noqa: SLF001


def trace_now(debugger: Debugger) -> Trace:
    """`debugger.trace`, without waiting for a pass that is running."""
    return debugger._current_trace()  # noqa: SLF001


def debugger_setup(debugger: Debugger) -> Setup:
    return session_of(debugger).setup
