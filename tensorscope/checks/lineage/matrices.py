"""Follows a matrix that cannot be factorised through a step."""

from dataclasses import replace

import torch

from tensorscope.checks.lineage.tracked import BackStep, Tracked
from tensorscope.record.notation import dtype_text, number_text
from tensorscope.record.op_traits import PRESERVING, SCATTERS
from tensorscope.record.steps import Step


def follow_entries(step: Step, tracked: Tracked) -> BackStep:
    """Follow a matrix back to the step that computed it. `found` says whether it is marginal."""
    if step.op in PRESERVING - SCATTERS and step.operands:
        return BackStep([replace(tracked, value=step.operands[0])])
    if tracked.found and (lost := lost_jitter(step)):
        return lost
    return BackStep(effect=f"The matrix was {'computed' if step.operands else 'made'}")


def lost_jitter(step: Step) -> BackStep | None:
    """A term that was added to keep the matrix regular, and that the sum is too coarse to show."""
    if step.op.rstrip("_") != "add" or not step.outputs or step.kwargs:
        return None
    total = step.outputs[0]
    terms = [x.stats.max for x in step.operands if x.stats and x.stats.min >= 0]
    if not (total.stats and total.dtype.is_floating_point and len(step.operands) == 2):
        return None
    jitter, rounding = min(terms, default=0), torch.finfo(total.dtype).eps * total.stats.max
    if not 0 < jitter < rounding:
        return None
    dtype = dtype_text(total.dtype)
    wider = "" if total.dtype == torch.float64 else ", or build the matrix in float64"
    return BackStep(
        effect=f"A jitter of {number_text(jitter)} was lost to the rounding of {dtype}",
        explains=True,
        hint=f"Beside {number_text(total.stats.max)}, {dtype} has steps of about {rounding:.1g}. "
        f"Add well over that{wider}.",
    )
