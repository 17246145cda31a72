"""Carries out a debugger's commands by running, pausing and replaying a pass."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from tensorscope.checks.crashes.explain import explain
from tensorscope.errors import ReplayError, UsageError
from tensorscope.record.steps import ModuleCall
from tensorscope.stepping import events
from tensorscope.stepping.breakpoints import BreakpointState
from tensorscope.stepping.editing import PendingOutput
from tensorscope.stepping.history import PassHistory
from tensorscope.stepping.hook_edits import HookEditReplayer
from tensorscope.stepping.pauser import Move, Pause, Pauser, TracedPass, measure_outputs
from tensorscope.stepping.rewinding import Rewinder
from tensorscope.stepping.thread_state import ThreadState
from tensorscope.stepping.worker import Worker
from tensorscope.torch_compat.composites import is_composite
from tensorscope.torch_compat.cudnn_rnn import reseed_dropout
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.offloading import keeping_loaded
from tensorscope.torch_compat.process_groups import has_peers
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.observer import Observer, Stopped, writes_in_place

RecordingT = TypeVar("RecordingT", bound=TracedPass)


class Stepper(ABC, Generic[RecordingT]):
    """Moves a paused pass forwards and back. To go back, it abandons the pass and starts another.

    Attributes:
        recording: Of the current pass.
        pause: None while the pass runs, and once it has ended.
        pending_output: What the pass will go on with, which the user may edit.
        stopped: Whether the user has abandoned the pass.
    """

    recording: RecordingT
    _worker: Worker
    _pauser: Pauser
    _rewinder: Rewinder

    def __init__(self, arguments: Arguments) -> None:
        self.breakpoints: list[BreakpointState] = []
        self.pause: Pause | None = None
        self.pending_output = PendingOutput(None)
        self.stopped = False
        self._arguments = arguments
        self._thread_state, self._seed = ThreadState(), RngState.now()
        self._history = PassHistory()
        self._lock = threading.RLock()
        self._start_pass()
        self._hooks = self.recording.hooks.callbacks()

    @property
    def position(self) -> int:
        return len(self.recording.tracer.record.steps) - 1

    @property
    def is_running(self) -> bool:
        return self._worker.has_turn

    @property
    def is_edited(self) -> bool:
        """Whether a value that the user put in, here or at an earlier pause, is in this pass."""
        is_made = any(moment <= self._pauser.moment for moment in self._history.user_edits)
        return is_made or bool(self.pending_output.changes())

    @property
    def has_edit_ahead(self) -> bool:
        """An edit of a module's output outlasts going back to the module's last op."""
        return any(moment > self._pauser.moment for moment in self._history.user_edits)

    @property
    def is_own_thread(self) -> bool:
        """Whether the caller is the pass itself, through a callback or a condition."""
        return self._worker.is_this_thread

    @property
    def call(self) -> ModuleCall | None:
        """The call that the pass is in, or that it failed in."""
        if self.pause is not None:
            return self.pause.event.call
        modules = [found.module for found in self.recording.diagnosis.crash[:1]]
        calls = reversed(self.recording.tracer.record.calls if modules else [])
        return next(
            (x for x in calls if x.failed and x.path in modules), self.recording.tracer.current
        )

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Wait until the pass is at rest, and keep other threads from moving it."""
        if self.is_own_thread:
            yield
            return
        with self._lock:
            self._worker.wait_for_pause()
            yield

    def start(self) -> None:
        self._advance(Move(events.next_op))

    def step(self) -> None:
        self._go(Move(events.next_op))

    def next(self) -> None:
        event = self.pause.event if self.pause else None
        entering = event is not None and event.kind == "entry"
        goal = events.return_of(event.call) if event and entering else events.over_next_module()
        self._go(Move(goal, stops_at_breakpoints=True))

    def out(self) -> None:
        call: ModuleCall | None = self.pause.event.call if self.pause else None
        if call is not None and call.stop is not None:  # it has just returned
            call = call.parent
        self._go(Move(events.return_of(call), stops_at_breakpoints=True))

    def resume(self) -> None:
        self._go(Move(events.the_end, stops_at_breakpoints=True))

    def back(self) -> None:
        if self.position >= 0:
            self.goto(max(self.position - 1, 0))

    def goto(self, step: int) -> None:
        if step > self.position:
            self._go(Move(events.step_number(step)))
        elif self.pause is None or self.pause.event.moment != self._history.moment_of(step):
            self._go_back(self._history.moment_of(step))

    def resume_backwards(self) -> None:
        if self.position < 0:
            return
        now = self._pauser.moment + (self.pause is None)
        start = self._history.moment_of(0)
        if now <= start:
            return
        # A breakpoint that was set on the way has not been checked against what came before it.
        if any(point.enabled for point in self.breakpoints):
            self._go_back(now - 1, checks_breakpoints=True)
        stops = (
            at
            for point in self.breakpoints
            for at in point.results
            if at < now and point.stops_at(at)
        )
        target = max(stops, default=start)
        if target != self._pauser.moment or self.pause is None:
            self._go_back(target)
        if self.pause is not None:
            self.pause.breakpoints = [point for point in self.breakpoints if point.stops_at(target)]

    def into(self) -> None:
        steps = self.recording.tracer.record.steps
        if not steps or not is_composite(steps[-1].func):
            what = f"{steps[-1].op} is one kernel" if steps else "No op has run"
            raise UsageError(f"{what}. Only torch's Python functions can be stepped into.")
        step, history = steps[-1], self._history
        before = history.moment_of(step.index) - 1
        self._require_replay(before)
        self._forget_after(before)
        history.opened = {x for x in history.opened if x[0] <= step.index} | {(step.index, step.op)}
        self._restart()
        self._advance(
            Move(events.step_number(step.index), checks_breakpoints=False, is_replay=True)
        )

    def stop(self) -> None:
        """It takes no lock, so that one thread can end the command of another."""
        self.stopped = self.stopped or not self._worker.finished
        self._worker.stop()

    @abstractmethod
    def _new_recording(self, observers: Sequence[Observer]) -> RecordingT:
        """Prepare a pass in which these observers take part."""

    @abstractmethod
    def _call_model(self, arguments: Arguments) -> None:
        """Make the call of `recording`. It runs in the pass's thread."""

    @abstractmethod
    def _show_error(self, error: Exception | None) -> None:
        """Have the paused run show the error that is about to end it, or none."""

    def _go(self, move: Move) -> None:
        if self.pause is not None:
            self._advance(move)

    def _go_back(self, moment: int, checks_breakpoints: bool = False) -> None:
        self._require_replay(moment)
        position_at = self._history.position_at
        if dropped := [x for x in self._history.user_edits if position_at(x) > position_at(moment)]:
            self._history.user_edits.pop(min(dropped))
            self._forget_after(min(dropped))
        self._restart()
        self._advance(Move(events.moment(moment), checks_breakpoints, is_replay=True))

    def _require_replay(self, moment: int) -> None:
        if self.stopped:
            raise UsageError("This debugger has been stopped. Start another with scope.debug.")
        if has_peers():
            raise ReplayError(
                "Going back runs the model again, and in a job of several processes that could "
                "start a collective that the others never join."
            )
        if not self._history.has_edits_until(moment):
            raise ReplayError(
                "A replaced value did not fit in scope.budget, so it cannot be put in again. Go "
                "back to a step before it, or start again with a larger budget."
            )

    def _restart(self) -> None:
        self._worker.stop()
        others_wrote = self._rewinder.rewind()
        reseed_dropout()
        self._start_pass()
        record = self.recording.tracer.record
        record.note("Going back ran the model again. Its own prints and torch hooks were repeated.")
        if others_wrote:
            record.note("Going back reset buffers or inputs that other code had written to too.")

    def _start_pass(self) -> None:
        pauser = Pauser(
            self._history, self.breakpoints, self._wait, lambda: self._worker.interrupted
        )
        hook_edits = HookEditReplayer(self._history, pauser)
        self._rewinder = Rewinder(self._arguments)
        recording = self._new_recording([self._rewinder, hook_edits, pauser])
        self.recording = pauser.recording = recording
        recording.tracer.record.opened = self._history.opened
        recording.hooks.muted, recording.hooks.on_edit = pauser.is_replaying, hook_edits.note
        self._pauser = pauser
        self._worker = Worker(self._run_pass, self._thread_state, self._seed)

    def _run_pass(self) -> None:
        try:
            self._call_model(self._arguments)
        finally:
            self._rewinder.end_turn()

    def _advance(self, move: Move) -> None:
        self._pauser.move = move
        self._worker.advance()
        if self.pause is not None:
            if self.pause.error is not None:
                raise self.pause.error
        elif not self.stopped:
            if self._pauser.is_replaying:
                raise self._pauser.diverged(f"it ended after step {self.position}")
            self._note_unmatched_breakpoints()

    def _note_unmatched_breakpoints(self) -> None:
        record, taps = self.recording.tracer.record, self.recording.hooks.taps
        for point in [] if self.recording.diagnosis.crash else self.breakpoints:
            if point.enabled and not point.results and point.matches_nothing(record, taps):
                record.note(f"Breakpoint {point.number} {point.target.why_silent(record, taps)}")

    def _forget_after(self, moment: int) -> None:
        if moment < self._history.last_moment and self._hooks:
            self._history.fires_callbacks_again = True
        self._history.forget_after(moment)
        for point in self.breakpoints:
            point.forget_after(moment)

    def _wait(self, pause: Pause) -> Any:
        """Pause until the next command, in the pass's thread. Return the output to go on with."""
        recording, event, tracer = self.recording, pause.event, self.recording.tracer
        if tracer.meter:
            tracer.meter.fetch()
        elif not self._history.user_edits.get(event.moment):
            measure_outputs(event)
        if pause.is_fatal and event.error is not None:
            failure = Failure(event.error, Modes.now(), event.step, event.arguments, event.call)
            recording.diagnosis.crash = explain(failure, tracer.record, tracer.flow)
            self._show_error(event.error)
        if self._history.fires_callbacks_again:
            tracer.record.note(_CALLBACKS_AGAIN)
        in_place = event.step is not None and writes_in_place(event.step)
        self.pause, self.pending_output = pause, PendingOutput(event.output, in_place)
        self._rewinder.end_turn()
        modules = (x.target for x in tracer.names.modules.values())
        try:
            with tracer.suspended(), keeping_loaded(modules):
                self._worker.pause()
        except Stopped:
            self._pauser.abandon()
            raise
        finally:
            self._rewinder.begin_turn()
            pending = self.pending_output
            self.pause, self.pending_output = None, PendingOutput(None)
        recording.diagnosis.crash = []
        self._show_error(None)
        return self._apply_edits(pending, event)

    def _apply_edits(self, pending: PendingOutput, event: events.Event) -> Any:
        recording, changes, output = self.recording, pending.changes(), event.output
        hooks, self._hooks = self._hooks, recording.hooks.callbacks()
        if changes or hooks != self._hooks:
            self._forget_after(event.moment)
        if self._history.fires_callbacks_again:
            recording.tracer.record.note(_CALLBACKS_AGAIN)
        for position, tensor in changes:
            output, edit = recording.edits.make(
                recording.tracer, event.name, "output", output, position, tensor
            )
            self._history.user_edits.setdefault(event.moment, []).append(edit)
        recording.hooks.muted = self._pauser.is_replaying
        return output


_CALLBACKS_AGAIN = (
    "The pass went differently after going back, so callbacks fired again from there on."
)
