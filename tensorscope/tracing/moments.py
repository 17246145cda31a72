"""The count, range, mean and variance of a chunk of elements, in a form that can be merged."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

_TINY = 128  # below this, Python's builtins beat three calls into torch
_LOW_BITS = (1 << 11) - 1  # without these, a 64-bit integer is exact in float64
_WIDE_INTEGERS = (torch.int64, torch.uint64)


class Moments(NamedTuple):
    """The summary of some of a tensor's elements.

    `mean` and `spread` are those of `(x - origin) / unit`. The origin keeps the digits in which
    large, close elements differ, and the unit keeps squares from overflow and underflow.
    """

    finite: float
    min: float
    max: float
    mean: float
    spread: float  # the sum of squared distances from the mean
    nan: float
    inf: float
    origin: float = 0.0
    unit: float = 1.0

    def repeated(self, times: int) -> "Moments":
        """The same with each element counted that often."""
        counts = ("finite", "spread", "nan", "inf")
        return self._replace(**{name: getattr(self, name) * times for name in counts})


def cpu_moments(chunk: torch.Tensor) -> Moments:
    """Plain sums over a flat chunk, if the result shows that they were good enough."""
    flat, dtype, count = chunk, chunk.dtype, chunk.numel()
    if dtype is not torch.float32 and dtype is not torch.float64:
        flat = flat.abs() if dtype.is_complex else flat
        flat = flat.float() if dtype.itemsize <= 2 else flat.double()
    if count <= _TINY:
        numbers = flat.tolist()
        low, high, total, length = min(numbers), max(numbers), sum(numbers), math.hypot(*numbers)
        squares = length * length
    else:
        lowest, highest = flat.aminmax()
        low, high = lowest.item(), highest.item()
        total, squares = flat.sum().item(), flat.dot(flat).item()
    if flat is chunk or dtype not in _WIDE_INTEGERS or max(-low, high) < 2**53:
        if low == high and math.isfinite(total):
            return Moments(count, low, high, low, 0.0, 0, 0)
        if 1e-20 < squares < math.inf:  # else NaN, overflow or underflow
            spread = squares - total * total / count
            if spread >= 0.01 * squares:  # else the subtraction has cancelled most digits
                return Moments(count, low, high, total / count, spread, 0, 0)
            centre = flat.mean()
            centred = flat - centre
            rest, squares = centred.sum().item(), centred.dot(centred).item()
            spread = squares - rest * rest / count
            if spread > 0.01 * squares + 1e-36 * count:
                return Moments(count, low, high, rest / count, spread, 0, 0, centre.item())
    return Moments._make(device_moments(chunk).tolist())


def device_moments(chunk: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """`Moments` as a tensor, for any values. It reads no result, so it makes no device wait.

    Args:
        chunk: The elements, flat. Float32 can count 2**24 of them.
        weights: How often each element counts, as integers. By default, once.
    """

    def total(terms: torch.Tensor) -> torch.Tensor:
        return (terms if weights is None else terms * weights).sum(dtype=real)

    is_narrow = chunk.is_floating_point() and chunk.itemsize <= 4 and weights is None
    real = torch.float32 if is_narrow or chunk.is_mps else torch.float64
    flat = (chunk.abs() if chunk.is_complex() else chunk).to(real)
    finite = flat.isfinite()
    count, nan = total(finite), total(flat.isnan())
    inf = (flat.numel() if weights is None else weights.sum()) - count - nan
    counted = finite if weights is None else finite & (weights > 0)
    low, high = flat.where(counted, math.inf).min(), flat.where(counted, -math.inf).max()
    scaled, origin, unit = _rescaled(chunk, flat, low, high)
    mean = total(scaled.where(counted, 0)) / count
    spread = total((scaled - mean).where(counted, 0).square())
    return torch.stack([count, low, high, mean, spread, nan, inf, origin, unit])


def merged(parts: Sequence[Moments]) -> Moments:
    """The moments of all the parts' elements together."""
    nan, inf = sum(x.nan for x in parts), sum(x.inf for x in parts)
    parts = [x for x in parts if x.finite]
    if not parts:
        return Moments(0, math.nan, math.nan, math.nan, math.nan, nan, inf)
    count = sum(x.finite for x in parts)
    low, high = min(x.min for x in parts), max(x.max for x in parts)
    origin = max(low, 0.0) + min(high, 0.0)
    unit = math.ldexp(0.5, math.frexp(max(-low, high))[1])
    means = [(x.origin - origin) / unit + x.mean * x.unit / unit for x in parts]
    mean = math.fsum(x.finite * own for x, own in zip(parts, means, strict=True)) / count
    spread = math.fsum(
        (math.sqrt(x.spread / x.finite) * x.unit / unit) ** 2 * x.finite
        + (own - mean) ** 2 * x.finite
        for x, own in zip(parts, means, strict=True)
    )
    return Moments(count, low, high, mean, spread, nan, inf, origin, unit)


def _rescaled(
    chunk: torch.Tensor, flat: torch.Tensor, low: torch.Tensor, high: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`(chunk - origin) / unit`, the origin and the unit. `flat` is the chunk as wide floats."""
    if flat.dtype is torch.float64 and chunk.itemsize < 8:  # it has digits and range to spare
        return flat, torch.zeros_like(low), torch.ones_like(low)
    origin = low.clamp(min=0) + high.clamp(max=0)  # nearest to zero, so no distance overflows
    if chunk.dtype in _WIDE_INTEGERS and flat.dtype is torch.float64:
        bits = chunk.view(torch.int64)
        rounded = (bits & ~_LOW_BITS).view(chunk.dtype).to(flat.dtype)
        return (rounded - origin) + (bits & _LOW_BITS), origin, torch.ones_like(low)
    if chunk.dtype in (torch.int32, torch.int64) and flat.dtype is torch.float32:
        origin = origin * (1 - 2**-23)  # it may have been rounded up, out of the dtype's range
        return (chunk - origin.to(chunk.dtype)).float(), origin.trunc(), torch.ones_like(low)
    limit = -math.log2(torch.finfo(flat.dtype).tiny)
    width = torch.maximum(high - origin, origin - low)
    unit = width.log2().floor().clamp(-limit, limit).exp2()  # a power of two divides exactly
    return (flat - origin) / unit, origin, unit
