"""Classifies a NaN or inf that no operand's fault accounts for."""

import math
import re

import torch

from tensorscope.checks.numerics import masks
from tensorscope.checks.numerics.ctc_alignment import no_alignment
from tensorscope.checks.numerics.op_context import OpContext, nonfinite_at
from tensorscope.checks.numerics.reasons import reason
from tensorscope.checks.numerics.trails import NonfiniteOrigin, OriginKind
from tensorscope.tracing.statistics import first_position


def classify(context: OpContext, mask: NonfiniteOrigin | None) -> NonfiniteOrigin:
    """A new fault, a new mask, or the old `mask` that an operand brought."""
    step = context.step
    has_constant = masks.has_infinite_constant(step)
    if not has_constant and mask is None:
        return computed(context, nonfinite_at(context.output, context.kind))
    if context.kind == "nan" and not has_constant and (where := context.new_nans()) is not None:
        return computed(context, where)
    if context.kind == "nan" or re.search("loss|entropy", step.op):
        origin = computed(context, nonfinite_at(context.output, context.kind), masked=True)
        origin.mask = mask
        return origin
    if not has_constant and (where := context.new_infinities()) is not None:
        return computed(context, where)
    return mask or NonfiniteOrigin(OriginKind.MASK, step, context.value)


def computed(context: OpContext, where: torch.Tensor, masked: bool = False) -> NonfiniteOrigin:
    """The origin of these elements, from operands that were finite or, if `masked`, masks."""
    position, result = first_position(where), math.nan if context.kind == "nan" else math.inf
    samples = context.arguments_at(position)
    why = no_alignment(context) or reason(context.step, result, samples, masked)
    if why.overflow and context.kind == "inf" and masks.overflows_as_mask(context, where):
        return NonfiniteOrigin(OriginKind.MASK, context.step, context.value)
    return NonfiniteOrigin(
        OriginKind.FAULT, context.step, context.value, position, context.operands_at(position), why
    )
