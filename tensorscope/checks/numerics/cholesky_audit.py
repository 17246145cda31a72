"""Finds a Cholesky factorisation that passed only by the luck of rounding."""

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.matrices import lost_jitter
from tensorscope.checks.lineage.search import find_cause
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.operand_names import operand_names
from tensorscope.checks.operands import Entries, Operand
from tensorscope.record.findings import Finding
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Record, Site, Step

LOST_JITTER = define(
    "lost-jitter",
    "Cholesky was given a singular matrix, whose jitter is too small for its dtype.",
    "warning",
)


class CholeskyAudit:
    """Keeps, for each line, the first factorisation of a matrix that is singular in its dtype."""

    def __init__(self) -> None:
        self._singular: dict[Site, Step] = {}

    def after_cholesky(self, step: Step, matrix: torch.Tensor, factor: torch.Tensor) -> None:
        """Look at a step that passed. On a GPU it has just waited for its own check."""
        x = Operand("", step.operands[0], matrix)
        if step.site in self._singular or not (x.is_readable and x.numel):
            return
        eps, diagonal = torch.finfo(factor.dtype).eps, x.elements.diagonal(0, -2, -1).abs()
        if (factor.diagonal(0, -2, -1).abs().square() > eps**0.5 * diagonal).all():
            return  # which saves the eigenvalues of nearly every matrix
        wide = x.elements.cpu().to(torch.promote_types(x.dtype, torch.float64))
        half = "U" if step.argument(1, "upper") else "L"
        if (torch.linalg.eigvalsh(wide, half)[..., 0] < eps * diagonal.amin(-1).cpu()).any():
            self._singular[step.site] = step

    def findings(self, record: Record) -> list[Finding]:
        """Those whose matrix was meant to be made regular, by a term that changed nothing."""
        found = []
        for step in self._singular.values():
            x = Operand(operand_names(step)[0], step.operands[0], torch.empty(0))
            cause = find_cause([Entries(x, is_marginal=True)], record, step, step.index)
            if cause.step is not None and lost_jitter(record.steps[cause.step]):
                violation = LOST_JITTER(
                    f"{x} is singular in {dtype_text(x.dtype)}. Rounding let it pass this time, "
                    "but the last digits of another processor can make it raise."
                )
                found.append(at_step(finding(violation, cause=cause), step))
        return found
