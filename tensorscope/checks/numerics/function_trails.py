"""Follows a NaN or inf through a custom autograd function or a raw kernel."""

from collections.abc import Callable

import torch

from tensorscope.checks.numerics.masks import is_mask_from_outside
from tensorscope.checks.numerics.op_context import nonfinite_at
from tensorscope.checks.numerics.reasons import Reason
from tensorscope.checks.numerics.trails import NonfiniteOrigin, OriginKind, Trail
from tensorscope.checks.operands import widened
from tensorscope.record.function_steps import FunctionStep, before_return
from tensorscope.record.op_traits import PARTIAL_FILLS, SCATTERS
from tensorscope.record.steps import Value
from tensorscope.tracing.chunks import without_repeats
from tensorscope.tracing.statistics import first_position

TrailOf = Callable[[Value, str], Trail | None]  # of a value's "nan" or "inf"

_RAW = Reason("it computed that outside torch's ops, as a kernel or NumPy does")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new", "new_tensor")


def trail_of_result(
    step: FunctionStep, value: Value, tensor: torch.Tensor, kind: str, trail_of: TrailOf
) -> Trail:
    """The way of the ops that gave this result or, if none did, that of what its kernel read."""
    inner = before_return(step, value)
    trail = inner and trail_of(inner, kind)
    if trail and (_is_partly_filled(trail) or not _is_from_raw_code(trail.origin, step)):
        return Trail(trail.origin, step, value, trail)
    read = step.operands[: -len(step.outputs)] + [x for x in step.returned if x.is_nonfinite]
    # An inf can become a NaN, and a mask is no fault.
    trails = [x for operand in read for each in {kind, "inf"} if (x := trail_of(operand, each))]
    trails = [x for x in trails if not _is_from_raw_code(x.origin, step)]
    earlier = min(trails, key=lambda x: (x.precedence, not x.value.has_nan), default=None)
    if earlier and (earlier.origin.kind is OriginKind.FAULT or kind == "inf"):
        return Trail(earlier.origin, step, value, earlier)
    if kind == "inf" and is_mask_from_outside(value, widened(without_repeats(tensor))):
        return Trail(NonfiniteOrigin(OriginKind.MASK, step, value), step, value)
    position = first_position(nonfinite_at(tensor, kind))
    origin = NonfiniteOrigin(OriginKind.FAULT, step, value, position, reason=_RAW)
    origin.mask = earlier.origin if earlier and earlier.origin.kind is OriginKind.MASK else None
    return Trail(origin, step, value)


def _is_partly_filled(trail: Trail | None) -> bool:
    """Memory that torch's ops have written to was not left for a kernel to fill."""
    while trail is not None and trail.origin.kind is OriginKind.UNINITIALISED:
        if trail.step.op in SCATTERS | PARTIAL_FILLS:
            return True
        trail = trail.earlier
    return False


def _is_from_raw_code(origin: NonfiniteOrigin, step: FunctionStep) -> bool:
    """Whether an op inside the function was only the first to see what other code had computed."""
    value, is_inside = origin.value, origin.step.index >= step.start
    if not is_inside or origin.kind is OriginKind.MASK:
        return False
    if value.step is None:
        return not value.name and value not in step.operands[: -len(step.outputs)]
    is_copied = origin.step.op in _FROM_DATA and not any(
        x.is_nonfinite for x in origin.step.operands
    )
    is_stale_view = origin.step.op == "getitem" and value in step.returned and bool(step.raw)
    return origin.kind is OriginKind.UNINITIALISED or is_copied or is_stale_view
