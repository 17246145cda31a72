"""Finds error that a tensor's overall scale hides: under an offset, or in its small channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from tensorscope.record.masks import is_mask, may_be_mask
from tensorscope.record.notation import listed, number_text, share_text

# Whether a tensor's channels share one unit, may have several, or were joined from unlike parts.
Channels = Literal["alike", "unknown", "joined"]

# A number is stored no more exactly than its size allows, so this share of an offset still counts.
# With the default tolerances that is two units in the last place of bfloat16.
OFFSET_ROUNDING = 1 / 6
DOMINANT = 2.0  # a mean of this many standard deviations is an offset
UNLIKE = 16.0  # channels this much smaller than the tensor are on a scale of their own

_CHUNK = 1 << 18  # elements
_FEWEST = 8  # elements, to tell an offset from chance
_FEWEST_IN_CHANNEL = 4
_FEWEST_CHANNELS = 1 / 64  # of all; among thousands, one or two are far out by chance
_GAP = 8.0  # between two scales; without one, small channels are only the tail of the others
_NOISE = 1e-5  # of the tensor's scale: channels below it may be a zero's rounding
_GROSS = 0.05  # less error in small channels may be the rounding of the large ones
_TAILS = 2.0  # times the room that their spread gives single elements
_LOST = 0.5  # of a part's size: so much error drowns it


@dataclass(frozen=True)
class HiddenError:
    """Error in a part of a tensor, measured at that part's own scale."""

    passing_rtol: float
    rel_error: float
    text: str  # a sentence


class Room(NamedTuple):
    """What the parts of a tensor may lose.

    Attributes:
        shift_share: How much of an offset counts towards the tolerance of that offset itself.
        drift: The relative error up to which rounding may have added up through the model. That
            has tails, so single elements then get more room.
        keeps_parts: Error may drown no small channel, nor what varies about an offset.
    """

    shift_share: float
    drift: float
    keeps_parts: bool


class _Sums(NamedTuple):
    """Over the finite elements of each of some groups."""

    size: torch.Tensor
    values: torch.Tensor
    squares: torch.Tensor
    errors: torch.Tensor
    error_squares: torch.Tensor

    @property
    def variation(self) -> torch.Tensor:
        return (self.squares - self.values**2 / self.size.clamp(min=1)).clamp(min=0)

    @property
    def error_variation(self) -> torch.Tensor:
        return (self.error_squares - self.errors**2 / self.size.clamp(min=1)).clamp(min=0)

    def pooled(self, squares: torch.Tensor) -> float:
        """The root of their mean over all the groups' elements."""
        return math.sqrt(squares.sum().item() / max(self.size.sum().item(), 1))


def hidden_errors(
    reference: torch.Tensor, candidate: torch.Tensor, room: Room, channels: Channels
) -> Iterator[HiddenError]:
    """Of two real tensors of one shape."""
    axes = [axis for axis, size in enumerate(reference.shape) if size > 1]
    if not axes:
        return
    shape = [reference.shape[axis] for axis in axes]
    ours, theirs = (x.reshape(-1, shape[-1]) for x in (reference, candidate))
    rows, columns = _sums(ours, theirs)
    grid = torch.stack(rows).view(len(rows), *shape[:-1])
    along = {
        axis: _Sums(*grid.movedim(place, 1).reshape(len(rows), shape[place - 1], -1).sum(-1))
        for place, axis in enumerate(axes[:-1], 1)
    }
    along[axes[-1]] = columns
    whole = _Sums(*(x.sum(0, keepdim=True) for x in rows))
    if whole.size >= _FEWEST and whole.pooled(whole.squares) < math.inf:
        mean = (whole.values / whole.size).item()
        if abs(mean) > DOMINANT * whole.pooled(whole.variation) > 0:
            groups = rows if shape[-1] >= _FEWEST and rows.variation.any() else whole
            yield _under_offset(ours, theirs, groups, room)
        for groups in (rows, *along.values()):
            yield from _under_own_offsets(groups)
    for axis, groups in along.items() if channels != "alike" else ():
        yield from _in_small_channels(groups, axis, channels == "joined", room)


def _elements(ours: torch.Tensor, theirs: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """For some rows at a time: which elements count, their values, and their errors."""
    rows = max(_CHUNK // ours.shape[1], 1)
    for mine, other in zip(ours.split(rows), theirs.split(rows), strict=True):
        values = mine.double()
        errors = other.double() - values
        if errors.sum().isfinite() and not may_be_mask(values.min()):
            yield values.new_ones(()).expand_as(values), values, errors
        else:
            counts = errors.isfinite() & ~is_mask(values, ours.dtype)
            yield counts.double(), values.where(counts, 0), errors.where(counts, 0)


def _sums(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[_Sums, _Sums]:
    """Those of the rows and of the columns of a matrix."""
    rows, columns = [], ours.new_zeros(len(_Sums._fields), ours.shape[1], dtype=torch.float64)
    for counts, values, errors in _elements(ours, theirs):
        terms = counts, values, values**2, errors, errors**2
        rows.append(torch.stack([x.sum(1) for x in terms]))
        columns += torch.stack([x.sum(0) for x in terms])
    return _Sums(*torch.cat(rows, 1)), _Sums(*columns)


def _under_offset(ours: torch.Tensor, theirs: torch.Tensor, rows: _Sums, room: Room) -> HiddenError:
    """Each row's offset is judged apart from what varies about it. Logits are such rows."""
    spread, size = rows.pooled(rows.variation), rows.pooled(rows.squares)
    is_drowned = rows.pooled(rows.error_variation) > _LOST * spread and spread > _NOISE * size
    share = 0.0 if is_drowned and room.keeps_parts else OFFSET_ROUNDING
    apart = rows.pooled(rows.error_squares)
    relative = apart / (spread + share**2 * size)
    tails = _TAILS if relative <= room.drift else 1.0
    offsets, shifts = (x / rows.size.clamp(min=1) for x in (rows.values, rows.errors))
    shifted = _most(shifts.abs() / (spread + room.shift_share * offsets.abs()))
    varied, start = 0.0, 0
    for counts, values, errors in _elements(ours, theirs):
        offset, shift = (
            x.expand(len(ours))[start : start + len(values), None] for x in (offsets, shifts)
        )
        allowed = tails * ((values - offset).abs() + spread) + share * offset.abs()
        varied = max(varied, _most(counts * (errors - shift).abs() / allowed))
        start += len(values)
    around = f"The values lie around {number_text((rows.values.sum() / rows.size.sum()).item())}"
    text = f"{around}, and the error is {share_text(apart / spread)} of their spread."
    return HiddenError(max(shifted, varied), relative, text)


def _under_own_offsets(groups: _Sums) -> Iterator[HiddenError]:
    """Each group may have another offset. Rounding is then at the scale of the largest, so only
    the norm is judged."""
    size, spread = groups.pooled(groups.squares), groups.pooled(groups.variation)
    if groups.size.max() >= _FEWEST_IN_CHANNEL and size > DOMINANT * spread > 0:
        apart = groups.pooled(groups.error_variation)
        yield HiddenError(
            apart / (2 * spread + OFFSET_ROUNDING * size),
            apart / (spread + OFFSET_ROUNDING**2 * size),
            f"Each channel has an offset, and the error is {share_text(apart / spread)} of the "
            "spread about it.",
        )


def _in_small_channels(
    groups: _Sums, axis: int, is_joined: bool, room: Room
) -> Iterator[HiddenError]:
    scale = groups.pooled(groups.squares)
    sizes, order = (groups.squares / groups.size.clamp(min=1)).sqrt().sort()
    is_small = (sizes > 0) & (sizes < scale / UNLIKE)
    is_gap = (sizes[1:] > _GAP * sizes[:-1]) & is_small[:-1]
    parts = [is_small & (sizes <= x) for x in sizes[:-1][is_gap]]
    is_drowned = is_small & (groups.error_squares > _LOST**2 * groups.squares)[order]
    if room.keeps_parts and is_drowned.any():
        parts.append(is_drowned)
    for part in parts:
        channels = order[part].sort().values
        small = _Sums(*(x[channels] for x in groups))
        size = small.pooled(small.squares)
        # A channel that is near zero by chance still varies as much as the others do.
        is_unlike = small.pooled(small.variation) < groups.pooled(groups.variation) / UNLIKE
        is_unlike &= len(channels) >= _FEWEST_CHANNELS * len(sizes)
        is_sure = is_unlike and small.size.max() >= _FEWEST_IN_CHANNEL and size > _NOISE * scale
        if (is_joined or is_sure) and (error := small.pooled(small.error_squares) / size) > _GROSS:
            text = (
                f"Along axis {axis}, the values at {_ranges(channels.tolist())} are about "
                f"{number_text(size)}, beside others up to {number_text(sizes[-1].item())}. They "
                f"differ by {share_text(error)} of their own norm."
            )
            yield HiddenError(error / 2, error, text)  # an element's tolerance has two terms


def _most(ratios: torch.Tensor) -> float:
    return ratios.nan_to_num(0, math.inf).max().item()


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts, ends = ([x for x in numbers if x + step not in present] for step in (-1, 1))
    ranges = (f"{x} to {y}" if x < y else x for x, y in zip(starts, ends, strict=True))
    return listed(ranges, most=3)
