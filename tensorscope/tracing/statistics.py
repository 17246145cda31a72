"""Six numbers for any tensor, computed without changing it and without ever raising."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from tensorscope.record.steps import Statistics, Value
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.internals import (
    is_distributed,
    is_wrapper_tensor,
    local_part,
    no_torch_function,
    unobserved,
)
from tensorscope.torch_compat.wrappers import inner_tensors, jagged_parts, untransformed
from tensorscope.tracing.chunks import chunks, row_counts, span
from tensorscope.tracing.moments import Moments, cpu_moments, device_moments, merged

# On the CPU a chunk stays in cache for its three passes, and float32 sums over it stay accurate.
_CPU_CHUNK = 1 << 20
_DEVICE_CHUNK = 1 << 24  # bounds the temporaries on an accelerator
_SMALL = 1 << 15  # up to this, copying a strided tensor beats working out its memory order
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}  # their shapes count elements that share a byte


class PendingStatistics(NamedTuple):
    """A tensor's statistics, by chunk. Parts that are still tensors have not left their device."""

    parts: list[Moments | torch.Tensor]
    repeats: int = 1  # how often an expanded tensor shows each element


class Meter:
    """Fills in the statistics of values. Those on an accelerator wait there until `fetch`."""

    def __init__(self, defer: bool = True) -> None:
        self._defer = defer
        self._waiting: dict[Value, PendingStatistics] = {}
        self.saw_shards = self.saw_vmap = False

    def measure(self, value: Value, tensor: torch.Tensor) -> bool:
        """Return whether this kind of tensor can be measured."""
        if stats := _ordinary_statistics(value, tensor):
            value.stats = stats
            return True
        if is_distributed(type(tensor)):
            self.saw_shards, tensor = True, local_part(tensor)
        pending = summarise(tensor)
        if pending is None:
            self.saw_vmap |= untransformed(tensor) is not tensor
            return False
        if self._defer and not tensor.is_cpu:
            self._waiting[value] = pending
        else:
            value.stats = combine(pending)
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
            for pending in waiting.values():
                for part in pending.parts:
                    if isinstance(part, torch.Tensor):
                        rows.setdefault(part.device, {})[id(part)] = part
            fetched: dict[int, list[float]] = {}
            for parts in rows.values():
                try:
                    table = torch.stack(list(parts.values())).tolist()
                except RuntimeError:  # a device-side assert has ended the use of this device
                    return
                fetched.update(zip(parts, table, strict=True))
        for value, pending in waiting.items():
            value.stats = combine(pending, read=lambda part: fetched[id(part)])


def statistics(tensor: torch.Tensor) -> Statistics | None:
    """The statistics now, or None for a tensor whose elements cannot be read."""
    with no_torch_function():
        pending = summarise(tensor)
        return None if pending is None else combine(pending)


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


def summarise(tensor: torch.Tensor) -> PendingStatistics | None:
    """Start on the statistics without making a device wait. None if the elements cannot be read."""
    try:
        if tensor.is_cuda and cuda.is_capturing():
            return None
        with unobserved():
            return _summarise(tensor) if _has_elements(tensor) else None
    except Exception:  # under vmap, out of memory, a dtype that has no arithmetic
        return None


def combine(
    *pending: PendingStatistics, read: Callable[[torch.Tensor], list[float]] = torch.Tensor.tolist
) -> Statistics:
    """Finish the statistics of one tensor, or of several taken as one.

    Args:
        pending: What `summarise` returned for each.
        read: Gives the numbers of a part that is on a device. The default waits for the device.
    """
    parts = []
    for own, repeats in pending:
        for part in own:
            moments = part if isinstance(part, Moments) else Moments._make(read(part))
            parts.append(moments if repeats == 1 else moments.repeated(repeats))
    whole = parts[0] if len(parts) == 1 and parts[0].finite else merged(parts)
    count, low, high, mean, spread, nan, inf, origin, unit = whole
    std = math.sqrt(spread / (count - 1)) * unit if count > 1 else math.nan
    return Statistics(low, high, origin + mean * unit, std, int(nan), int(inf))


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


def _has_elements(tensor: torch.Tensor) -> bool:
    if (inner := inner_tensors(tensor)) is not None:
        return all(map(_has_elements, inner))
    storage = tensor.untyped_storage()
    if tensor.is_meta or (
        type(tensor) is not torch.Tensor
        and (storage.device.type == "meta" or torch.nn.parameter.is_lazy(tensor))
    ):
        return False
    covered, room = span(tensor), storage.nbytes() * _PER_BYTE.get(tensor.dtype, 1)
    return not covered or (tensor.storage_offset() + covered) * tensor.itemsize <= room


def _ordinary_statistics(value: Value, tensor: torch.Tensor) -> Statistics | None:
    """Nearly every activation is finite float32 on the CPU, and for a small one the general path
    costs more than the sums. None for any other tensor."""
    if not (
        value.dtype is torch.float32
        and value.stride is not None
        and type(tensor) is torch.Tensor
        and tensor.is_cpu
        and 1 < (count := tensor.numel()) <= _CPU_CHUNK
        and ((dense := tensor.is_contiguous()) or count <= _SMALL)
    ):
        return None
    try:
        end = tensor.storage_offset() + (count if dense else span(tensor))
        if 4 * end > tensor.untyped_storage().nbytes():
            return None
        with unobserved():
            finite, low, high, mean, spread, _, _, origin, unit = cpu_moments(
                (tensor.detach() if tensor.requires_grad else tensor).ravel()
            )
    except RuntimeError:  # under vmap or grad
        return None
    if finite != count:
        return None
    return Statistics(low, high, origin + mean * unit, (spread / (count - 1)) ** 0.5 * unit, 0, 0)


def _summarise(tensor: torch.Tensor) -> PendingStatistics | None:
    if tensor.layout is torch.jagged:
        return _summarise_jagged(*jagged_parts(tensor))
    if is_wrapper_tensor(tensor):
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_nested:
        buffer = tensor.values()
        is_whole = tensor.is_contiguous() and buffer.numel() == tensor.numel()
        return PendingStatistics(_parts([buffer] if is_whole else tensor.unbind()))
    if tensor.layout is not torch.strided:
        if tensor.is_mkldnn:
            return _summarise(tensor.to_dense())
        stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        zeros = Moments(tensor.numel() - stored.numel(), 0.0, 0.0, 0.0, 0.0, 0, 0)
        return PendingStatistics([*_parts([stored]), zeros])
    if tensor.is_quantized and (
        tensor.qscheme() != torch.per_tensor_affine or tensor.dtype in _PER_BYTE
    ):
        tensor = tensor.dequantize()  # torch cannot slice these
    if tensor.is_contiguous():
        return PendingStatistics(_parts([tensor]))
    distinct = without_repeats(tensor)
    return PendingStatistics(_parts([distinct]), tensor.numel() // distinct.numel())


def _summarise_jagged(
    rows: torch.Tensor, starts: torch.Tensor, stops: torch.Tensor
) -> PendingStatistics | None:
    """The buffer may have rows that belong to no sample, and rows that several samples share."""
    if is_wrapper_tensor(rows):
        return None
    counts = row_counts(starts, stops, len(rows))
    if rows.is_cpu and bool((counts == 1).all()):
        return _summarise(rows)
    weights = counts.to(rows.device).view(-1, *[1] * (rows.ndim - 1)).expand(rows.shape)
    return PendingStatistics(_parts([rows], weights))


def _parts(
    tensors: Iterable[torch.Tensor], weights: torch.Tensor | None = None
) -> list[Moments | torch.Tensor]:
    parts: list[Moments | torch.Tensor] = []
    for tensor in tensors:
        on_cpu = tensor.is_cpu
        for chunk, counts in chunks(tensor, _CPU_CHUNK if on_cpu else _DEVICE_CHUNK, weights):
            flat = chunk.dequantize() if chunk.is_quantized else chunk
            if not on_cpu:
                parts.append(device_moments(flat, counts))
            elif counts is None:
                parts.append(cpu_moments(flat))
            else:
                parts.append(Moments._make(device_moments(flat, counts).tolist()))
    return parts
