"""Says where the compiler, and not the source, adds a row's error."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from tensorscope.comparison.backends.deviation import Deviation
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.outline import Activation
from tensorscope.comparison.result import Row
from tensorscope.comparison.statuses import NEW
from tensorscope.record.notation import listed

_SHARE = 0.1  # of a row's new error, below which the compiler is not what causes it


def with_compiled_causes(
    rows: Mapping[Pair, Row], deviations: Mapping[Activation, Deviation]
) -> dict[Pair, Row]:
    """`deviations` are those of both sides."""
    explained, paired = dict(rows), {x for pair in rows for x in (pair.reference, pair.candidate)}
    for pair, row in rows.items() if deviations else ():
        ends = {"candidate": pair.candidate, "reference": pair.reference}
        found = [
            (side, x, deviations[x])
            for side, end in (ends.items() if row.status == NEW else ())
            for x in _since_last_row(end, paired)
            if x in deviations
        ]
        if not found:
            continue
        side, activation, deviation = max(found, key=lambda x: x[2].rel_error)
        if not deviation.rel_error < _SHARE * row.new_error:
            cause = _cause(side, activation, deviation)
            module = _module(pair, activation, deviation) if deviation.fused else row.module
            explained[pair] = replace(row, module=module, cause=cause)
    return explained


def _since_last_row(activation: Activation, paired: Collection[Activation]) -> list[Activation]:
    """It, and those that lead to it and have no row of their own."""
    found, seen = [activation], {activation}
    for later in found:
        earlier = later.producer.inputs if later.producer else ()
        found += (new := [x for x in earlier if x not in paired and x not in seen])
        seen.update(new)
    return found


def _module(pair: Pair, activation: Activation, deviation: Deviation) -> str:
    """The reference's name for the innermost module that has all the ops of a fusion."""
    assert activation.producer is not None
    calls = zip(activation.producer.call.with_parents(), pair.call.with_parents(), strict=False)
    ancestries = [set(x.call.with_parents()) for x in deviation.fused]
    return next((ours.path for own, ours in calls if all(own in x for x in ancestries)), "")


def _cause(side: str, activation: Activation, deviation: Deviation) -> str:
    assert activation.producer is not None
    name = f"`{activation.producer.name}`"
    if deviation.is_other_code:
        return (
            f"The {side}'s compiled code runs other ops here than the same code run eagerly. Look "
            "for a branch on `torch.compiler.is_compiling()`."
        )
    if deviation.fused:
        names = listed([*(f"`{x.name}`" for x in deviation.fused), name], most=6)
        return (
            f"The {side}'s compiled code gives other values for {names} together than they give "
            "eagerly. The tensors between them cannot be shown as they are, as when a fusion is "
            "wrong, or the backend changes all that a graph returns."
        )
    return (
        f"The {side}'s compiled code gives other values for {name} than it gives eagerly on the "
        "same inputs."
    )
