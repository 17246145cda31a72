"""Finds a tensor's largest elements a piece at a time, so that it is never copied whole."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensorscope.tracing.chunks import without_repeats

_PIECE = 1 << 22  # elements


class Located(NamedTuple):
    """One element."""

    position: tuple[int, ...]
    number: float
    tokens: Sequence[str] = ()


def largest_elements(
    tensor: torch.Tensor, count: int, real: Callable[[torch.Tensor], torch.Tensor]
) -> list[Located]:
    """The finite ones, by magnitude. `real` gives a piece a dtype that has all the arithmetic."""
    found = []
    for corner, piece in _pieces(without_repeats(tensor.detach()), np.zeros(tensor.ndim, int)):
        numbers = real(piece).flatten()
        sizes, places = numbers.abs().nan_to_num_(-1, -1).topk(min(count, len(numbers)))
        for place in places[sizes > 0].tolist():
            position = corner + np.unravel_index(place, piece.shape)
            found.append(Located(tuple(position.tolist()), float(numbers[place])))
    return sorted(found, key=lambda x: (-abs(x.number), x.position))[:count]


def _pieces(tensor: torch.Tensor, corner: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    if tensor.numel() <= _PIECE:
        yield corner, tensor
        return
    axis = next(n for n, size in enumerate(tensor.shape) if size > 1)
    first, second = tensor.tensor_split(2, axis)
    yield from _pieces(first, corner)
    yield from _pieces(second, corner + first.shape[axis] * (np.arange(tensor.ndim) == axis))
