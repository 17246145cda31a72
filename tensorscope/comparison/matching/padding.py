"""Aligns two batches of one shape that are padded on other sides."""

from dataclasses import dataclass
from typing import Self

import torch

from tensorscope.comparison.matching.pair import Window


@dataclass(frozen=True)
class TokenPlaces:
    """Where each side has the tokens that are no padding.

    Attributes:
        shape: The batch size and the padded length.
        samples: Each token's sample. `reference` and `candidate` have its position there.
    """

    shape: tuple[int, ...]
    samples: torch.Tensor
    reference: torch.Tensor
    candidate: torch.Tensor

    @classmethod
    def find(cls, ours: torch.Tensor, theirs: torch.Tensor, rtol: float) -> Self | None:
        """From token ids or their embeddings. None unless only the padding has moved."""
        ours, theirs = (x.double().reshape(*x.shape[:2], -1) for x in (ours, theirs))
        atol = rtol * ours.square().mean().sqrt().item()

        def equal(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return torch.isclose(x, y, rtol, atol).all(-1)

        for row in (~equal(ours, theirs)).any(1).nonzero().flatten()[:1]:
            for pad in (ours[row, -1], ours[row, 0]):
                mine, others = (_stripped(~equal(x, pad)) for x in (ours, theirs))
                is_same_length = mine.any() and torch.equal(mine.sum(1), others.sum(1))
                if is_same_length and equal(ours[mine], theirs[others]).all():
                    samples, places = mine.nonzero().T
                    return cls(ours.shape[:2], samples, places, others.nonzero()[:, 1])
        return None

    def window(self, shape: tuple[int, ...]) -> Window | None:
        """For a tensor with a number or a vector for each position, of each sample or of all."""
        batch, length = self.shape
        if len(shape) not in (2, 3) or shape[0] not in (1, batch) or shape[1] != length:
            return None
        samples = self.samples if shape[0] == batch else torch.zeros_like(self.samples)
        return Window((samples, self.reference), (samples, self.candidate))

    def spans(self, shape: tuple[int, ...]) -> bool:
        """Whether a tensor has the positions along some axis."""
        return self.shape[1] in shape or self.shape[0] * self.shape[1] in shape


def _stripped(is_token: torch.Tensor) -> torch.Tensor:
    """From the first token to the last. The padding may also be a token in between."""
    return (is_token.cumsum(1) > 0) & (is_token.flip(1).cumsum(1).flip(1) > 0)
