"""Lines up a tensor of a run on a whole sequence with the same tensor of a run on a part of it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tensorscope.checks.probing.rounding import differs, typical_size
from tensorscope.torch_compat.devices import widest_float

_MAX_LAYOUTS = 64
_ZERO = 1e-9  # what cancels to nothing, as the mean after a norm does, is rounding throughout


@dataclass(frozen=True)
class Match:
    """The way of laying one tensor over another that leaves the smallest distance.

    Attributes:
        indices: For each axis, the slices of the whole that are compared; None for all.
        distance: The largest relative difference between those and the part.
        is_certain: False if an axis has shrunk in a way that the positions do not explain, so that
            a distance may come from the layout.
    """

    indices: tuple[torch.Tensor | None, ...]
    distance: float
    is_certain: bool

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        return _selected(tensor, self.indices)


@dataclass(frozen=True)
class Alignment:
    """The positions `start` to `stop`, of `length`, are those that two runs must agree on.

    Attributes:
        is_cut: Whether the second run has only those. Otherwise it is as long as the first.
        samples: The size of the batch, if it has several. No part of that axis is left out.
    """

    length: int
    start: int
    stop: int
    is_cut: bool = True
    samples: int = 0

    def match(self, whole: torch.Tensor, part: torch.Tensor) -> Match | None:
        """None if the shapes rule out that one is a part of the other."""
        if whole.ndim != part.ndim:
            return None
        sizes = list(zip(whole.shape, part.shape, strict=True))
        if any(ours < theirs or (ours > theirs and not self.is_cut) for ours, theirs in sizes):
            return None
        is_certain = all(self._explains(*x) for x in sizes)
        choices = [list(self._cut(*x) if self.is_cut else self._uncut(x[0])) for x in sizes]
        best = None
        for indices in itertools.islice(itertools.product(*choices), _MAX_LAYOUTS):
            theirs = part if self.is_cut else _selected(part, indices)
            found = distance(_selected(whole, indices), theirs)
            if best is None or found < best.distance:
                best = Match(indices, found, is_certain)
            if found < _ZERO:
                break
        return best

    def _explains(self, ours: int, theirs: int) -> bool:
        """The axis may have the positions merged with others, with some added, or downsampled."""
        kept = self.stop - self.start
        is_downsampled = ours < self.length and abs(theirs - ours * kept / self.length) < 2
        return (
            ours - theirs in (0, self.length - kept) or self._scales(ours, theirs) or is_downsampled
        )

    def _scales(self, ours: int, theirs: int) -> bool:
        return not ours % self.length and ours * (self.stop - self.start) == theirs * self.length

    def _cut(self, ours: int, theirs: int) -> Iterator[torch.Tensor | None]:
        if ours == theirs:
            yield None
        elif self._scales(ours, theirs):
            yield from self._merged(ours)
        else:
            every, after = torch.arange(ours, device="cpu"), self.length - self.stop
            first = round((ours - theirs) * self.start / max(self.start + after, 1))
            yield every[first : first + theirs]
            if (added := ours - self.length) > 0 and theirs == added + self.stop - self.start:
                for before in sorted({0, 1, added}):  # as with a [CLS], or an image's patches
                    own = every[before:]
                    yield torch.cat(
                        [every[:before], own[self.start : self.stop], own[self.length :]]
                    )

    def _uncut(self, size: int) -> Iterator[torch.Tensor | None]:
        if size != self.length:
            yield None
        if size and not size % self.length:
            yield from self._merged(size)
        first, last = math.ceil(size * self.start / self.length), size * self.stop // self.length
        if size not in (self.length, self.samples) and 0 < last - first < size:  # at another rate
            yield torch.arange(first, last, device="cpu")

    def _merged(self, size: int) -> Iterator[torch.Tensor]:
        """The positions may share their axis with samples or heads, on either side."""
        every, others = torch.arange(size, device="cpu"), size // self.length
        for inner in (x for x in range(1, others + 1) if not others % x):
            yield every.view(-1, self.length, inner)[:, self.start : self.stop].flatten()


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest difference, relative to the element and its like; inf if one is not finite."""
    if ours.shape != theirs.shape:
        return math.inf
    if not (changed := differs(ours, theirs)).any():
        return 0.0
    if not ours.is_floating_point():
        return math.inf
    ours, theirs = torch.atleast_1d(widest_float(ours), widest_float(theirs))
    size = ours.abs().maximum(theirs.abs()) + typical_size(ours) + _ZERO
    return ((ours - theirs).abs() / size).nan_to_num(math.inf).where(changed, 0).max().item()


def _selected(tensor: torch.Tensor, indices: tuple[torch.Tensor | None, ...]) -> torch.Tensor:
    for axis, index in enumerate(indices):
        if index is not None:
            tensor = tensor.index_select(axis, index.to(tensor.device))
    return tensor
