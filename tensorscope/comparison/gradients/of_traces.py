"""Compares the statistics of the gradients that two traces have."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorscope.comparison import caveats
from tensorscope.comparison.gradients import pairs as gradient_pairs
from tensorscope.comparison.gradients.pairs import GradientPair
from tensorscope.comparison.gradients.rows import GradientEvidence, gradient_rows
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import estimate, magnitude
from tensorscope.comparison.outline import Activation, RunOutline, UsedWeight
from tensorscope.comparison.result import Result
from tensorscope.record.gradients import Gradients
from tensorscope.record.steps import Statistics

_NONE = Statistics(0.0, 0.0, 0.0, 0.0, 0, 0)

Parameters = Mapping[str, Activation]  # as the outline of a trace has them, by name


def with_gradients(
    result: Result,
    pairing: Pairing,
    alike: Sequence[Pair],
    sides: Sequence[tuple[Gradients, Parameters]],
) -> Result:
    """The result with the rows of the backward pass after its own. `alike` has the pairs that are
    the same tensor."""
    stats: dict[Activation | UsedWeight, Statistics] = {}
    for run, (gradients, parameters) in zip(pairing.sides.values(), sides, strict=True):
        stats.update(_statistics(run, gradients, parameters))
    ends = list(_parameter_pairs(pairing, sides[0][1], sides[1][1]))
    starved = {
        x: "candidate" if x.reference in stats else "reference"
        for x in ends
        if (x.reference in stats) != (x.candidate in stats)
    }
    pairs = [*gradient_pairs.of_activations(alike), *ends]
    pairs = [x for x in pairs if x in starved or (x.reference in stats and x.candidate in stats)]
    for pair in pairs if not ends else ():  # with no parameters, each gradient is a result
        pair.is_end = True
    ordered = gradient_pairs.linked(pairing, pairs, {x: magnitude(y) for x, y in stats.items()})
    total = {
        x: estimate(stats.get(x.reference, _NONE), stats.get(x.candidate, _NONE), x.tolerance)
        for x in ordered
    }
    rows = gradient_rows(pairing, GradientEvidence(ordered, total, starved=starved))
    compared = {y for x in ordered for y in (x.reference, x.candidate)}
    left_out = [
        name for _, each in sides for name, x in each.items() if x in stats.keys() - compared
    ]
    unchecked = [caveats.unpaired_gradients(left_out)] if left_out or not rows else []
    if rows and all(x.kind != "statistics" for x in result.caveats):
        unchecked.append(caveats.gradient_statistics())
    return replace(
        result,
        rows=(*result.rows, *rows.values()),
        gradients=tuple(row for pair, row in rows.items() if pair.is_end),
        caveats=(*result.caveats, *unchecked),
    )


def _statistics(
    run: RunOutline, gradients: Gradients, parameters: Parameters
) -> Iterator[tuple[Activation, Statistics]]:
    for operation in run.operations:
        if operation.index in gradients.steps and operation.outputs:
            yield operation.outputs[0], gradients.steps[operation.index]
    for row in gradients.parameters:
        if row.stats is not None and row.name in parameters:
            yield parameters[row.name], row.stats


def _parameter_pairs(
    pairing: Pairing, ours: Parameters, theirs: Parameters
) -> Iterator[GradientPair]:
    for name, x in ours.items():
        y = theirs.get(pairing.paths.translated(name) or name)
        if y is not None and x.numel == y.numel and x.consumers:
            layout = Pair(x, y, x.consumers[0].call)
            yield GradientPair(x, y, layout, (x.consumers, y.consumers), name, True, True)
