"""Six numbers for any tensor, computed without changing it and without ever raising."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensorscope.record.steps import Statistics, Value
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.internals import (
    is_distributed,
    local_part,
    no_torch_function,
    unobserved,
)
from tensorscope.torch_compat.wrappers import inner_tensors

# On the CPU a chunk stays in cache for its three passes, and float32 sums over it stay accurate.
_CPU_CHUNK = 1 << 20
_DEVICE_CHUNK = 1 << 24  # bounds the temporaries on an accelerator
_SMALL = 1 << 15  # up to this, copying a strided tensor beats working out its memory order
_TINY = 128  # below this, Python's builtins beat three calls into torch
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}  # their shapes count elements that share a byte


class Part(NamedTuple):
    """The summary of some of a tensor's elements."""

    finite: float
    min: float
    max: float
    mean: float
    spread: float  # the sum of squared distances from the mean
    nan: float
    inf: float


class Summary(NamedTuple):
    """Statistics in the making. Parts that are still tensors have not left their device."""

    parts: list[Part | torch.Tensor]
    repeats: int = 1  # how often an expanded tensor shows each element


class Meter:
    """Fills in the statistics of values. Those on an accelerator wait there until `fetch`."""

    def __init__(self, defer: bool = True) -> None:
        self._defer = defer
        self._waiting: dict[Value, Summary] = {}
        self.saw_shards = False

    def measure(self, value: Value, tensor: torch.Tensor) -> bool:
        """Return whether this kind of tensor can be measured."""
        if _is_ordinary(value, tensor) and (stats := _measure_ordinary(tensor)):
            value.stats = stats
            return True
        if is_distributed(type(tensor)):
            self.saw_shards, tensor = True, local_part(tensor)
        summary = summarise(tensor)
        if summary is None:
            return False
        if self._defer and not tensor.is_cpu:
            self._waiting[value] = summary
        else:
            value.stats = combine(summary)
        return True

    def share(self, value: Value, source: Value) -> bool:
        """Give a value the statistics of one with the same elements, if that has any."""
        value.stats = source.stats
        if self._waiting and source in self._waiting:
            self._waiting[value] = self._waiting[source]
            return True
        return source.stats is not None

    def fetch(self) -> None:
        """Bring the waiting statistics over, in one transfer per device."""
        waiting, self._waiting = self._waiting, {}
        rows: dict[torch.device, dict[int, torch.Tensor]] = {}
        if waiting:
            cuda.wait()  # the model may have used other streams than the one that reads
        with no_torch_function(), unobserved():
            for summary in waiting.values():
                for part in summary.parts:
                    if isinstance(part, torch.Tensor):
                        rows.setdefault(part.device, {})[id(part)] = part
            fetched: dict[int, Part] = {}
            for parts in rows.values():
                try:
                    table = torch.stack(list(parts.values())).tolist()
                except RuntimeError:  # a device-side assert has ended the use of this device
                    return
                fetched.update(zip(parts, map(Part._make, table), strict=True))
        for value, summary in waiting.items():
            ready = [fetched.get(id(part), part) for part in summary.parts]
            value.stats = combine(Summary(ready, summary.repeats))


def statistics(tensor: torch.Tensor) -> Statistics | None:
    """The statistics now, or None for a tensor whose elements cannot be read."""
    with no_torch_function():
        summary = summarise(tensor)
        return None if summary is None else combine(summary)


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements exist, so that it is safe to copy or compute with.

    Offloaders and FSDP free a tensor's storage and leave its shape, and torch segfaults on reading
    such a tensor. This reads no element, makes no device wait and never raises.

    Args:
        tensor: Of any layout or subclass.

    Returns:
        False if the storage is freed or too small for the shape, for a meta, fake or
        uninitialised lazy tensor, and for a sparse, nested or wrapper tensor that holds one.
    """
    try:
        with no_torch_function(), unobserved():
            return _has_elements(tensor)
    except Exception:  # a subclass may do anything
        return False


def _has_elements(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return False
    if (inner := inner_tensors(tensor.detach() if _is_compound(tensor) else tensor)) is not None:
        return all(map(_has_elements, inner))
    return tensor.untyped_storage().device.type != "meta" and _fits_its_storage(tensor)


def _is_compound(tensor: torch.Tensor) -> bool:
    """Asking one of these for its values would add an autograd node."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and (
        tensor.is_nested or tensor.layout is not torch.strided
    )


def _fits_its_storage(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    room = tensor.untyped_storage().nbytes() * _PER_BYTE.get(tensor.dtype, 1)
    return not span or (tensor.storage_offset() + span) * tensor.itemsize <= room


def summarise(tensor: torch.Tensor) -> Summary | None:
    if not is_readable(tensor):
        return None
    try:
        if tensor.is_nested:
            tensor = tensor.values()  # type: ignore[operator, unused-ignore]
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None  # a wrapper such as DTensor might start a collective
        if tensor.is_cuda and cuda.is_capturing():
            return None
        with unobserved():
            if tensor.requires_grad:
                tensor = tensor.detach()
            return _summarise_any_layout(tensor)
    except Exception:  # under vmap, out of memory, a dtype that has no arithmetic
        return None


def first_position(mask: torch.Tensor) -> tuple[int, ...]:
    """The index of the first true element."""
    first = int(mask.flatten().byte().argmax())
    return tuple(map(int, np.unravel_index(first, mask.shape)))  # torch's would import sympy


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view with each expanded axis cut down to the one slice that it repeats."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _is_ordinary(value: Value, tensor: torch.Tensor) -> bool:
    """Nearly every activation is, and for a small one the general path costs more than the sums."""
    return (
        value.dtype is torch.float32
        and value.stride is not None
        and type(tensor) is torch.Tensor
        and tensor.is_cpu
        and 1 < (count := tensor.numel()) <= _CPU_CHUNK
        and (count <= _SMALL or tensor.is_contiguous())
    )


def _measure_ordinary(tensor: torch.Tensor) -> Statistics | None:
    try:
        if not _fits_its_storage(tensor):
            return None
        with unobserved():
            count, low, high, mean, spread, nan, inf = _cpu_part(
                (tensor.detach() if tensor.requires_grad else tensor).ravel()
            )
    except RuntimeError:  # under vmap
        return None
    return None if nan or inf else Statistics(low, high, mean, (spread / (count - 1)) ** 0.5, 0, 0)


def _summarise_any_layout(tensor: torch.Tensor) -> Summary:
    count = tensor.numel()
    if not count:
        return Summary([])
    if tensor.layout is not torch.strided:
        if tensor.is_mkldnn:
            return _summarise_any_layout(tensor.to_dense())
        stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        zeros = Part(count - stored.numel(), 0, 0, 0, 0, 0, 0)
        return Summary([*_summarise_any_layout(stored.contiguous()).parts, zeros])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if not tensor.is_contiguous():
        tensor = without_repeats(tensor)
        # Order does not matter, and in memory order a transposed tensor needs no copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = tensor.reshape(-1)
    stored_count = flat.numel()
    part, size = (_cpu_part, _CPU_CHUNK) if flat.is_cpu else (_exact_part, _DEVICE_CHUNK)
    chunks = (flat,) if stored_count <= size else flat.split(size)
    return Summary([part(chunk) for chunk in chunks], count // stored_count)


def _cpu_part(flat: torch.Tensor) -> Part:
    """Plain sums, if the result shows that they were good enough."""
    dtype, count = flat.dtype, flat.numel()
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
    if low == high and math.isfinite(total):
        return Part(count, low, high, low, 0.0, 0, 0)
    spread = squares - total * total / count
    if not 1e-20 < squares < math.inf:  # NaN, overflow or underflow
        return Part._make(_exact_part(flat).tolist())
    if spread < 0.01 * squares:  # the subtraction has cancelled most digits
        centre = flat.mean()
        centred = flat - centre
        rest = centred.sum().item()
        total, spread = centre.item() * count + rest, centred.dot(centred).item() - rest**2 / count
    return Part(count, low, high, total / count, max(spread, 0.0), 0, 0)


def _exact_part(flat: torch.Tensor) -> torch.Tensor:
    """A `Part` as a tensor. It never reads a result, so it does not make the device wait."""
    flat = flat.abs() if flat.is_complex() else flat
    flat = flat.to(torch.float32 if flat.is_mps else torch.float64)
    finite = flat.isfinite()
    count, nan = finite.sum(), flat.isnan().sum()
    mean = flat.where(finite, 0).sum() / count
    return torch.stack(
        [
            count,
            flat.where(finite, math.inf).min(),
            flat.where(finite, -math.inf).max(),
            mean,
            (flat - mean).where(finite, 0).square().sum(),
            nan,
            flat.numel() - count - nan,
        ]
    )


def combine(summary: Summary) -> Statistics:
    parts: Sequence[Part] = [
        part if isinstance(part, Part) else Part._make(part.tolist()) for part in summary.parts
    ]
    whole = parts[0] if len(parts) == 1 else _merge(parts)
    repeats = summary.repeats
    nan, inf, count = int(whole.nan) * repeats, int(whole.inf) * repeats, whole.finite * repeats
    if not count:
        return Statistics(math.nan, math.nan, math.nan, math.nan, nan, inf)
    std = math.sqrt(whole.spread * repeats / (count - 1)) if count > 1 else math.nan
    return Statistics(whole.min, whole.max, whole.mean, std, nan, inf)


def _merge(parts: Iterable[Part]) -> Part:
    count = mean = spread = nan = inf = 0.0
    low, high = math.inf, -math.inf
    for part in parts:
        nan, inf = nan + part.nan, inf + part.inf
        if part.finite:
            gap, share = part.mean - mean, part.finite / (count + part.finite)
            spread += part.spread + gap * count * share * gap
            count, mean = count + part.finite, mean + gap * share
            low, high = min(low, part.min), max(high, part.max)
    return Part(count, low, high, mean, spread, nan, inf)
