"""Finds the column of a batch's features that is its target over again."""

import math
from dataclasses import dataclass

import torch

MAX_TARGETS = 4  # more columns than this are a reconstruction

_MIN_ROWS = 4
_FEATURES_PER_TARGET = 3
_TOLERANCE = 1e-4  # of the target's standard deviation


@dataclass(frozen=True)
class Leak:
    """Each of the target's columns is in the features.

    Attributes:
        columns: Where, as indices into one sample.
        is_rescaled: Whether they differ from the target by a factor and an offset.
        evidence: How many rows differ from the most common one, and so could have disagreed.
    """

    columns: tuple[tuple[int, ...], ...]
    is_rescaled: bool
    evidence: int


def find_leak(features: torch.Tensor, target: torch.Tensor) -> Leak | None:
    """Compare the target with the features, sample by sample.

    Args:
        features: Samples first, as the first layer got them.
        target: One label or a few numbers for each sample, or for each of its positions.
    """
    for axis in (1, *((-1,) if features.ndim > 2 else ())):
        table = features.flatten(1) if axis == 1 else features.flatten(0, -2)
        shape = features.shape[1:] if axis == 1 else features.shape[-1:]
        rows, width = table.shape
        if rows >= _MIN_ROWS and target.numel() % rows == 0:
            count = target.numel() // rows
            if 0 < count <= min(MAX_TARGETS, width // _FEATURES_PER_TARGET):
                return _matched(table.double(), target.reshape(rows, count).double(), shape)
    return None


def _matched(table: torch.Tensor, targets: torch.Tensor, shape: torch.Size) -> Leak | None:
    centred = table - table.mean(0)
    columns, is_rescaled = [], False
    for target in targets.T:
        deviations = target - target.mean()
        slopes = deviations @ centred / centred.square().sum(0)
        errors = (centred * slopes - deviations[:, None]).abs().amax(0)
        matches = (errors < _TOLERANCE * target.std()).nonzero().flatten().tolist()
        exact = [x for x in matches if torch.allclose(table[:, x], target, rtol=1e-3, atol=0)]
        # A round factor was written on purpose, as in a toy problem. A scaler's is never round.
        scaled = [x for x in matches if not _is_round(float(slopes[x]))]
        if not (exact or len(scaled) == 1):
            return None
        is_rescaled |= not exact
        index = torch.arange(math.prod(shape)).view(shape) == (exact or scaled)[0]
        columns.append(tuple(index.nonzero()[0].tolist()))
    if 2 * torch.linalg.matrix_rank(centred, rtol=_TOLERANCE) < min(len(table) - 1, len(table.T)):
        return None  # most columns follow from a few, as in windows of a periodic series
    commonest = int(targets[:, 0].unique(return_counts=True)[1].max())
    return Leak(tuple(columns), is_rescaled, len(targets) - commonest)


def _is_round(number: float) -> bool:
    return math.isclose(number, float(f"{number:.2g}"), rel_tol=1e-5)
