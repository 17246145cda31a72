"""The statistics of a tensor on an accelerator in three reads, with no copy of it and no wait.

They are right for finite elements that float32 can square and tell apart. For any others the
result shows that it is not, and whether the tensor has a NaN or an inf.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from tensorscope.record.steps import Statistics
from tensorscope.tracing.chunks import memory_order, without_repeats

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_WIDENING = ("cuda", "meta")  # their reductions widen each element as they read it
_MAX_CAST = 1 << 24  # elements, where the kernels need a float32 copy
_MIN_ROW = 32  # the bounds of rows this long take a sixteenth of the tensor's memory
_MAX_MEAN = 1e3  # in standard deviations; beyond it float32 keeps too few digits of the variance
_MAX_INTEGER = 1 << 24  # that float32 holds exactly
_MIN_STD = 1e-16  # below it the squares may have underflowed


class QuickStatistics(NamedTuple):
    """Four numbers that have not left their device.

    Attributes:
        packed: 24 bytes. They start with the mean and the uncorrected standard deviation as
            float32, and end with the bounds in the tensor's own dtype.
    """

    packed: torch.Tensor
    dtype: torch.dtype
    numel: int


def start_quick(tensor: torch.Tensor) -> QuickStatistics | None:
    """Launch the kernels on a plain, strided tensor. None if its dtype has no such short cut."""
    dtype, count = tensor.dtype, tensor.numel()
    if not count or dtype not in _FLOATS + _INTEGERS or tensor.is_neg():
        return None
    x = tensor.detach()
    if not x.is_contiguous():
        x = without_repeats(x.permute(memory_order(x)))
    is_fused = dtype in _FLOATS and x.device.type in _WIDENING
    if not is_fused and dtype is not torch.float32 and x.numel() > _MAX_CAST:
        return None
    packed = x.new_empty(3, dtype=torch.int64)
    moments, bounds = packed.view(torch.float32), packed.view(dtype)
    _write_bounds(x, bounds[-2], bounds[-1])
    if is_fused:
        torch.std(x, None, correction=0, out=moments[1])
    else:
        x = x.float()
        moments[1].copy_(x.std(correction=0))
    torch.mean(x, None, dtype=torch.float32, out=moments[0])
    return QuickStatistics(packed, dtype, count)


def finish_quick(
    started: Iterable[QuickStatistics],
) -> Iterator[tuple[QuickStatistics, Statistics | str]]:
    """Each with its statistics, or else with "nan", "inf" or "finite". It waits for the devices."""
    groups: dict[tuple[torch.device, torch.dtype], list[QuickStatistics]] = {}
    for quick in started:
        groups.setdefault((quick.packed.device, quick.dtype), []).append(quick)
    for (_, dtype), group in groups.items():
        table = torch.stack([x.packed for x in group]).cpu()
        moments = table.view(torch.float32)[:, :2].tolist()
        bounds = table.view(dtype)[:, -2:].double().tolist()
        for quick, (mean, std), (low, high) in zip(group, moments, bounds, strict=True):
            yield quick, _settled(quick, low, high, mean, std)


def _write_bounds(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> None:
    """Without an axis, `aminmax` would copy a tensor that has gaps."""
    if x.is_contiguous():
        torch.aminmax(x, out=(low, high))
    elif (length := max(x.shape)) >= _MIN_ROW:
        axis = x.shape.index(length)
        rows = x.new_empty(2, *x.shape[:axis], *x.shape[axis + 1 :])
        torch.aminmax(x, dim=axis, out=(rows[0], rows[1]))
        torch.aminmax(rows, out=(low, high))
    else:
        torch.amin(x, out=low)
        torch.amax(x, out=high)


def _settled(
    quick: QuickStatistics, low: float, high: float, mean: float, std: float
) -> Statistics | str:
    count, nan = quick.numel, math.nan
    if math.isnan(low) or math.isnan(high):
        return Statistics(nan, nan, nan, nan, 1, 0) if count == 1 else "nan"
    if math.isinf(low) or math.isinf(high):
        return Statistics(nan, nan, nan, nan, 0, count) if low == high else "inf"
    if quick.dtype in _INTEGERS and max(-low, high) > _MAX_INTEGER:
        return "finite"
    if low == high:
        return Statistics(low, high, low, 0.0 if count > 1 else nan, 0, 0)
    if _MIN_STD < std < math.inf and abs(mean) <= _MAX_MEAN * std and count > 1:
        return Statistics(low, high, mean, std * math.sqrt(count / (count - 1)), 0, 0)
    return "finite"
