"""Replays each kind of failure, and takes the statements and tensors that show it."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.extraction.op_recorder import OpRecorder
from tensorscope.extraction.reproducing.failing_line import FailingLine, failing_line
from tensorscope.extraction.statements import CapturedTensor, OpStatement, Variable, copied
from tensorscope.record.exceptions import traceback_entries
from tensorscope.record.steps import NOWHERE, ModuleCall, Site, Statistics, Step, Value
from tensorscope.replay.replayer import Replayer
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments, mapped
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import BackwardPass, run_backward, seeds_for
from tensorscope.tracing.calls import is_call_frame
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.failure import read_failure
from tensorscope.tracing.nodes import step_finder
from tensorscope.tracing.observer import Stopped
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import is_users
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer


@dataclass
class FailureCase:
    """What shows a failure: statements, then at most one ending. With none, the last one raises."""

    statements: list[OpStatement]
    line: FailingLine | None = None  # an error in Python,
    call: tuple[Any, Arguments] | None = None  # or in the call of a module or function
    modes: Modes | None = None  # of either
    nonfinite: tuple[Variable, Statistics] | None = None
    cotangents: dict[Variable, torch.Tensor] = field(default_factory=dict)  # for a backward pass


def raising_op(replayer: Replayer, steps: Collection[int], failing: int) -> FailureCase:
    return _FailingOpRecorder(replayer, {*steps, failing}).record()


def raising_code(replayer: Replayer, steps: Collection[int], outermost: ModuleCall) -> FailureCase:
    return _FailingCodeRecorder(replayer, steps).record([outermost])


def raising_body(error: BaseException) -> FailureCase:
    """A `with` body cannot be run again, but the error still has its frames."""
    found = None
    for entry in traceback_entries(error):
        code = entry.tb_frame.f_code
        if is_users(code.co_filename):
            found = entry.tb_frame, Site(code.co_filename, entry.tb_lineno, code, entry.tb_lasti)
    if found is None:
        raise ReplayError("This error was raised outside the model and outside your code.")

    def freeze(value: Any, text: str) -> Any:
        def captured(tensor: torch.Tensor) -> Variable:
            return Variable(text, describe(tensor), captured=CapturedTensor.of(tensor, "input"))

        return mapped(value, torch.Tensor, captured, objects=False)

    return FailureCase([], line=failing_line(*found, freeze))


def nonfinite_op(replayer: Replayer, steps: Collection[int], first: int) -> FailureCase:
    """It ends at the first of the steps from `first` on that gives a NaN or inf."""
    recorder = _NonfiniteRecorder(replayer, steps)
    recorder.first = first
    return recorder.record()


def backward_of(
    replayer: Replayer, steps: Collection[int], step: int, loss: Value | None
) -> FailureCase:
    """`loss` is what the user's own `backward` began from. Else it is as in `trace.backward`."""
    recorder = _BackwardRecorder(replayer, steps, step, loss)
    recorder.differentiate()
    if not recorder.outputs:
        raise ReplayError(f"On replay, step {step} gave nothing that has a gradient.")
    # No gradient arrives at a view that was written to, or after an error.
    variable, tensor = next(iter(recorder.outputs.items()))
    return FailureCase(
        recorder.statements, cotangents=recorder.arrived or {variable: torch.ones_like(tensor)}
    )


def first_backward_fault(replayer: Replayer, loss: Value) -> tuple[Step, Exception | None]:
    """The step whose backward raised, with the error, or else gave the first NaN or inf."""
    result, step = _BackwardRecorder(replayer, (), -1, loss).differentiate()
    if step is None:
        raise ReplayError("On replay, this backward pass shows no fault in any traced step.")
    return step, result.error


class _FailureRecorder(OpRecorder):
    opens_custom_functions = True
    case: FailureCase | None = None

    def finish(self, case: FailureCase) -> None:
        self.case = case
        raise Stopped

    def record(self, calls: Collection[ModuleCall] = ()) -> FailureCase:
        with UndoStack() as undo, self.replaying(undo, self.chosen, grad=False, calls=calls):
            pass  # entering it has run the replay
        if self.case is None:
            raise ReplayError("The model is not deterministic: on replay it did not fail.")
        return self.case


class _FailingOpRecorder(_FailureRecorder):
    """Stops before the failing op, which on a GPU could end the process's use of the device."""

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        super().op_starts(tracer, step, op, arguments)
        if self.pending is not None and self.pending.step.index == max(self.chosen):
            self.finish(FailureCase([*self.statements, self.pending]))


class _FailingCodeRecorder(_FailureRecorder):
    def outermost_failed(self, tracer: Tracer, call: ModuleCall, error: Exception) -> None:
        def freeze(value: Any, text: str = "") -> Any:
            return mapped(
                value, torch.Tensor, lambda x: self.variable(tracer, x, hint=text), objects=False
            )

        failure = read_failure(error, tracer, NOWHERE)
        case = FailureCase(self.statements, modes=failure.modes)
        if frame := _users_frame(failure.frame):
            case.line = failing_line(frame, failure.site, freeze)
        else:
            case.call = failure.target, freeze(failure.arguments)
        self.finish(case)


class _NonfiniteRecorder(_FailureRecorder):
    first = 0

    def statement_recorded(
        self, tracer: Tracer, statement: OpStatement, made: list[torch.Tensor]
    ) -> None:
        if statement.step.index >= self.first:
            for variable, stats in zip(statement.makes, map(statistics, made), strict=True):
                if stats and not stats.finite:
                    self.finish(FailureCase(self.statements, nonfinite=(variable, stats)))


class _BackwardRecorder(OpRecorder):
    def __init__(
        self, replayer: Replayer, steps: Collection[int], step: int, loss: Value | None
    ) -> None:
        super().__init__(replayer, steps)
        self.outputs: dict[Variable, torch.Tensor] = {}
        self.arrived: dict[Variable, torch.Tensor] = {}
        self._step, self._loss = step, loss
        self._live_loss: torch.Tensor | None = None

    def differentiate(self) -> tuple[BackwardPass, Step | None]:
        tape, loss = self.replayer.tape, self._loss
        wanted = [*self.chosen, *([loss.step] if loss and loss.step is not None else [])]
        with (
            UndoStack() as undo,
            self.replaying(undo, wanted, grad=True) as replay,
            Modes(True, False, ()).entered(),
        ):
            seeds = (
                seeds_for(self._live_loss, None) if loss else seeds_for(replay.output, tape.loss)
            )
            result = run_backward(seeds) if seeds else BackwardPass()
            first_nodes = (x.path()[0].node for x in result.nonfinite.values())
            node = result.running if result.error else next(first_nodes, None)
            step = node and step_finder(replay.record)(node)
            return result, step and replay.follower.original(step)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if self._loss is not None and self.position(tracer) == self._loss.step:
            self._live_loss = result
        return super().after_op(tracer, step, arguments, result)

    def statement_recorded(
        self, tracer: Tracer, statement: OpStatement, made: list[torch.Tensor]
    ) -> None:
        if statement.step.index == self._step:
            for variable, tensor in zip(statement.makes, made, strict=True):
                if tensor.requires_grad:
                    self.outputs[variable] = tensor
                    tensor.register_hook(functools.partial(self._keep, variable))

    def _keep(self, variable: Variable, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.arrived[variable] = copied(gradient).contiguous()


def _users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's code, if that is inside the innermost call."""
    while frame is not None and not is_call_frame(frame):
        if is_users(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None
