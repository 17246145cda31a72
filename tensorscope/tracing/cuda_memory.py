"""What a recorded run does besides on CUDA: it notes how full the GPU is after each step, and
makes the dropout of recurrent layers repeatable."""

from collections.abc import Callable
from typing import Any

from tensorscope.record.steps import ModuleCall, Step
from tensorscope.torch_compat import cuda, cudnn_rnn, devices
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer


class CudaMemoryObserver(Observer):
    def __init__(self) -> None:
        self._has_reseeded = False  # in this outermost call

    def listens(self, event: str) -> bool:
        return super().listens(event) and bool(devices.generators())

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        self._has_reseeded &= call.parent is not None
        if not self._has_reseeded and cudnn_rnn.has_hidden_dropout(target):
            self._has_reseeded = True
            cudnn_rnn.reseed_dropout()
            tracer.record.note(
                "So that the run can be replayed, cuDNN's dropout was seeded from the GPU's "
                "generator, as it is after torch.manual_seed."
            )
        return arguments

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        for value in step.outputs[:1] or step.operands[:1]:  # `backward` has no output
            if value.device.type == "cuda":
                tracer.record.note(
                    "On CUDA, a step's time is that of launching its kernels, not of running them."
                )
                if tracer.meter:
                    step.allocated = cuda.allocated(value.device.index)
        return result
