"""Recognises differences inside two models that are no fault of either."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, magnitude
from tensorscope.comparison.op_kinds import family, is_training, only_moves
from tensorscope.comparison.outline import Activation, Operation
from tensorscope.record.op_traits import CONSTANTS, DROPOUTS

_DROP = 10.0  # an error that falls this much in one step is not just thinned out
_NOISE_GROWTH = 4.0  # of the rounding error from before
_NOISE = 0.01  # of the tolerance
_CANCELLING = 10.0  # a sum's terms over its result
_MOST_ROUNDING = 0.05  # a relative error
_ONE_HOT = 0.9  # a softmax is saturated if its squares add up to this much
_MAX_OPS = 50  # looked at upstream of one pair
# These drop an error only for some inputs, so with others it would last.
_DISCARDING = {"relu", "relu6", "clip", "hardtanh", "sign", "round", "floor", "ceil", "topk"}
_DISCARDING |= {"max", "min", "amax", "amin", "maximum", "minimum", "maxpool", "sigmoid", "tanh"}
_WEIGHTING = {"linear", "matmul", "conv", "convtranspose"}


def made_up_for(
    operations: Sequence[Operation],
    at: Mapping[Activation, Sequence[Pair]],
    total: Mapping[Pair, Distance],
) -> set[Pair]:
    """The failing pairs whose error ends on every path, at once, and leaves only rounding.

    That is a bias or a scale that one side applies later, units in another order, or padding that
    is masked out. `at` has the pairs of each of the reference's activations.
    """
    noise, carried = _levels(operations, at, total)
    erased = zeroed(operations, at, total)

    def ends_at(pair: Pair, source: Operation) -> bool:
        dtypes = [x.dtype for x in (pair.reference, pair.candidate)]
        if _discards(source) or not all(x.is_floating_point for x in dtypes):
            return False
        distance, fed = total[pair], _largest(carried.get(x) for x in source.inputs)
        before = [
            *(noise.get(x, 0.0) for x in source.inputs),
            *(torch.finfo(x).eps for x in dtypes),
        ]
        if distance.rel_error > max(_NOISE_GROWTH * max(before), _NOISE * distance.rtol):
            return False
        # Added to something large, an error is smaller only by comparison.
        return fed is None or (
            _DROP * distance.rel_error <= fed.felt_error
            and _DROP * distance.abs_error <= fed.abs_error
        )

    # For an error in an activation: whether it ends on all paths. Absent if there is no path.
    ends: dict[Activation, bool] = {}
    for operation in reversed(operations):
        fates = []
        for output in operation.outputs:
            pairs = at.get(output, ())
            if any(x.is_output and total[x].fails for x in pairs):
                ends[output] = False
            if output in erased:
                fates.append(False)
            elif agreeing := [x for x in pairs if not total[x].fails]:
                fates.append(any(ends_at(x, operation) for x in agreeing))
            elif output in ends:
                fates.append(ends[output])
        for operand in operation.inputs if fates and _reads_values(operation) else ():
            ends[operand] = ends.get(operand, True) and all(fates)
    failing = (x for pairs in at.values() for x in pairs if total[x].fails and not x.is_output)
    # What nothing reads, such as a recurrent layer's last state, may well include the padding.
    is_aligned = any(x.window for x in total)
    return {x for x in failing if ends.get(x.reference, is_aligned)}


def zeroed(
    operations: Sequence[Operation],
    at: Mapping[Activation, Sequence[Pair]],
    total: Mapping[Pair, Distance],
) -> set[Activation]:
    """Where no error from before can show: after a gate or a layer that starts at zero."""
    products = (y for x in operations if _multiplies_by_zero(x) for y in x.outputs)
    return {x for x in products if not any(total[y].fails for y in at.get(x, ()))}


class MovedTerms:
    """The pairs that may lack a term which the candidate applies a step later, such as a bias.

    Given the reference's values there, the candidate applies it twice, so the next pair fails too.
    Error from before hides that from `made_up_for`, and so it takes a run to tell.
    """

    def __init__(self, isolated: Mapping[Pair, Distance], overwritten: Collection[Pair]) -> None:
        self._isolated = isolated
        self._at: dict[Activation, list[Pair]] = {}
        for pair in overwritten:
            self._at.setdefault(pair.reference, []).append(pair)
        failing = (x for x in overwritten if isolated[x].fails and not x.is_output)
        self._suspects = {x: found for x in failing if (found := self._around(x))}
        self._trying: list[tuple[list[Pair], list[Pair]]] = []

    def next_trial(self) -> set[Pair]:
        """The pairs to leave as the candidate makes them. None of them feeds another."""
        suspects = self._suspects
        ready = [
            x for x, (_, following) in suspects.items() if suspects.keys().isdisjoint(following)
        ]
        self._trying = [suspects.pop(x) for x in ready]
        return {x for copies, _ in self._trying for x in copies}

    def confirmed(self, rerun: Mapping[Pair, Distance]) -> set[Pair]:
        """Those of the trial after which the candidate does better with its own values."""

        def improves(pair: Pair) -> bool:
            return pair in rerun and 2 * rerun[pair].rel_error < self._isolated[pair].rel_error

        return {x for copies, after in self._trying if all(map(improves, after)) for x in copies}

    def _around(self, pair: Pair) -> tuple[list[Pair], list[Pair]] | None:
        """It with its views, and the next pairs. None unless all of those fail."""
        copies, following = [pair], list[Pair]()
        pending, seen = [(pair.reference, True)], set[Operation]()
        while pending and len(seen) < _MAX_OPS:
            activation, is_copy = pending.pop()
            for consumer in (x for x in activation.consumers if x not in seen and _reads_values(x)):
                seen.add(consumer)
                moves = is_copy and only_moves(consumer)
                for output in consumer.outputs:
                    (copies if moves else following).extend(self._at.get(output, ()))
                    if moves or output not in self._at:
                        pending.append((output, moves))
        is_suspect = following and all(self._isolated[x].fails for x in following)
        return (copies, following) if is_suspect else None


def is_rounding(pair: Pair, distance: Distance, overwritten: Collection[Pair]) -> bool:
    """Whether a sum that cancels, as in E[x²] - E[x]², has magnified rounding into this error."""
    clean = {x for other in overwritten for x in (other.reference, other.candidate)}
    pending, seen, most = [pair.reference, pair.candidate], set[Operation](), 0.0
    while pending and len(seen) < _MAX_OPS:
        if (producer := pending.pop(0).producer) is not None and producer not in seen:
            seen.add(producer)
            most = max(most, _cancellation(producer))
            pending += [x for x in producer.inputs if x not in clean]
    allowed = min(_NOISE * distance.rtol * most, _MOST_ROUNDING)
    return most >= _CANCELLING and distance.rel_error <= allowed


def paired_with_unfinished(pairing: Pairing, total: Mapping[Pair, Distance]) -> set[Pair]:
    """Guesses that took the last op before a crash for the result of the call that crashed."""

    def is_wrong(pair: Pair) -> bool:
        ours, theirs = pair.reference.producer, pair.candidate.producer
        if not (pair.is_guess and ours and theirs) or family(ours.name) == family(theirs.name):
            return False
        sides = zip(pairing.sides.values(), (ours, theirs), strict=True)
        return total[pair].fails and any(run.ends_early and not x.call.outputs for run, x in sides)

    return set(filter(is_wrong, pairing.pairs))


def _levels(
    operations: Sequence[Operation],
    at: Mapping[Activation, Sequence[Pair]],
    total: Mapping[Pair, Distance],
) -> tuple[dict[Activation, float], dict[Activation, Distance | None]]:
    """For each activation, the error of the nearest pairs at or before it: of those that agree,
    and of those that fail if there is no agreeing one in between."""
    noise: dict[Activation, float] = {}
    carried: dict[Activation, Distance | None] = {}
    for operation in operations:
        for output in operation.outputs:
            distances = [total[x] for x in at.get(output, ())]
            agreeing = [x.rel_error for x in distances if not x.fails]
            noise[output] = max(
                agreeing or (noise.get(x, 0.0) for x in operation.inputs), default=0
            )
            fed = distances or (carried.get(x) for x in operation.inputs)
            carried[output] = None if agreeing else _largest(fed)
    return noise, carried


def _discards(operation: Operation) -> bool:
    stats = operation.outputs[0].stats
    if family(operation.name) == "softmax" and stats is not None:
        return magnitude(stats) ** 2 > _ONE_HOT * stats.mean
    drops = operation.name in DROPOUTS and is_training(operation)
    return family(operation.name) in _DISCARDING or drops


def _multiplies_by_zero(operation: Operation) -> bool:
    kind = family(operation.name)
    if kind in _WEIGHTING:
        factors = [x.stats for x in operation.inputs if len(x.shape) > 1]
        factors += [x.stats for x in operation.weights if len(x.shape) > 1]
    elif kind == "mul" or kind.endswith("norm"):
        factors = [x.stats for x in operation.outputs[:1]]
    else:
        return False
    return any(x and x.min == x.max == 0 for x in factors)


def _reads_values(operation: Operation) -> bool:
    return family(operation.name) != "shape" and operation.name not in CONSTANTS


def _largest(distances: Iterable[Distance | None]) -> Distance | None:
    return max(filter(None, distances), key=lambda x: x.felt_error, default=None)


def _cancellation(operation: Operation) -> float:
    """How much larger a difference's terms are than its result, or than its least element if it
    is a variance or another positive number."""
    terms = [magnitude(x.stats) for x in operation.inputs if x.dtype.is_floating_point]
    stats = operation.outputs[0].stats if operation.outputs else None
    if family(operation.name) not in ("sub", "add") or len(terms) != 2 or stats is None:
        return 0.0
    is_positive = family(operation.name) == "sub" and stats.min > -_NOISE * stats.max
    result = max(stats.min, 0.0) if is_positive else magnitude(stats)
    return min(terms) / result if result else math.inf
