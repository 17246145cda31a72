"""From the measurements to the result, with all that the reader should know about it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorscope.comparison import row_builder
from tensorscope.comparison.causes import Causes
from tensorscope.comparison.caveats import pairing_caveats
from tensorscope.comparison.compiled_causes import with_compiled_causes
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.matching.windows import Alignment
from tensorscope.comparison.op_kinds import is_training
from tensorscope.comparison.outline import UsedWeight
from tensorscope.comparison.precision_loss import PrecisionLoss
from tensorscope.comparison.result import Caveat, Result
from tensorscope.comparison.statuses import ABSORBED, INHERITED, NEW, Attribution, Distances
from tensorscope.comparison.untraced_outputs import UntracedCheck
from tensorscope.comparison.weight_differences import TRANSPOSED, Differences
from tensorscope.errors import UsageError
from tensorscope.record.exceptions import add_note
from tensorscope.record.notation import counted, listed

_AMPLIFIED = "No step adds error by itself: smaller differences from before grow too large here."


@dataclass(frozen=True)
class Evidence:
    """What was measured of two models, or of two traces."""

    total: Distances
    statuses: Mapping[Pair, str]
    ruled_out: Collection[Pair]  # where error from before was taken out
    notes: Sequence[str]
    isolated: Distances = field(default_factory=dict)
    weights: Differences = field(default_factory=dict)
    untraced: UntracedCheck = field(default_factory=UntracedCheck)
    caveats: Sequence[Caveat] = ()
    loss: PrecisionLoss = field(default_factory=PrecisionLoss)
    alignment: Alignment | None = None


def require_pairs(pairing: Pairing) -> None:
    """Pairing nothing must not read as agreement, and two crashes leave nothing to go by."""
    runs, crashed = pairing.sides.items(), list(pairing.crashes.items())
    if len(crashed) == 2 or (crashed and not pairing.pairs and not crashed[0][1].op):
        side, crash = crashed[0]
        also = " So did the candidate." if len(crashed) == 2 else ""
        add_note(crash.error, f"The {side} of the comparison raised this.{also}")
        raise crash.error
    if pairing.pairs or crashed:
        return
    nothing = "Nothing could be paired, so nothing was compared"
    for side, run in runs:
        if run.gap is not None:
            raise UsageError(f"{nothing}: the {side} trace ends too early. {run.gap.text}")
    empty = [side for side, run in runs if not any(x.stats for x in run.root.outputs.values())]
    reason = f"the {listed(empty)} returned no tensor with values" if empty else "they differ"
    raise UsageError(
        f"{nothing}: {reason}, and no module or op is on both sides. Return tensors, or say what "
        "belongs together with mapping={...}."
    )


def conclude(pairing: Pairing, attribution: Attribution, evidence: Evidence) -> Result:
    statuses, untraced = dict(evidence.statuses), evidence.untraced
    amplified = None if NEW in statuses.values() else attribution.amplified(statuses)
    causes = Causes(pairing, evidence.ruled_out, evidence.weights, evidence.loss.causes)
    if amplified is not None:
        statuses[amplified] = NEW
    by_pair = row_builder.pair_rows(pairing, statuses, evidence.total, _own(evidence), causes)
    if amplified is not None and amplified in evidence.isolated:
        by_pair[amplified] = replace(by_pair[amplified], cause=_AMPLIFIED)
    by_pair = {pair: evidence.loss.added_to(row, pair) for pair, row in by_pair.items()}
    by_pair = with_compiled_causes(by_pair, untraced.deviations)
    for pair, row in by_pair.items():
        if evidence.alignment is not None and row.status == NEW:
            by_pair[pair] = replace(row, cause=evidence.alignment.cause(pair, row.cause))
    rows, outputs = row_builder.in_order(pairing, by_pair)
    crashes = [untraced.crash] if untraced.crash else list(pairing.crashes.items())
    endings = [row_builder.crash_row(side, crash, pairing) for side, crash in crashes]
    # Where it adds no error, a transposed weight is only stored the other way round.
    differing = evidence.weights.items()
    weights = {
        x: None for (_, x), how in differing if how != TRANSPOSED or x in causes.named_weights
    }
    reference, unpaired = pairing.reference, tuple(row_builder.unpaired(pairing, by_pair))
    has_only_eager_values = any(x.kind == "not compiled" for x in untraced.caveats)
    return Result(
        reference.name,
        pairing.candidate.name,
        (*rows, *outputs, *untraced.rows, *endings),
        () if has_only_eager_values else tuple(untraced.rows or outputs),
        unpaired,
        tuple(dict.fromkeys([*_notes(pairing, weights), *evidence.notes])),
        reference.structure,
        {x.index: x.node.name for x in reference.operations},
        crashes[0][1].error if crashes else None,
        (*pairing_caveats(pairing, unpaired), *untraced.caveats, *evidence.caveats),
        inner=sum(not x.is_output for x in by_pair),
    )


def _own(evidence: Evidence) -> Distances:
    """The isolated distances, but for those of ops that were still given the candidate's error."""
    isolated = evidence.isolated
    kept = {x.reference for x, y in isolated.items() if y.fails and x not in evidence.ruled_out}

    def is_fed(pair: Pair) -> bool:
        inputs = pair.reference.producer.inputs if pair.reference.producer else ()
        return evidence.statuses.get(pair) == INHERITED and not kept.isdisjoint(inputs)

    return {x: distance for x, distance in isolated.items() if not (distance.fails and is_fed(x))}


def forward_differs(result: Result) -> Result:
    """The result of a comparison that was to go on to the gradients."""
    note = "Gradients were not compared, since the forward passes already differ."
    return replace(result, notes=(*result.notes, note))


def alike_pairs(statuses: Mapping[Pair, str]) -> list[Pair]:
    """Those that are the same tensor on both sides, where none adds error."""
    return [pair for pair, status in statuses.items() if status != ABSORBED]


def _notes(pairing: Pairing, weights: Collection[UsedWeight]) -> Iterator[str]:
    sides = pairing.sides.items()
    modes = [{call.training for call in run.calls} for _, run in sides]
    for (side, run), own, other in zip(sides, modes, reversed(modes), strict=True):
        active = (x for x in run.operations if is_training(x) and (x.call.training or run.is_onnx))
        if ops := dict.fromkeys(f"`{x.name}`" for x in active):
            yield f"The {side} is in train mode, which changes {listed(ops)}."
        # A graph's mode is in its ops. One from `torch.export` keeps its flag, and has no `eval()`.
        elif own == {True} and True not in other and run.name != "GraphModule":
            yield f"The {side} is in train mode."
    if weights:
        names = [f"`{x.name}`" for x in weights if x.name]
        among = f": {listed(names, most=4)}" if names else ""
        yield f"The weights differ, in {counted(len(weights), 'tensor')}{among}."
    for side, run in sides:
        yield from (f"In the {side}: {note}" for note in run.notes)
