"""Runs inside the pass: numbers its events, checks a replay against history, and pauses."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch

from tensorscope.checks.diagnosis import Diagnosis
from tensorscope.errors import HookError, ReplayError, TensorscopeError
from tensorscope.hooks.edits import Edits
from tensorscope.hooks.runner import HookRunner
from tensorscope.record.steps import ModuleCall, Step
from tensorscope.replay.verifier import NOT_DETERMINISTIC
from tensorscope.stepping import events
from tensorscope.stepping.breakpoints import BreakpointState
from tensorscope.stepping.events import Event, Goal
from tensorscope.stepping.frames import frame_to_show, model_frames, will_be_caught
from tensorscope.stepping.history import OutsideOperands, PassHistory
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.observer import Observer, written_result
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer


class TracedPass(Protocol):
    """What stepping needs of a recording."""

    tracer: Tracer
    hooks: HookRunner
    edits: Edits
    diagnosis: Diagnosis


@dataclass
class Move:
    """How far one command runs the pass, and whether breakpoints are checked and stop it."""

    goal: Goal = events.next_op
    checks_breakpoints: bool = True
    stops_at_breakpoints: bool = False
    is_replay: bool = False  # then not even a failing op pauses it before the goal


@dataclass
class Pause:
    """Where a pass has paused, and why."""

    event: Event
    frame: FrameType | None
    breakpoints: list[BreakpointState] = field(default_factory=list)
    error: TensorscopeError | None = None  # to be raised where the command was given
    is_fatal: bool = False  # the op failed, and the model will not catch that


class Pauser(Observer):
    """Pauses a pass where its `move` ends. It follows the hooks, so it shows what they left."""

    def __init__(
        self,
        history: PassHistory,
        breakpoints: Sequence[BreakpointState],
        wait: Callable[[Pause], Any],
        is_interrupted: Callable[[], bool],
    ) -> None:
        """`wait` blocks until the next command, and returns the output to go on with."""
        self.move = Move()
        self.moment = 0
        self._abandoned = False  # the model may still run ops in a `finally`
        self._history, self._breakpoints = history, breakpoints
        self._wait, self._is_interrupted = wait, is_interrupted
        self._arguments: dict[ModuleCall, Arguments] = {}
        self._node_inputs: dict[str, tuple[Any, ...]] = {}
        self.recording: TracedPass

    @property
    def is_replaying(self) -> bool:
        """Whether the next event has happened before."""
        return self.moment < self._history.last_moment

    def abandon(self) -> None:
        self._abandoned = self.recording.hooks.muted = True
        self._arguments.clear()
        self._node_inputs.clear()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        def visit(output: Any) -> Any:
            name = f"{step.module}:{step.op}"
            return self._visit(
                Event(self.moment + 1, "op", name, step.call, arguments, output, step)
            )

        return written_result(tracer, step, arguments, result, visit)

    def op_failed(self, tracer: Tracer, step: Step, arguments: Arguments, error: Exception) -> None:
        name = f"{step.module}:{step.op}"
        self._visit(Event(self.moment + 1, "op", name, step.call, arguments, None, step, error))

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        self._arguments[call] = arguments
        self._visit(Event(self.moment + 1, "entry", call.path, call, arguments))
        return arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        arguments = self._arguments.pop(call, ((), {}))
        return self._visit(Event(self.moment + 1, "return", call.path, call, arguments, output))

    def at_tap(self, tracer: Tracer, name: str, tensor: torch.Tensor) -> torch.Tensor:
        event = Event(
            self.moment + 1, "tap", f"{tracer.path}:{name}", tracer.current, ((tensor,), {}), tensor
        )
        tapped: torch.Tensor = self._visit(event)
        return tapped

    def at_node(self, tracer: Tracer, name: str, side: str, payload: Any) -> Any:
        if side == "input":
            self._node_inputs[name] = payload if isinstance(payload, tuple) else (payload,)
            return payload
        point, inputs = f"{tracer.path}:{name}", self._node_inputs.pop(name, ())
        return self._visit(
            Event(self.moment + 1, "node", point, tracer.current, (inputs, {}), payload)
        )

    def _visit(self, event: Event) -> Any:
        if self._abandoned:
            return event.output
        error: TensorscopeError | None = self._compare_with_history(event)
        self.moment = event.moment
        for edit in self._history.user_edits.get(event.moment, ()):
            event.output = self.recording.edits.remake(
                self.recording.tracer, event.name, "output", event.output, edit
            )
        move, hits = self.move, []
        if move.checks_breakpoints and self._breakpoints:
            try:
                tracer, tracker = self.recording.tracer, self.recording.diagnosis.tracker
                hits = [x for x in self._breakpoints if x.should_stop(event, tracer, tracker)]
            except HookError as failure:
                error = failure
        reached = move.goal(event) or (hits and move.stops_at_breakpoints) or self._is_interrupted()
        if reached or error or (event.error and not move.is_replay):
            frames = partial(model_frames, sys._getframe(1), self.recording.tracer.boundary)
            is_fatal = event.error is not None and not will_be_caught(event.error, frames())
            if reached or error or is_fatal:
                return self._wait(Pause(event, frame_to_show(frames()), hits, error, is_fatal))
        self.recording.hooks.muted = self.is_replaying
        return event.output

    def _compare_with_history(self, event: Event) -> ReplayError | None:
        history, step, how = self._history, event.step, ""
        meter = self.recording.tracer.meter
        operands = OutsideOperands.of(step, event.arguments) if step and not meter else None
        if step is not None and self.is_replaying:
            if meter:
                meter.fetch()
            elif history.was_measured(step.index):
                measure_outputs(event)
            how = history.divergence(event.moment, step, operands)
        elif self.is_replaying:
            how = history.missing_step(event.moment, len(self.recording.tracer.record.steps))
        error = self.diverged(how) if how else None
        if not self.is_replaying:
            history.last_moment = event.moment
            if step is not None and step.index == len(history.steps):
                history.steps.append((event.moment, step))
                if operands:
                    history.operands[step.index] = operands
        return error

    def diverged(self, how: str) -> ReplayError:
        """Make this a new run from here on, and return the error that says so."""
        self._history.forget_after(self.moment)
        for point in self._breakpoints:
            point.forget_after(self.moment)
        self.recording.tracer.record.note(
            f"This is not the run that you stepped through before: {how}."
        )
        return ReplayError(
            f"{NOT_DETERMINISTIC}: on replay {how}. The debugger is now there, in a different run."
        )


def measure_outputs(event: Event) -> None:
    """With statistics off, a replay is still checked against the steps that it paused at."""
    values = event.step.outputs if event.step else ()
    for value, tensor in zip(values, main_tensors(event.output), strict=False):
        value.stats = statistics(tensor)
