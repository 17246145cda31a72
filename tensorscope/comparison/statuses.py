"""Sorts differences into new, inherited and absorbed, by following the reference's dataflow."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Gap
from tensorscope.comparison.outline import Point

OK, NEW, INHERITED, ABSORBED, RAISED = "ok", "new", "inherited", "absorbed", "raised"

_GROSS = 0.05  # a relative error from which two tensors may simply be different things
_JUMP = 4.0  # without a rerun, error counts as new where it grows this much

Gaps = Mapping[Pair, Gap]


class Judge:
    """`free` has the gaps between the two runs as they are."""

    def __init__(self, pairing: Pairing, free: Gaps) -> None:
        self._operations, self._free = pairing.reference.operations, free
        self._tolerances = pairing.tolerances
        self._pairs = pairing.pairs
        self._at: dict[Point, list[Pair]] = {}
        for pair in self._pairs:
            self._at.setdefault(pair.reference, []).append(pair)
        self._crashed = bool(pairing.crashes)
        self.absorbed = self._absorbed()

    def steerable(self) -> set[Pair]:
        """Inside code that differs, a fault can be small at its op and large a few ops on, as
        an epsilon is. So there the reference's values go in only at the boundaries."""
        return {x for x in self._pairs if x.is_boundary or x.in_same_code} - self.absorbed

    def statuses(self, local: Gaps, steered: Collection[Pair]) -> dict[Pair, str]:
        """`local` has the gaps while the reference's values were put in at `steered`."""
        checks = self.steerable()
        failing = {x for x, gap in local.items() if gap.fails and self._free[x].fails}
        counted = self._leading_to(failing & checks, failing - self.absorbed, local)
        new: set[Pair] = set()
        tainted: set[Point] = set()  # by new error that could not be taken out
        for inputs, outputs in self._in_order():
            is_fed = not tainted.isdisjoint(inputs)
            for point in outputs:
                is_tainted = is_fed
                for pair in self._at.get(point, ()):
                    if pair in counted and not is_tainted:
                        new.add(pair)
                    if pair in counted or pair in steered:
                        is_tainted = pair not in steered
                if is_tainted:
                    tainted.add(point)
        # A guess that fails by itself and passes nothing on was a wrong guess.
        wrong = {x for x in failing - counted if x.is_guess}
        return self._labelled(new, wrong)

    def statuses_without_rerun(self) -> dict[Pair, str]:
        """Error is new where it jumps."""
        before: dict[Point, float] = {}
        new = set()
        for inputs, outputs in self._in_order():
            fed = max((before.get(x, 0.0) for x in inputs), default=0.0)
            for point in outputs:
                before[point] = fed
                for pair in self._at.get(point, ()):
                    gap = self._free[pair]
                    if pair not in self.absorbed:
                        if gap.fails and fed <= min(gap.rtol, gap.passing_rtol / _JUMP):
                            new.add(pair)
                        before[point] = max(before[point], gap.passing_rtol)
        return self._labelled(new, set())

    def amplifier(self, statuses: Mapping[Pair, str]) -> Pair | None:
        """If an output is far off though nothing adds error: where it outgrew the tolerance."""
        free, exceeds_drift = self._free, self._tolerances.exceeds_drift
        far = {x for x in self._pairs if x.is_output and exceeds_drift(free[x])}
        failing = {x for x, status in statuses.items() if status == INHERITED}
        leading = self._leading_to(far, failing, free)
        return next((x for x in self._pairs if x in leading), None)

    def _labelled(self, new: set[Pair], wrong: set[Pair]) -> dict[Pair, str]:
        wrong |= {x for x in self.absorbed if x.is_guess and not x.is_boundary}
        begun = (x for x in self.absorbed if x.is_boundary or not self._is_fed_error(x))
        labels = dict.fromkeys(begun, ABSORBED) | dict.fromkeys(new, NEW)
        return {
            x: labels.get(x, INHERITED) if self._free[x].fails else OK
            for x in self._pairs
            if x not in wrong
        }

    def _is_fed_error(self, pair: Pair) -> bool:
        inputs = pair.reference.maker.inputs if pair.reference.maker else ()
        return any(self._free[y].fails for x in inputs for y in self._at.get(x, ()))

    def _absorbed(self) -> set[Pair]:
        """Differences that do not last: another layout or convention, or an op's passing noise."""
        free = self._free
        failing = {x for x in self._pairs if free[x].fails}

        def least(pair: Pair, after: float) -> float:
            return min(free[pair].rel_error, math.inf if pair.is_output else after)

        later = self._downstream(least)
        healed = {
            x
            for x in failing
            if x.is_guess and free[x].rel_error > _GROSS
            if later[x.reference] <= min(free[x].rtol, free[x].rel_error / 10)
        }
        lasting = failing - healed
        return failing - self._leading_to({x for x in lasting if x.is_boundary}, lasting, free)

    def _leading_to(self, goals: set[Pair], among: set[Pair], gaps: Gaps) -> set[Pair]:
        """The goals, and those `among` the pairs from which a path leads to one of them without
        passing a pair that agrees."""

        def through(pair: Pair, after: float) -> float:
            return 1.0 if pair in goals else after if pair not in gaps or gaps[pair].fails else 0.0

        reached = self._downstream(through)
        return goals | {x for x in among if reached[x.reference]}

    def _downstream(self, through: Callable[[Pair, float], float]) -> dict[Point, float]:
        """For each point, the most that any of its readers passes back to it."""
        dead_end = math.inf if self._crashed else 0.0  # after a crash, anything may have mattered
        after: dict[Point, float] = {}
        passed: dict[Point, float] = {}
        for _, outputs in reversed(list(self._in_order())):
            for point in outputs:
                following = (passed.get(y, 0.0) for x in point.readers for y in x.outputs)
                level = after[point] = max(following, default=dead_end)
                for pair in reversed(self._at.get(point, ())):
                    level = through(pair, level)
                passed[point] = level
        return after

    def _in_order(self) -> Iterable[tuple[Sequence[Point], Sequence[Point]]]:
        """What each op reads and makes, after the model's own inputs."""
        yield [], [point for point in self._at if point.maker is None]
        yield from ((x.inputs, x.outputs) for x in self._operations)
