"""Conditions that several op families share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Dtype, Operand, Rank, Size, Suspect, Values, element_text
from tensorscope.checks.registry import Violations
from tensorscope.record.notation import counted, dtype_text, listed, shape_text
from tensorscope.tracing.statistics import first_position

AXIS_RANGE = define("axis-range", "An axis must exist in the tensor that it refers to.")
AXIS_REPEATED = define("axis-repeated", "An axis may be named only once.")
RANK = define("rank", "The tensor has the wrong number of axes for this op.")
BROADCAST = define("broadcast", "Sizes that meet in broadcasting must be equal, or 1.")
DTYPE_MISMATCH = define("dtype-mismatch", "The operands must have the same dtype.")
DTYPE_UNSUPPORTED = define("dtype-unsupported", "The op does not take this dtype.")
INDEX_RANGE = define("index-range", "An index must lie within the axis that it selects from.")


def axes_exist(x: Operand, axes: Iterable[int], extra: int = 0) -> Violations:
    """Each axis is one of `x`, or of `extra` new ones, and none is named twice.

    As in torch, a 0-d tensor answers to axes 0 and -1.
    """
    rank, seen = max(x.ndim + extra, 1), set()
    for axis in axes:
        if not -rank <= axis < rank:
            yield AXIS_RANGE(
                f"{x.is_shape}, so the axis must be from {-rank} to {rank - 1}; got {axis}.",
                Rank(x, wanted=(axis + 1 if axis >= 0 else -axis) - extra),
            )
        elif axis % rank in seen:
            yield AXIS_REPEATED(f"{x.is_shape}, and its axis {axis % rank} is named twice.")
        else:
            seen.add(axis % rank)


def has_rank(x: Operand, *ranks: int, layout: str = "") -> Violations:
    """`x` has one of these ranks. `layout` spells the axes out, as in "(N, C, H, W)"."""
    if x.ndim not in ranks:
        nearest = min(ranks, key=lambda rank: abs(rank - x.ndim))
        expected = listed(ranks, "or") + (f", as in {layout}" if layout else "")
        yield RANK(
            f"{x.is_shape}, with {counted(x.ndim, 'axis', 'axes')}; expected {expected}.",
            Rank(x, wanted=nearest),
        )


def has_rank_at_least(x: Operand, rank: int) -> Violations:
    """`x` has `rank` axes or more."""
    if x.ndim < rank:
        yield RANK(
            f"{x.is_shape}, with {counted(x.ndim, 'axis', 'axes')}; expected at least {rank}.",
            Rank(x, wanted=rank),
        )


def broadcast_together(operands: Sequence[Operand], skip: int = 0) -> Violations:
    """The operands broadcast, leaving out their last `skip` axes. One violation per bad pair."""
    clashes: defaultdict[tuple[Operand, Operand], list[int]] = defaultdict(list)
    for axis in range(-max((x.ndim for x in operands), default=0), -skip):
        sized = [x for x in operands if x.ndim >= -axis and x.shape[axis] != 1]
        if other := next((x for x in sized if x.shape[axis] != sized[0].shape[axis]), None):
            clashes[sized[0], other].append(axis)
    for (first, other), axes in clashes.items():
        meetings = (f"on axis {i}, {first.shape[i]} meets {other.shape[i]}" for i in axes)
        short, long = sorted((first, other), key=lambda x: x.ndim)
        yield BROADCAST(
            f"{first.is_shape} and {other.is_shape}: {'; '.join(meetings)}.",
            *(
                Size(x, axis, wanted=y.shape[axis], leftwards=y.shape[:axis][::-1])
                for x, y in ((short, long), (long, short))
                for axis in axes
            ),
            hint="" if skip else _alignment_hint(short, long),
        )


def _alignment_hint(short: Operand, long: Operand) -> str:
    for image, other in ((short, long), (long, short)):
        per_channel = (*image.shape[-1:], 1, 1)
        if image.ndim > 2 and other.shape in (per_channel, (1, *per_channel)):
            return move_channels(image, -3)
    if short.shape != long.shape[: short.ndim]:
        return ""
    index = ", ".join(["...", *["None"] * (long.ndim - short.ndim)])
    return f"Broadcasting aligns the last axes. To align the first, index {short} with `[{index}]`."


def move_channels(x: Operand, axis: int) -> str:
    """The hint for an image whose channels are last, and belong on this axis."""
    return f"{x} looks channels-last: move the channels with `.movedim(-1, {axis % x.ndim})`."


def same_dtype(*operands: Operand | None, autocast: bool = False) -> Violations:
    """The operands share one dtype. Set `autocast` for ops whose operands autocast converts."""
    present = [x for x in operands if x is not None]
    dtypes = [computed_dtype(x) if autocast else x.dtype for x in present]
    for other, dtype in zip(present[1:], dtypes[1:], strict=True):
        if dtype != dtypes[0]:
            first = present[0]
            yield DTYPE_MISMATCH(
                f"{first.is_dtype} but {other.is_dtype}.",
                _dtype_suspect(first, other),
                _dtype_suspect(other, first),
            )
            return


def _dtype_suspect(x: Operand, other: Operand) -> Suspect:
    """Where a float meets an integer, how the float came to be one is no part of the fault."""
    if x.dtype.is_floating_point and not (other.dtype.is_floating_point or other.dtype.is_complex):
        return Suspect(x)
    return Dtype(x, wanted=other.dtype)


def computed_dtype(x: Operand) -> torch.dtype:
    """The dtype in which an op that autocast lowers would see `x`."""
    kind = x.device.type
    eligible = x.dtype.is_floating_point and x.dtype != torch.float64
    if eligible and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def has_dtype(x: Operand, *dtypes: torch.dtype) -> Violations:
    """`x` has one of these dtypes."""
    if x.dtype not in dtypes:
        expected = listed(map(dtype_text, dtypes), "or")
        yield DTYPE_UNSUPPORTED(f"{x.is_dtype}; expected {expected}.", Dtype(x, wanted=dtypes[0]))


def is_floating(x: Operand, complex_too: bool = False) -> Violations:
    """`x` has a floating-point dtype or, with `complex_too`, a complex one."""
    if not (x.dtype.is_floating_point or (complex_too and x.dtype.is_complex)):
        yield DTYPE_UNSUPPORTED(
            f"{x.is_dtype}; expected a floating-point dtype.", Dtype(x, wanted=torch.float32)
        )


def has_full_precision(x: Operand) -> Violations:
    """`x` has 32 bits or more, for an op that has no narrower kernel. CPU autocast widens it."""
    is_widened = x.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    if x.dtype.to_real().itemsize < 4 and not is_widened:
        yield DTYPE_UNSUPPORTED(
            f"{x.is_dtype}; expected float32 or float64.",
            Dtype(x, wanted=torch.float32),
            hint="Convert it with `float()` for this op.",
        )


def first_outside(x: Operand, low: float, high: float, ignore: int | None = None) -> str:
    """Describe the elements outside `low..high`, as "`ids` holds 50 at (1, 6)"; "" if none."""
    if not x.is_readable:
        return ""
    elements = x.elements
    if not elements.is_floating_point():
        elements = elements.long()  # so that the limits do not wrap around
    outside = ~((elements >= low) & (elements <= high))
    if ignore is not None:
        outside &= elements != ignore
    count = int(outside.sum())
    if not count:
        return ""
    position = first_position(outside)
    place = f" at {shape_text(position)}" if position else ""
    others = f" (the first of {count:,} such elements)" if count > 1 else ""
    return f"{x} holds {element_text(elements[position].item())}{place}{others}"


def indices_within(index: Operand, size: int, of: str, negative: bool = False) -> Violations:
    """Every index selects from `size` things. `of` says what they are: "rows of `weight`"."""
    low = -size if negative else 0
    if found := first_outside(index, low, size - 1):
        allowed = f"an index must be from {low} to {size - 1}" if size else "no index is valid"
        yield INDEX_RANGE(
            f"{found}, but there are {size} {of}, so {allowed}.", Values(index, low, size - 1)
        )
