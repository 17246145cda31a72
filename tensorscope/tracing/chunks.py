"""Cuts a tensor of any strides into flat chunks, so that no temporary is larger than one chunk."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

# Beyond this many showings of each stored element, counting them beats copying them.
_MAX_OVERLAP = 16


class Chunk(NamedTuple):
    """Some of a tensor's elements."""

    elements: torch.Tensor
    weights: torch.Tensor | None = None  # how often each counts, if not once


def chunks(tensor: torch.Tensor, size: int, weights: torch.Tensor | None = None) -> Iterator[Chunk]:
    """Each element once, in no particular order. A chunk is copied only when it is asked for.

    Args:
        tensor: A strided tensor.
        size: The most elements in a chunk.
        weights: How often each element counts, in the tensor's shape.
    """
    count = tensor.numel()
    if not count:
        return
    if weights is None and tensor.is_contiguous():
        flat = tensor.view(-1)
        yield from map(Chunk, (flat,) if count <= size else flat.split(size))
    elif count <= size:
        order = memory_order(tensor)
        counts = None if weights is None else weights.permute(order).reshape(-1)
        yield Chunk(tensor.permute(order).reshape(-1), counts)
    elif weights is None and (stored := span(tensor)) <= min(size, count // _MAX_OVERLAP):
        yield Chunk(tensor.as_strided((stored,), (1,)), _showings(tensor))
    else:
        shape, strides = tensor.shape, tensor.stride()
        axis = max(range(tensor.ndim), key=lambda i: ((shape[i] - 1) * strides[i], shape[i]))
        halves = (None, None) if weights is None else weights.chunk(2, axis)
        for half, counts in zip(tensor.chunk(2, axis), halves, strict=True):
            yield from chunks(half, size, counts)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The order of axes in which a transposed tensor is contiguous again."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view with each expanded axis cut down to the one slice that it repeats."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def span(tensor: torch.Tensor) -> int:
    """How many places of its storage a tensor covers, from its first element to its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.numel()
    strides = tensor.stride()
    return 1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)


def row_counts(starts: torch.Tensor, stops: torch.Tensor, rows: int) -> torch.Tensor:
    """For each of `rows` indices, how many of the ranges hold it. It makes no device wait."""
    index = torch.arange(rows, device=starts.device, dtype=starts.dtype)
    begun, ended = (torch.searchsorted(x.sort().values, index, right=True) for x in (starts, stops))
    return begun - ended


def _showings(tensor: torch.Tensor) -> torch.Tensor:
    """How often a view shows each place of its span. Each axis takes a moving sum of the counts."""
    counts = torch.ones(1, dtype=torch.int64, device=tensor.device)
    for n, step in zip(tensor.shape, tensor.stride(), strict=True):
        if n == 1 or step == 0:
            counts = counts * n
            continue
        length = len(counts) + (n - 1) * step
        sums = F.pad(counts, (0, length - len(counts) + -length % step)).view(-1, step).cumsum(0)
        counts = (sums - F.pad(sums[:-n], (0, 0, n, 0))).view(-1)[:length]
    return counts
