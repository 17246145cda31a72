"""Tells from statistics, which no layout changes, whether two tensors may be the same one."""

import math
from collections.abc import Iterable

from tensorscope.comparison.metrics.distance import estimate
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Activation


def statistics_distance(ours: Activation, theirs: Activation, tolerances: Tolerances) -> float:
    """Infinite unless the two may be the same tensor."""
    if ours.stats is None or theirs.stats is None or not could_pair(ours, theirs):
        return math.inf
    distance = estimate(ours.stats, theirs.stats, tolerances.default(ours, theirs))
    return math.inf if distance.fails else distance.passing_rtol


def nearest(
    ours: Activation, others: Iterable[Activation], tolerances: Tolerances
) -> Activation | None:
    """Of those that may be the same, the first with its shape, or else the first."""
    near = [(x.shape != ours.shape, statistics_distance(ours, x, tolerances), x) for x in others]
    best = min((x for x in near if x[1] < math.inf), key=lambda x: x[:2], default=None)
    return best[2] if best else None


def could_pair(ours: Activation, theirs: Activation) -> bool:
    return ours.numel == theirs.numel and floats_alike(ours, theirs)


def floats_alike(ours: Activation, theirs: Activation) -> bool:
    """Whether both are floating-point tensors, or neither is."""
    return ours.dtype.is_floating_point == theirs.dtype.is_floating_point
