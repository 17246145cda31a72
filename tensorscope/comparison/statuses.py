"""Sorts differences into new, inherited and absorbed, by following the reference's dataflow."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tensorscope.comparison import harmless
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance
from tensorscope.comparison.outline import Activation

OK, NEW, INHERITED, ABSORBED, RAISED = "ok", "new", "inherited", "absorbed", "raised"

_GROSS = 0.05  # a relative error from which two tensors may simply be different things
_JUMP = 4.0  # without a rerun, error counts as new where it grows this much

Distances = Mapping[Pair, Distance]


class Attribution:
    """Gives each pair its status. `total` has the distances between the runs as they are."""

    def __init__(self, pairing: Pairing, total: Distances) -> None:
        self._operations, self._total = pairing.reference.operations, total
        self._tolerances = pairing.tolerances
        self._pairs = pairing.pairs
        self._at: dict[Activation, list[Pair]] = {}
        for pair in self._pairs:
            self._at.setdefault(pair.reference, []).append(pair)
        self._ends_early = pairing.ends_early
        outputs = [total[x] for x in self._pairs if x.is_output]
        self._outputs_agree = bool(outputs) and not (
            self._ends_early or any(x.fails for x in outputs)
        )
        self._wrong = harmless.paired_with_unfinished(pairing, total)
        self.absorbed = self._absorbed()

    def overwritable(self) -> set[Pair]:
        """Inside code that differs, a fault can be small at its op and large a few ops on, as
        an epsilon is. So there the reference's values go in only at the boundaries."""
        return {x for x in self._pairs if x.is_boundary or x.in_same_code} - self.absorbed

    def absorb(self, pairs: Collection[Pair]) -> None:
        """A run has shown that what follows makes up for these."""
        self.absorbed |= set(pairs)

    def statuses(self, isolated: Distances, overwritten: Collection[Pair]) -> dict[Pair, str]:
        """`isolated` has the distances with the reference's values put in at `overwritten`."""
        checks = self.overwritable()
        failing = {x for x, distance in isolated.items() if distance.fails and self._total[x].fails}
        counted = self._leading_to(failing & checks, failing - self.absorbed, isolated)
        if self._outputs_agree:
            counted -= {x for x in counted if harmless.is_rounding(x, isolated[x], overwritten)}
        new: set[Pair] = set()
        tainted: set[Activation] = set()  # by new error that could not be taken out
        for inputs, outputs in self._in_order():
            is_fed = not tainted.isdisjoint(inputs)
            for activation in outputs:
                is_tainted = is_fed
                for pair in self._at.get(activation, ()):
                    if pair in counted and not is_tainted:
                        new.add(pair)
                    if pair in counted or pair in overwritten:
                        is_tainted = pair not in overwritten
                if is_tainted:
                    tainted.add(activation)
        # A guess that fails by itself and passes nothing on was a wrong guess.
        wrong = {x for x in failing - counted if x.is_guess}
        return self._labelled(new, wrong)

    def statuses_without_rerun(self) -> dict[Pair, str]:
        """Error is new where it jumps."""
        before: dict[Activation, float] = {}
        new = set()
        for inputs, outputs in self._in_order():
            fed = max((before.get(x, 0.0) for x in inputs), default=0.0)
            for activation in outputs:
                before[activation] = fed
                for pair in self._at.get(activation, ()):
                    total = self._total[pair]
                    if pair not in self.absorbed:
                        if total.fails and fed <= min(total.rtol, total.passing_rtol / _JUMP):
                            new.add(pair)
                        before[activation] = max(before[activation], total.passing_rtol)
        return self._labelled(new, set())

    def amplified(self, statuses: Mapping[Pair, str]) -> Pair | None:
        """If an output is far off though nothing adds error: where it outgrew the tolerance."""
        total, exceeds_drift = self._total, self._tolerances.exceeds_drift
        far = {x for x in self._pairs if x.is_output and exceeds_drift(total[x])}
        failing = {x for x, status in statuses.items() if status == INHERITED}
        leading = self._leading_to(far, failing, total)
        return next((x for x in self._pairs if x in leading), None)

    def _labelled(self, new: set[Pair], wrong: set[Pair]) -> dict[Pair, str]:
        wrong |= self._wrong | {x for x in self.absorbed if x.is_guess and not x.is_boundary}
        begun = (x for x in self.absorbed if x.is_boundary or not self._is_fed_error(x))
        labels = dict.fromkeys(begun, ABSORBED) | dict.fromkeys(new, NEW)
        return {
            x: labels.get(x, INHERITED) if self._total[x].fails else OK
            for x in self._pairs
            if x not in wrong
        }

    def _is_fed_error(self, pair: Pair) -> bool:
        inputs = pair.reference.producer.inputs if pair.reference.producer else ()
        return any(self._total[y].fails for x in inputs for y in self._at.get(x, ()))

    def _absorbed(self) -> set[Pair]:
        """Differences that do not last: another layout or convention, or an op's passing noise."""
        total = self._total
        failing = {x for x in self._pairs if total[x].fails}

        def least(pair: Pair, after: float) -> float:
            return min(total[pair].rel_error, math.inf if pair.is_output else after)

        later = self._downstream(least, harmless.zeroed(self._operations, self._at, total))
        handed_on = {y for x in failing if x.is_output for y in self._before(x)}
        transient = {
            x
            for x in failing - handed_on
            if x.is_guess and total[x].rel_error > _GROSS
            if later[x.reference] <= min(total[x].rtol, total[x].rel_error / 10)
        }
        lasting = failing - transient - self._wrong
        lasting -= harmless.made_up_for(self._operations, self._at, total)
        # Tensors of two shapes are another layout, unless the outputs come to differ by them.
        shaped = {x for x in lasting if not (x.is_comparable or self._ends_early)}
        lasting -= shaped - self._leading_to({x for x in lasting if x.is_output}, shaped, total)
        return failing - self._leading_to({x for x in lasting if x.is_boundary}, lasting, total)

    def _leading_to(self, goals: set[Pair], among: set[Pair], distances: Distances) -> set[Pair]:
        """The goals, and those `among` the pairs from which a path leads to one of them without
        passing a pair that agrees."""

        def through(pair: Pair, after: float) -> float:
            agrees = pair in distances and not distances[pair].fails
            return 1.0 if pair in goals else 0.0 if agrees else after

        reached = self._downstream(through)
        again = {y for x in goals for y in self._before(x)}
        return goals | {x for x in among if reached[x.reference] or x in again}

    def _before(self, pair: Pair) -> list[Pair]:
        """The earlier pairs that have the same error in the same tensor, as a layer's result has
        before the candidate casts it."""
        pairs, error = self._at[pair.reference], self._total[pair].rel_error
        earlier = pairs[: pairs.index(pair)]
        return [x for x in earlier if math.isclose(self._total[x].rel_error, error, rel_tol=0.1)]

    def _downstream(
        self, through: Callable[[Pair, float], float], unseen: Collection[Activation] = ()
    ) -> dict[Activation, float]:
        """For each activation, the most that any of its consumers passes back to it. No error
        can show in the `unseen`, so they pass back that anything may have mattered."""
        dead_end = math.inf if self._ends_early else 0.0  # then anything may have mattered
        after: dict[Activation, float] = {}
        passed: dict[Activation, float] = {}
        for _, outputs in reversed(list(self._in_order())):
            for activation in outputs:
                following = (passed.get(y, 0.0) for x in activation.consumers for y in x.outputs)
                level = after[activation] = max(following, default=dead_end)
                for pair in reversed(self._at.get(activation, ())):
                    level = through(pair, level)
                passed[activation] = math.inf if activation in unseen else level
        return after

    def _in_order(self) -> Iterable[tuple[Sequence[Activation], Sequence[Activation]]]:
        """What each op reads and makes, after the model's own inputs."""
        yield [], [activation for activation in self._at if activation.producer is None]
        yield from ((x.inputs, x.outputs) for x in self._operations)
