"""Notes how full a GPU is after each step that runs on one."""

from typing import Any

import torch

from tensorscope.record.steps import Step
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer


class CudaMemoryObserver(Observer):
    def listens(self, event: str) -> bool:
        return super().listens(event) and torch.cuda.is_initialized()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        for value in step.outputs[:1] or step.operands[:1]:  # `backward` has no output
            if value.device.type == "cuda":
                tracer.record.note(
                    "On CUDA, a step's time is that of launching its kernels, not of running them."
                )
                if tracer.meter:
                    step.allocated = cuda.allocated(value.device.index)
        return result
