"""Recomputes the reentrant checkpoints that a replay ran as plain code, as backward would have."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import Record
from tensorscope.torch_compat.custom_functions import is_checkpoint
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.checkpoints import CheckpointPass, Recomputation
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer, start_aside


@dataclass
class _Call:
    step: FunctionStep
    args: tuple[Any, ...]
    record: Record
    names: Names
    rng: RngState = field(default_factory=RngState.now)


class ReentrantCheckpoints(Observer):
    """Keeps what each outermost one was called with."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def function_starts(self, tracer: Tracer, step: FunctionStep, arguments: Arguments) -> None:
        tensors = (x for x in arguments[0] if isinstance(x, torch.Tensor))
        has_backward = step.modes.grad and any(x.requires_grad for x in tensors)
        if is_checkpoint(step.func) and step.outer is None and has_backward:
            self._calls.append(_Call(step, arguments[0], tracer.record, tracer.names))

    def recompute(self, found: list[Recomputation]) -> Exception | None:
        """Add each one's recomputation to `found`, and return the error that ends them, if any.

        Torch differentiates the whole recomputation, so its results stand for what was saved.
        """
        while self._calls:
            call = self._calls.pop()
            makers = [x.step for x in call.step.returned]
            forward = CheckpointPass(call.record, call.step.start)
            with UndoStack() as undo:
                function, args = _as_backward_would(call, undo)
                tracer = start_aside(call.names, Meter(defer=False), (), undo)
                again = CheckpointPass(tracer.record)
                found.append(recomputation := Recomputation(forward, again, [True] * len(makers)))
                try:
                    results = main_tensors(function(*args))
                except Exception as error:
                    recomputation.has_failed = True
                    return error
                for maker, tensor in zip(makers, results, strict=False):
                    if None not in (maker, step := tracer.flow.read(tensor).step):
                        forward.savers.append(maker or 0)
                        again.savers.append(step or 0)
        return None


def _as_backward_would(call: _Call, undo: UndoStack) -> tuple[Any, list[Any]]:
    function, preserves_rng, *args = call.args
    call.step.modes.enter(undo)
    if preserves_rng:
        undo.callback(RngState.now().restore_torch)
        call.rng.restore_torch()
    return function, args
