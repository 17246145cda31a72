"""Pairs the ops of two stretches of code that need not be written alike."""

import difflib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from tensorscope.comparison.matching.similarity import could_pair, statistics_distance
from tensorscope.comparison.metrics.distance import Tolerance, estimate
from tensorscope.comparison.metrics.tolerances import DEFAULT_RTOL, Tolerances
from tensorscope.comparison.op_kinds import computes, family, is_batch_norm, only_moves
from tensorscope.comparison.outline import Activation, Operation, UsedWeight

_MAX_PRODUCT = 3000**2  # of the two lengths; aligning takes time in proportion to it
_PLACEMENT = ("dtype", "device")


def same_ops(ours: Sequence[Operation], theirs: Sequence[Operation]) -> bool:
    return [x.name for x in ours] == [x.name for x in theirs]


def same_code(ours: Sequence[Operation], theirs: Sequence[Operation]) -> bool:
    """The same ops with the same settings, so that whatever one adds by itself is rounding."""
    return same_ops(ours, theirs) and all(
        _settings(x) == _settings(y) for x, y in zip(ours, theirs, strict=True)
    )


def aligned(
    ours: Sequence[Operation],
    theirs: Sequence[Operation],
    tolerances: Tolerances,
    known: Mapping[Operation, Operation],
) -> list[tuple[Operation, Operation]]:
    """`known` has the pairs that are sure already, of these ops and of others."""
    if not same_ops(ours, theirs):
        return list(_searched(ours, theirs, tolerances, known))
    in_order = dict(zip(ours, theirs, strict=True))
    if any(x.site != y.site for x, y in in_order.items()):
        # Other code may do the same ops in another order, as with q, k and v.
        found = list(_searched(ours, theirs, tolerances, known))
        if any(in_order[x] is not y for x, y in found):
            return found
    return list(in_order.items())


def _searched(
    ours: Sequence[Operation],
    theirs: Sequence[Operation],
    tolerances: Tolerances,
    known: Mapping[Operation, Operation],
) -> Iterator[tuple[Operation, Operation]]:
    """First by names in a file, by weights and by values, which hold in any order. Those pairs
    then anchor an alignment of the rest by op and size."""
    ours, theirs = ([x for x in side if _is_worth_pairing(x)] for side in (ours, theirs))
    if len(ours) * len(theirs) > _MAX_PRODUCT:
        return
    here = set(theirs)
    anchors = {x: known[x] for x in ours if known.get(x) in here} or _by_name(ours, theirs)
    _add_by_weights(ours, theirs, anchors)
    _add_by_values(ours, theirs, anchors, tolerances)
    yield from anchors.items()
    anchored = {x: x for x in anchors} | {y: x for x, y in anchors.items()}
    left, right = ([anchored.get(x) or _token(x) for x in side] for side in (ours, theirs))
    matcher = difflib.SequenceMatcher(None, left, right, autojunk=False)
    for _, start, stop, other_start, other_stop in matcher.get_opcodes():
        mine = [x for x in ours[start:stop] if x not in anchored]
        others = [x for x in theirs[other_start:other_stop] if x not in anchored]
        if len(mine) != len(others):  # one op for several: only their ends can be the same
            mine, others = mine[-1:], others[-1:]
        for x, y in zip(mine, others, strict=False):
            if could_pair(x.outputs[0], y.outputs[0]):
                yield x, y


def _is_worth_pairing(operation: Operation) -> bool:
    """Two authors, or an author and an exporter, agree on the arithmetic and not on the views."""
    readable = bool(operation.outputs) and operation.outputs[0].stats is not None
    return readable and (computes(operation) or bool(operation.weights) > only_moves(operation))


def _settings(operation: Operation) -> str:
    return repr([(key, x) for key, x in operation.attributes.items() if key not in _PLACEMENT])


def _token(operation: Operation) -> Hashable:
    # A folded norm's counterpart is the layer that it went into.
    kind = "conv" if is_batch_norm(operation) else family(operation.name)
    return kind, operation.outputs[0].numel


def _by_name(ours: Sequence[Operation], theirs: Sequence[Operation]) -> dict[Operation, Operation]:
    """Tools that edit a file keep the names of its values. Exporters' counters mean nothing."""
    named = {x.outputs[0].name: x for x in theirs if "/" in x.outputs[0].name}
    found = ((x, named.get(x.outputs[0].name)) for x in ours)
    return {x: y for x, y in found if y and x.outputs[0].shape == y.outputs[0].shape}


def _add_by_weights(
    ours: Sequence[Operation], theirs: Sequence[Operation], anchors: dict[Operation, Operation]
) -> None:
    """By an op's last weight, so that `linear` finds the Add of its bias after a MatMul."""
    taken = set(anchors.values())
    weighted = [x for x in theirs if x.weights and x not in taken]
    found: dict[Operation, list[Operation]] = {}
    for x in (x for x in ours if x.weights and x not in anchors):
        fitting = (y for y in weighted if could_pair(x.outputs[0], y.outputs[0]))
        alike = [y for y in fitting if _alike(x.weights[-1], y.weights[-1])]
        if len(alike) == 1:
            found.setdefault(alike[0], []).append(x)
    anchors.update((mine[0], y) for y, mine in found.items() if len(mine) == 1)


def _alike(ours: UsedWeight, theirs: UsedWeight) -> bool:
    if math.prod(ours.shape) != math.prod(theirs.shape) or not (ours.stats and theirs.stats):
        return False
    rtol = max(DEFAULT_RTOL.get(x.dtype, 0.0) for x in (ours, theirs)) / 20  # stored, not computed
    return ours.stats.std > 0 and not estimate(ours.stats, theirs.stats, Tolerance(rtol)).fails


def _add_by_values(
    ours: Sequence[Operation],
    theirs: Sequence[Operation],
    anchors: dict[Operation, Operation],
    tolerances: Tolerances,
) -> None:
    taken = set(anchors.values())
    by_size: dict[int, list[Operation]] = {}
    for y in (y for y in theirs if y not in taken):
        by_size.setdefault(y.outputs[0].numel, []).append(y)
    near = [
        (family(x.name) != family(y.name), apart, x.index, y.index, x, y)
        for x in ours
        if x not in anchors and _varies(x.outputs[0])
        for y in by_size.get(x.outputs[0].numel, ())
        if (apart := statistics_distance(x.outputs[0], y.outputs[0], tolerances)) < math.inf
    ]
    for *_, x, y in sorted(near):
        if x not in anchors and y not in taken:
            anchors[x] = y
            taken.add(y)


def _varies(activation: Activation) -> bool:
    return activation.stats is not None and (activation.numel == 1 or activation.stats.std > 0)
