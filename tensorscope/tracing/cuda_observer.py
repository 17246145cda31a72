"""What a recorded run does besides on CUDA: it notes how full the GPU is after each step, and
where cuDNN's dropout may keep it from being replayed."""

from collections.abc import Callable
from typing import Any

from tensorscope.record.steps import ModuleCall, Step
from tensorscope.torch_compat import cuda, cudnn_rnn, devices
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer


class CudaObserver(Observer):
    def listens(self, event: str) -> bool:
        return super().listens(event) and bool(devices.generators())

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if cudnn_rnn.has_hidden_dropout(target):
            tracer.record.note(
                "The state of cuDNN's dropout cannot be read, so this run can be replayed only if "
                "torch.manual_seed was called just before it."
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
