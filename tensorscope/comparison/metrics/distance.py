"""How far one tensor is from another, and how far it may be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tensorscope.comparison.metrics.hidden_error import (
    DOMINANT,
    OFFSET_ROUNDING,
    UNLIKE,
    Channels,
    HiddenError,
    Room,
    hidden_errors,
)
from tensorscope.record.masks import is_mask, may_be_mask
from tensorscope.record.steps import Statistics

_CHUNK = 1 << 18  # elements; it bounds the temporaries
_HALF_PRECISION = 0.02  # the least default tolerance of a dtype under 32 bits
_NEGLIGIBLE = 1e-6  # a relative error under which float32 has nothing to hide
_LEAST_FILL = 100.0  # as in `masked_fill(mask, -100)`
_LEAST_FACTOR = 0.01  # from 1; less may be the rounding of one number that all are scaled by
_FEWEST_SCALED = 16  # elements, to tell a factor from chance
_MOSTLY = 0.9  # of the elements, and of the squared error


@dataclass(frozen=True)
class Tolerance:
    """An element passes within `atol + rtol * |reference|`.

    Attributes:
        channels: With these and no `atol`, offsets and small channels are judged too.
        shift_share: How much of an offset counts towards the tolerance of that offset itself.
            A factor on all elements gets that share of an element's tolerance.
        peak_share: How much of its largest element a tensor's scale is at least. With that, the
            norm is judged too.
        keeps_parts: Error may drown no small channel, nor what varies about an offset.
    """

    rtol: float
    atol: float | None = None  # None for `rtol` times the tensor's scale
    least_scale: float = 0.0
    channels: Channels | None = None
    shift_share: float = 1.0
    peak_share: float = 0.0
    keeps_parts: bool = False


@dataclass(frozen=True)
class Distance:
    """How far a tensor is from the reference's, in the columns of a row."""

    abs_error: float  # the largest
    rel_error: float  # the norm of the difference over the reference's
    cosine: float
    passing_rtol: float
    rtol: float
    hidden: HiddenError | None = None  # if that is what fails most

    @property
    def fails(self) -> bool:
        return self.passing_rtol > self.rtol

    @property
    def felt_error(self) -> float:
        """`rel_error`, or that of the part of the tensor which fails."""
        return max(self.rel_error, self.hidden.rel_error if self.hidden else 0.0)


def incomparable(tolerance: Tolerance) -> Distance:
    return Distance(math.inf, math.inf, math.nan, math.inf, tolerance.rtol)


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in an ordinary tensor on the CPU, which may share their memory."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()


def measure(reference: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance) -> Distance:
    if reference.shape != candidate.shape:
        return incomparable(tolerance)
    if reference.dtype == candidate.dtype and torch.equal(reference, candidate):
        return Distance(0.0, 0.0, 1.0, 0.0, tolerance.rtol)
    scale = _scale(reference, tolerance) if tolerance.atol is None else 0.0
    largest = passing = 0.0
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    for mine, other in zip(_chunks(reference), _chunks(candidate), strict=True):
        ours, theirs, misplaced = _finite(mine, other)
        apart = (ours - theirs).abs()
        if _is_integer(mine) and _is_integer(other):  # float64 cannot tell large neighbours apart
            apart = apart.maximum(mine.long() != other.long())
        needed = (apart - (tolerance.atol or 0)).div_(ours.abs() + scale)
        largest = max(largest, math.inf if misplaced else apart.max().item())
        passing = max(
            passing, math.inf if misplaced else needed.nan_to_num_(0, math.inf).max().item()
        )
        pairs = ((apart, apart), (ours, ours), (theirs, theirs), (ours, theirs))
        sums += torch.stack([torch.vdot(*pair).real for pair in pairs])
    apart_squared, ours_squared, theirs_squared, product = sums.tolist()
    norm = max(math.sqrt(ours_squared), tolerance.least_scale * math.sqrt(reference.numel()))
    is_finite = largest + apart_squared < math.inf
    relative = _ratio(math.sqrt(apart_squared), norm) if is_finite else math.inf
    if tolerance.peak_share and tolerance.atol is None:
        passing = max(passing, relative / 2)  # an element's tolerance has two terms
    lengths = math.sqrt(ours_squared) * math.sqrt(theirs_squared)
    cosine = max(-1.0, min(product / lengths, 1.0)) if lengths else float(not apart_squared)
    distance = Distance(largest, relative, cosine, passing, tolerance.rtol)
    factor = product / ours_squared if ours_squared else 1.0
    if abs(factor - 1) > _LEAST_FACTOR and (factor - 1) ** 2 > _MOSTLY * relative**2:
        distance = _with_factor(distance, factor, (reference, candidate), tolerance)
    return _with_hidden(distance, reference, candidate, tolerance)


def estimate(reference: Statistics, candidate: Statistics, tolerance: Tolerance) -> Distance:
    """The least that two tensors with these statistics can be apart."""
    if (reference.nan, reference.inf) != (candidate.nan, candidate.inf):
        return incomparable(tolerance)
    if any(is_mask(x.min, torch.float32) for x in (reference, candidate)):  # it swamps the moments
        reference, candidate = (
            x._replace(min=x.max, mean=x.max, std=0) for x in (reference, candidate)
        )
    size = max(magnitude(reference), tolerance.least_scale)
    scale = size if tolerance.atol is None else 0.0
    moments = [(abs(x - y), abs(x)) for x, y in zip(reference[:4], candidate[:4], strict=True)]
    moments = [(0.0, x) if math.isnan(apart) else (apart, x) for apart, x in moments]
    passing = max(_ratio(max(apart - (tolerance.atol or 0), 0), x + scale) for apart, x in moments)
    relative = _ratio(math.hypot(moments[2][0], moments[3][0]), size)
    largest = max(apart for apart, _ in moments)
    if tolerance.channels and scale and abs(reference.mean) > DOMINANT * reference.std > 0:
        shift = abs(candidate.mean - reference.mean)
        room = 2 * reference.std + OFFSET_ROUNDING * size
        shifted = shift / (reference.std + tolerance.shift_share * size)
        passing = max(passing, shifted, moments[3][0] / room)
    return Distance(largest, relative, math.nan, passing, tolerance.rtol)


def magnitude(stats: Statistics | None) -> float:
    """The root mean square, near enough."""
    if stats is None or math.isnan(stats.mean):
        return 0.0
    return math.hypot(stats.mean, 0 if math.isnan(stats.std) else stats.std)


def _with_factor(
    distance: Distance,
    factor: float,
    tensors: tuple[torch.Tensor, torch.Tensor],
    tolerance: Tolerance,
) -> Distance:
    """Rounding goes both ways, so an error that scales every element gets less room."""
    needed = abs(factor - 1) / (2 * tolerance.shift_share)
    is_judged = tolerance.atol is None and distance.rel_error > abs(factor - 1) / 2
    if not is_judged or distance.fails or needed <= tolerance.rtol:
        return distance
    scaled = count = 0
    for chunks in zip(*map(_chunks, tensors), strict=True):
        ours, theirs, _ = _finite(*chunks)
        scaled += int(((theirs / ours - factor).abs() < abs(factor - 1)).sum())
        count += int(ours.count_nonzero())
    if count < _FEWEST_SCALED or scaled < _MOSTLY * count:
        return distance
    text = f"The candidate's values are {factor:.3g} times the reference's."
    return replace(distance, passing_rtol=needed, hidden=HiddenError(needed, abs(factor - 1), text))


def _with_hidden(
    distance: Distance, reference: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance
) -> Distance:
    channels, least = tolerance.channels, min(_NEGLIGIBLE, tolerance.rtol / 100)
    if channels is None or tolerance.atol is not None or distance.rel_error == math.inf:
        return distance
    is_real = reference.is_floating_point() and candidate.is_floating_point()
    if not is_real or (distance.rel_error < least and channels != "joined"):
        return distance
    if distance.abs_error <= tolerance.rtol * tolerance.least_scale:  # the rounding of its terms
        return distance
    is_rounded = tolerance.rtol >= _HALF_PRECISION and tolerance.shift_share < 1
    room = Room(tolerance.shift_share, tolerance.rtol * is_rounded, tolerance.keeps_parts)
    found = hidden_errors(reference, candidate, room, channels)
    worst = max(found, key=lambda x: x.passing_rtol, default=None)
    if worst is None or worst.passing_rtol <= distance.passing_rtol:
        return distance
    is_hidden = worst.passing_rtol > tolerance.rtol
    return replace(distance, passing_rtol=worst.passing_rtol, hidden=worst if is_hidden else None)


def _masked(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not dtype.is_floating_point:
        return torch.zeros_like(tensor, dtype=torch.bool)
    return is_mask(tensor.real, dtype)


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() > _CHUNK and tensor.ndim > 1:  # flattening it whole might copy it
        rows = _CHUNK // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)
    elif tensor.numel():
        yield from tensor.reshape(-1).split(_CHUNK)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _scale(tensor: torch.Tensor, tolerance: Tolerance) -> float:
    squares = count = peak = 0.0
    has_fill = False
    for chunk in map(_widened, _chunks(tensor)):
        if may_be_mask(chunk.real.min()) or not chunk.sum().isfinite():
            chunk = chunk[chunk.isfinite() & ~may_be_mask(chunk.real)]
        data = _without_fill(chunk)
        has_fill |= len(data) < len(chunk)
        squares, count = squares + torch.vdot(data, data).real.item(), count + len(data)
        if tolerance.peak_share and len(data):
            peak = max(peak, data.abs().max().item())
    if not count or squares == math.inf:  # an infinite scale would let everything pass
        return tolerance.least_scale
    least = 0.0 if has_fill else tolerance.least_scale  # it would be that of an added fill
    return max(math.sqrt(squares / count), tolerance.peak_share * peak, least)


def _without_fill(values: torch.Tensor) -> torch.Tensor:
    """One number that is repeated far beyond all others, as 1e9 for "no distance", is no data."""
    sizes = values.abs()
    if not len(sizes) or (peak := sizes.max()) < _LEAST_FILL:
        return values
    is_far = sizes > peak / UNLIKE
    far = values[is_far]
    is_fill = len(far) > 1 and (far == far[0]).all() and values.count_nonzero() > len(far)
    return values[~is_far] if is_fill else values


def _finite(mine: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Both with zeros for masks, NaN and inf, and whether they have those in different places."""
    ours, theirs = _widened(mine), _widened(other)
    if ours.dtype != theirs.dtype:
        ours, theirs = ours.to(torch.complex128), theirs.to(torch.complex128)
    least = ours.real.min().minimum(theirs.real.min())
    if (ours.sum() + theirs.sum()).isfinite() and not may_be_mask(least):
        return ours, theirs, False
    masks = _masked(ours, mine.dtype) & _masked(theirs, other.dtype)
    alike = masks | (ours == theirs) | (ours.isnan() & theirs.isnan())
    usable = ours.isfinite() & theirs.isfinite() & ~masks
    return ours.where(usable, 0), theirs.where(usable, 0), not (usable | alike).all()


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.inf if part else 0.0
