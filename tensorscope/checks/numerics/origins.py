"""Classifies a NaN or inf that no operand's fault accounts for."""

import re

import torch

from tensorscope.checks.lineage.positions import aligned
from tensorscope.checks.numerics import masks
from tensorscope.checks.numerics.ctc_alignment import no_alignment
from tensorscope.checks.numerics.op_context import OpContext, nonfinite_at
from tensorscope.checks.numerics.reasons import TO_UNIT_LENGTH, reason
from tensorscope.checks.numerics.trails import NonfiniteOrigin, OriginKind
from tensorscope.checks.numerics.zeros import Zero, ZeroKind
from tensorscope.tracing.ops import args_as_written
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
    position = first_position(where)
    samples = context.arguments_at(position)
    why = no_alignment(context) or reason(context, samples, masked)
    if why.overflow and context.kind == "inf" and masks.overflows_as_mask(context, where):
        return NonfiniteOrigin(OriginKind.MASK, context.step, context.value)
    operands = context.operands_at(position)
    origin = NonfiniteOrigin(OriginKind.FAULT, context.step, context.value, position, operands, why)
    origin.zero = _zero(context, position) if why.of_zero else None
    return origin


def _zero(context: OpContext, position: tuple[int, ...]) -> Zero | None:
    """Of a 0/0 the divisor tells more, unless the dividend is a loss that ignored every label."""
    step, search = context.step, context.zeros
    if step.op in TO_UNIT_LENGTH:
        return search.follow(step.operands[0], position)
    if not context.is_elementwise:
        return search.ignored_labels(step)
    elements = dict(context.operands_at(position))
    zeros = [x for i, x in enumerate(step.operands) if not elements.get(i)]
    zeros = [x for x in zeros if x is not step.kwargs.get("out")]
    found = [search.follow(x, aligned(position, x)) for x in zeros]
    ignored = [x for x in found if x and x.kind is ZeroKind.ALL_IGNORED]
    is_divided_by_number = len(step.operands) == 1 and 0 in args_as_written(step)[1:2]
    if is_divided_by_number:
        read = search.numbers.divisor_of(step)
        found = [search.follow(read, (0,) * len(read.shape or ()))] if read else []
    return next(iter(ignored + found[::-1]), None)
