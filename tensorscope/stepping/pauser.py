"""Runs inside the pass: numbers its events, repeats its history and pauses it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch

from tensorscope.checks.diagnosis import Diagnosis
from tensorscope.errors import HookError, ReplayError, TensorscopeError
from tensorscope.hooks.edits import Edits
from tensorscope.hooks.runner import HookRunner
from tensorscope.record.steps import ModuleCall, Step
from tensorscope.replay.verifier import NOT_DETERMINISTIC, live_operands
from tensorscope.stepping import events
from tensorscope.stepping.breakpoints import Trap
from tensorscope.stepping.events import Event, Goal
from tensorscope.stepping.frames import frame_to_show, model_frames, will_be_caught
from tensorscope.stepping.history import History
from tensorscope.torch_compat.internals import version
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.observer import Arguments, Observer, written_result
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer


class Pass(Protocol):
    """One traced call, as `api/` sets it up."""

    tracer: Tracer
    hooks: HookRunner
    edits: Edits
    diagnosis: Diagnosis

    def foresee(self, error: Exception | None) -> None: ...


@dataclass
class Order:
    """How far to go. Breakpoints can be ignored, only noted, or obeyed."""

    goal: Goal = events.next_op
    notes_traps: bool = True
    obeys_traps: bool = False
    is_replay: bool = False  # then not even a failing op pauses it before the goal


@dataclass
class Pause:
    event: Event
    frame: FrameType | None
    traps: list[Trap] = field(default_factory=list)
    complaint: TensorscopeError | None = None  # to be raised where the command was given
    is_fatal: bool = False  # the op failed, and the model will not catch that


class Pauser(Observer):
    """It comes after the hooks, so a pause shows what they left."""

    def __init__(
        self,
        history: History,
        traps: Sequence[Trap],
        wait: Callable[[Pause], Any],
        is_urgent: Callable[[], bool],
    ) -> None:
        """`wait` blocks until the next order, and returns the output to go on with."""
        self.order = Order()
        self.moment = 0
        self.over = False  # once it is told to stop, the model may still run ops in a `finally`
        self._history, self._traps = history, traps
        self._wait, self._is_urgent = wait, is_urgent
        self._arguments: dict[ModuleCall, Arguments] = {}
        self._node_inputs: dict[str, tuple[Any, ...]] = {}
        self.run: Pass

    @property
    def is_repeating(self) -> bool:
        """Whether the next event has happened before."""
        return self.moment < self._history.frontier

    def abandon(self) -> None:
        self.over = self.run.hooks.muted = True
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
        if self.over:
            return event.output
        complaint: TensorscopeError | None = self._hold_to_history(event)
        self.moment = event.moment
        for edit in self._history.by_user.get(event.moment, ()):
            event.output = self.run.edits.remake(
                self.run.tracer, event.name, "output", event.output, edit
            )
        order, traps = self.order, []
        if order.notes_traps and self._traps:
            try:
                tracer, tracker = self.run.tracer, self.run.diagnosis.tracker
                traps = [trap for trap in self._traps if trap.springs(event, tracer, tracker)]
            except HookError as error:
                complaint = error
        reached = order.goal(event) or (traps and order.obeys_traps) or self._is_urgent()
        if reached or complaint or (event.error and not order.is_replay):
            frames = model_frames(sys._getframe(), self.run.tracer.boundary)
            is_fatal = event.error is not None and not will_be_caught(event.error, frames)
            if reached or complaint or is_fatal:
                return self._wait(Pause(event, frame_to_show(frames), traps, complaint, is_fatal))
        self.run.hooks.muted = self.is_repeating
        return event.output

    def _hold_to_history(self, event: Event) -> ReplayError | None:
        history, step, how = self._history, event.step, ""
        versions = _versions(event) if step and not self.run.tracer.meter else {}
        if step is not None and self.is_repeating:
            if self.run.tracer.meter:
                self.run.tracer.meter.fetch()
            elif history.was_measured(step.index):
                measure_outputs(event)
            how = history.departure(event.moment, step, versions)
        elif self.is_repeating:
            how = history.omission(event.moment, len(self.run.tracer.record.steps))
        complaint = self.departed(how) if how else None
        if not self.is_repeating:
            history.frontier = event.moment
            if step is not None and step.index == len(history.steps):
                history.steps.append((event.moment, step))
                if versions:
                    history.versions[step.index] = versions
        return complaint

    def departed(self, how: str) -> ReplayError:
        self._history.cut(self.moment)
        for trap in self._traps:
            trap.forget_after(self.moment)
        self.run.tracer.record.note(f"This is not the run that you stepped through before: {how}.")
        return ReplayError(
            f"{NOT_DETERMINISTIC}: on replay {how}. The debugger is now there, in a different run."
        )


def measure_outputs(event: Event) -> None:
    """With statistics off, those of the steps that were looked at can still vouch for a replay."""
    values = event.step.outputs if event.step else ()
    for value, tensor in zip(values, main_tensors(event.output), strict=False):
        value.stats = statistics(tensor)


def _versions(event: Event) -> dict[str, int]:
    """Of the operands that are inputs or parameters. Buffers are expected to move."""
    pairs = live_operands(event.step, event.arguments) if event.step else ()
    return {
        value.name: version(tensor)
        for value, tensor in pairs
        if value.name and value.origin in ("input", "parameter")
    }
