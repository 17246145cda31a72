"""Searches for a small set of parts that brings the error under a target.

Trying every set would take 2**n runs. Errors of separate parts add up much like independent noise,
so the parts are ranked by the harm that each does alone, and sets near the top are tried.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tensorscope.comparison.bisection.plan import Part, PlanRow

_MAX_SINGLES = 48  # with more parts than this, harm is first measured for stretches of them
_ONE_BY_ONE = 8  # up to this many, no count is skipped
_MAX_EXCHANGES = 16  # sets that are tried for each smaller size
_MAX_POINTS = 24  # of the curve
_NEAR = 1.05  # times the least error, where the target is out of reach

# The outputs' error with these parts as in the reference. It is called many times with one set.
Error = Callable[[frozenset[Part]], float]


@dataclass(frozen=True)
class Choice:
    """The parts to leave as in the reference, and the harm of all that were looked at."""

    kept: Sequence[Part] = ()
    harm: Mapping[Part, float] = field(default_factory=dict)


def within_reach(target: float, least: float) -> float:
    """The target. If even the `least` error misses that, an error close to the least."""
    return target if least <= target else least * _NEAR


def fewest(parts: Sequence[Part], error: Error, target: float) -> Choice:
    """None of those it chooses can be spared. With all of the parts the target has to be met."""

    def suffices(some: Collection[Part]) -> bool:
        return error(frozenset(some)) <= target

    if suffices(()):
        return Choice()
    harm, estimate = _harm(parts, error, target)
    ranked = sorted(parts, key=estimate.__getitem__, reverse=True)
    kept = _pruned(ranked[: _shortest_start(ranked, suffices)], suffices)
    while len(kept) > 1 and (fewer := next(filter(suffices, _one_fewer(kept, ranked)), None)):
        kept = _pruned(sorted(fewer, key=ranked.index), suffices)
    return Choice(kept, {x: harm.get(x, math.nan) for x in ranked})


def nearest(guess: Choice, error: Error, target: float) -> Choice:
    """For an error that more parts can raise: takes in or drops one at a time, while that helps."""
    ranked = list(guess.harm)
    movable = ranked[: len(guess.kept) + _MAX_EXCHANGES]

    def descended(kept: frozenset[Part]) -> frozenset[Part]:
        while error(kept) > target:
            best = min((kept ^ {x} for x in movable), key=error, default=kept)
            if not (error(best) <= target or _NEAR * error(best) < error(kept)):
                break
            kept = best
        return kept

    found = descended(frozenset(guess.kept))
    if error(found) > target:
        found = min(descended(frozenset()), found, key=error)
    enough = within_reach(target, error(found))
    kept = _pruned([x for x in ranked if x in found], lambda x: error(frozenset(x)) <= enough)
    return Choice(kept, guess.harm)


def plan_rows(choice: Choice, error: Error) -> tuple[PlanRow, ...]:
    kept, harm = choice.kept, choice.harm
    every = math.ceil(len(kept) / _MAX_POINTS)
    rows = [
        PlanRow(
            part,
            True,
            harm.get(part, math.nan),
            math.nan if (len(kept) - count) % every else error(frozenset(kept[:count])),
        )
        for count, part in enumerate(kept, 1)
    ]
    return (*rows, *(PlanRow(x, False, size) for x, size in harm.items() if x not in kept))


def _harm(
    parts: Sequence[Part], error: Error, target: float
) -> tuple[dict[Part, float], dict[Part, float]]:
    """That which was measured, and an estimate for every part."""
    everything, width = frozenset(parts), 1
    if len(parts) > _MAX_SINGLES:
        width = math.isqrt(len(parts))
    stretches = [parts[start : start + width] for start in range(0, len(parts), width)]
    waiting = sorted(((error(everything - {*x}), x) for x in stretches), key=lambda x: x[0])
    estimate = {part: size / math.sqrt(len(x)) for size, x in waiting for part in x}
    harm: dict[Part, float] = {}
    while waiting and (
        width == 1 or _matters(waiting[-1][0], [*harm.values(), *(x for x, _ in waiting)], target)
    ):
        harm |= {x: error(everything - {x}) for x in waiting.pop()[1]}
    return harm, estimate | harm


def _matters(harm: float, among: Sequence[float], target: float) -> bool:
    """Whether the target is missed if this harm stays, with all those that are smaller."""
    return math.hypot(*(x for x in among if x <= harm)) > target


def _shortest_start(ranked: Sequence[Part], suffices: Callable[[Collection[Part]], bool]) -> int:
    too_few, count = 0, 1
    while count < len(ranked) and not suffices(ranked[:count]):
        too_few, count = count, min(count + 1 if count < _ONE_BY_ONE else 2 * count, len(ranked))
    counts = range(too_few + 1, count)
    return counts.start + bisect.bisect_left(counts, True, key=lambda x: suffices(ranked[:x]))


def _pruned(kept: Sequence[Part], suffices: Callable[[Collection[Part]], bool]) -> list[Part]:
    needed = list(kept)
    for part in reversed(kept):
        if suffices(others := [x for x in needed if x != part]):
            needed = others
    return needed if len(needed) == len(kept) else _pruned(needed, suffices)


def _one_fewer(kept: Sequence[Part], ranked: Sequence[Part]) -> list[tuple[Part, ...]]:
    """Sets in which the least harmful few have given way to fewer, the most promising first."""
    fixed = kept[:-3]
    spare = [x for x in ranked if x not in fixed][:_MAX_EXCHANGES]
    choices = list(itertools.combinations(spare, len(kept) - len(fixed) - 1))
    choices.sort(key=lambda some: sum(map(spare.index, some)))
    return [(*fixed, *some) for some in choices[:_MAX_EXCHANGES]]
