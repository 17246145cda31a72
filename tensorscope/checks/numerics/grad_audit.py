"""Looks at each parameter's `.grad` after a backward pass that the user's own code ran."""

import torch

from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.located import at_step, finding
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import listed
from tensorscope.record.steps import Record, Step
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.tracing.module_names import Names


class GradientAudit:
    def __init__(self) -> None:
        # The flags stay tensors until findings are asked for, so no accelerator has to wait.
        self._flags: list[tuple[Step, str, torch.Tensor]] = []

    def after_backward(self, step: Step, names: Names) -> None:
        with no_torch_function(), unobserved(), torch.no_grad():
            for name, parameter in names.parameters():
                grad = parameter.grad if parameter.is_leaf else None
                if type(grad) is torch.Tensor and _can_be_read(grad):
                    is_finite = torch.stack(grad.aminmax()).isfinite().all()
                    if not (is_finite.is_cpu and is_finite):
                        self._flags.append((step, name, is_finite))

    def findings(self, record: Record) -> list[Finding]:
        """The first backward pass to leave a bad gradient, if any did."""
        bad = [(step, name) for step, name, is_finite in self._flags if not is_finite]
        if not bad or uses_loss_scaling(record):
            return []
        first = bad[0][0]
        victims = listed((f"`{name}`" for step, name in bad if step is first), most=3)
        violation = NONFINITE_GRADIENT(
            f"After this `backward`, the gradient of {victims} holds NaN or inf.",
            hint="`trace.backward(loss)` names the op.",
        )
        cause = Cause("It was born in a backward pass, which is not traced.", first.index)
        return [at_step(finding(violation, cause=cause), first)]


def uses_loss_scaling(record: Record) -> bool:
    """A GradScaler expects bad gradients, and skips the update."""
    return any(step.op.startswith("_amp_") for step in record.steps)


def _can_be_read(grad: torch.Tensor) -> bool:
    is_dense = grad.layout is torch.strided and not grad.is_meta
    return is_dense and grad.is_floating_point() and grad.itemsize > 1 and grad.numel() > 0
