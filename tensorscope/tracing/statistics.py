"""Six numbers for any tensor, computed without changing it and without ever raising."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from tensorscope.record.steps import Statistics
from tensorscope.torch_compat import cuda, devices
from tensorscope.torch_compat.internals import (
    is_wrapper_tensor,
    no_torch_function,
    unobserved,
)
from tensorscope.torch_compat.wrappers import inner_tensors, jagged_parts, untransformed
from tensorscope.tracing.chunks import chunks, row_counts, span, without_repeats
from tensorscope.tracing.cpu_statistics import CPU_CHUNK
from tensorscope.tracing.moments import Moments, cpu_moments, device_moments, merged
from tensorscope.tracing.quick_statistics import QuickStatistics, finish_quick, start_quick

_DEVICE_CHUNK = 1 << 22  # bounds the temporaries on an accelerator
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}  # their shapes count elements that share a byte


class PendingStatistics(NamedTuple):
    """A tensor's statistics, by chunk. Parts that are still tensors have not left their device."""

    parts: list[Moments | torch.Tensor]
    repeats: int = 1  # how often an expanded tensor shows each element


def statistics(tensor: torch.Tensor) -> Statistics | None:
    """The statistics now, or None for a tensor whose elements cannot be read."""
    with no_torch_function(), suppress(Exception):
        if cuda.may_be_in_transit(tensor):
            devices.wait()
        try:
            return measured(tensor)
        except torch.OutOfMemoryError:
            with unobserved():
                return measured(tensor.detach().cpu())
    return None


def start_statistics(
    tensor: torch.Tensor, exact: bool = False
) -> QuickStatistics | PendingStatistics | None:
    """Start on the statistics without making a device wait. None if the elements cannot be read.

    Args:
        tensor: Of any layout or subclass.
        exact: Whether to do the work that non-finite elements need, which is many times more.

    Raises:
        torch.OutOfMemoryError: If the device has no room for that.
    """
    try:
        if tensor.is_cuda and cuda.is_capturing():
            return None
        with unobserved():
            if not _has_elements(tensor):
                return None
            if not (exact or is_on_host(tensor)) and _is_plain(tensor):
                with suppress(NotImplementedError):  # not every device has these kernels
                    return start_quick(tensor) or _summarise(tensor)
            return _summarise(tensor)
    except Exception as error:  # under vmap, or a dtype that has no arithmetic
        if devices.is_out_of_memory(error):
            raise torch.OutOfMemoryError(*error.args) from None
        return None


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether reading it makes no device wait."""
    return tensor.is_cpu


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
    """Start on the exact statistics, with no wait. None if the elements cannot be read."""
    with suppress(torch.OutOfMemoryError):
        if isinstance(pending := start_statistics(tensor, exact=True), PendingStatistics):
            return pending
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


def measured(tensor: torch.Tensor) -> Statistics | None:
    """As `statistics`, with torch functions off. It may raise `torch.OutOfMemoryError`."""
    started = start_statistics(tensor)
    if isinstance(started, QuickStatistics):
        with unobserved():
            [(_, stats)] = finish_quick([started])
        if isinstance(stats, Statistics):
            return stats
        started = start_statistics(tensor, exact=True)
    return combine(started) if isinstance(started, PendingStatistics) else None


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or is_wrapper_tensor(tensor)
    return tensor.layout is torch.strided and not is_special and untransformed(tensor) is tensor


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
        on_cpu = is_on_host(tensor)
        for chunk, counts in chunks(tensor, CPU_CHUNK if on_cpu else _DEVICE_CHUNK, weights):
            flat = chunk.dequantize() if chunk.is_quantized else chunk
            if not on_cpu:
                parts.append(device_moments(flat, counts))
            elif counts is None:
                parts.append(cpu_moments(flat))
            else:
                parts.append(Moments._make(device_moments(flat, counts).tolist()))
    return parts
