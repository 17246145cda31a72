"""Looks at each parameter's `.grad` after a backward pass that the user's own code ran."""

import torch

from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.operands import widened
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import listed
from tensorscope.record.steps import Gap, Record, Step
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.internals import (
    is_wrapper_tensor,
    local_part,
    no_torch_function,
    unobserved,
)
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.statistics import is_readable


class GradientAudit:
    """Finds the first backward pass to leave a NaN or inf in some `.grad`."""

    def __init__(self) -> None:
        # The flags stay tensors until findings are asked for, so no accelerator has to wait.
        self._flags: list[tuple[Step, str, torch.Tensor]] = []

    def after_backward(self, step: Step, names: Names, record: Record) -> None:
        """Note which gradients this `backward` step has left non-finite."""
        unread = []
        with no_torch_function(), unobserved(), grad_mode(False):
            for name, parameter in names.parameters():
                grad = parameter.grad if parameter.is_leaf else None
                if grad is None or grad.is_meta:
                    continue
                if (elements := _dense_elements(grad)) is None:
                    unread.append(f"`{name}`")
                elif elements.numel():
                    is_finite = torch.stack(elements.aminmax()).isfinite().all()
                    if not (is_finite.is_cpu and is_finite):
                        self._flags.append((step, name, is_finite))
        if unread:
            text = f"The gradient of {listed(unread, most=3)} cannot be read, so was not checked."
            record.add_gap(Gap("skipped", text))

    def findings(self, record: Record) -> list[Finding]:
        """The first backward pass to leave a bad gradient, if any did."""
        found = [(step, name) for step, name, is_finite in self._flags if not is_finite]
        if not found or uses_loss_scaling(record):
            return []
        first = found[0][0]
        parameters = listed((f"`{name}`" for step, name in found if step is first), most=3)
        violation = NONFINITE_GRADIENT(
            f"After this `backward`, the gradient of {parameters} holds NaN or inf.",
            hint="`trace.backward(loss)` names the op.",
        )
        cause = Cause("It first appears in a backward pass, which is not traced.", first.index)
        return [at_step(finding(violation, cause=cause), first)]


def uses_loss_scaling(record: Record) -> bool:
    """A GradScaler expects bad gradients, and skips the update."""
    return any(step.op.startswith("_amp_") for step in record.steps)


def _dense_elements(grad: torch.Tensor) -> torch.Tensor | None:
    """The numbers that it stores on this rank; None if they cannot be read."""
    grad = local_part(grad)
    if is_wrapper_tensor(grad):
        return None
    if not is_readable(grad):
        return None
    if grad.layout is not torch.strided:
        grad = (grad.coalesce() if grad.is_sparse else grad).values()
    if grad.is_complex():
        return torch.view_as_real(grad.resolve_conj())
    return widened(grad)
