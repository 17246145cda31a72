"""Tells from statistics, which no layout changes, whether two tensors may be the same one."""

import math
from collections.abc import Iterable

from tensorscope.comparison.metrics.distance import estimate
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Point


def distance(ours: Point, theirs: Point, tolerances: Tolerances) -> float:
    """Infinite unless they may be."""
    if ours.stats is None or theirs.stats is None or not could_pair(ours, theirs):
        return math.inf
    gap = estimate(ours.stats, theirs.stats, tolerances.default(ours, theirs))
    return math.inf if gap.fails else gap.passing_rtol


def nearest(ours: Point, others: Iterable[Point], tolerances: Tolerances) -> Point | None:
    """Of those that may be the same, the first with its shape, or else the first."""
    near = [(x.shape != ours.shape, distance(ours, x, tolerances), x) for x in others]
    best = min((x for x in near if x[1] < math.inf), key=lambda x: x[:2], default=None)
    return best[2] if best else None


def could_pair(ours: Point, theirs: Point) -> bool:
    return ours.numel == theirs.numel and same_sort(ours, theirs)


def same_sort(ours: Point, theirs: Point) -> bool:
    return ours.dtype.is_floating_point == theirs.dtype.is_floating_point
