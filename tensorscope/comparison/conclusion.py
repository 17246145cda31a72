"""From the measurements to the result, with all that the reader should know about it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorscope.comparison import row_builder
from tensorscope.comparison.causes import Causes
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.op_kinds import is_training
from tensorscope.comparison.outline import UsedWeight
from tensorscope.comparison.result import Caveat, Result, Row
from tensorscope.comparison.statuses import NEW, Attribution, Distances
from tensorscope.comparison.weight_differences import TRANSPOSED, Differences
from tensorscope.errors import UsageError
from tensorscope.record.graph import Structure
from tensorscope.record.notation import counted, listed

_AMPLIFIED = "No step adds error by itself: smaller differences from before grow too large here."


@dataclass(frozen=True)
class Evidence:
    total: Distances
    statuses: Mapping[Pair, str]
    ruled_out: Collection[Pair]  # where error from before was taken out
    isolated: Distances = field(default_factory=dict)
    weights: Differences = field(default_factory=dict)
    last_rows: Sequence[Row] = ()
    notes: Sequence[str] = ()


def require_pairs(pairing: Pairing) -> None:
    """Pairing nothing must not read as agreement, and two crashes leave nothing to go by."""
    runs, crashed = pairing.sides.items(), list(pairing.crashes.items())
    if len(crashed) == 2 or (crashed and not pairing.pairs and not crashed[0][1].op):
        side, crash = crashed[0]
        also = " So did the candidate." if len(crashed) == 2 else ""
        crash.error.add_note(f"The {side} of the comparison raised this.{also}")
        raise crash.error
    if not pairing.pairs and not crashed:
        empty = [side for side, run in runs if not any(x.stats for x in run.root.outputs.values())]
        reason = f"the {listed(empty)} returned no tensor with values" if empty else "they differ"
        raise UsageError(
            f"Nothing could be paired, so nothing was compared: {reason}, and no module or op "
            "is on both sides. Return tensors, or say what belongs together with mapping={...}."
        )


def conclude(
    pairing: Pairing, attribution: Attribution, evidence: Evidence, structure: Structure
) -> Result:
    statuses = dict(evidence.statuses)
    amplified = None if NEW in statuses.values() else attribution.amplified(statuses)
    causes = Causes(pairing, evidence.ruled_out, evidence.weights)
    if amplified is not None:
        statuses[amplified] = NEW
    by_pair = row_builder.pair_rows(pairing, statuses, evidence.total, evidence.isolated, causes)
    if amplified is not None and amplified in evidence.isolated:
        by_pair[amplified] = replace(by_pair[amplified], cause=_AMPLIFIED)
    rows, outputs = row_builder.in_order(pairing, by_pair)
    crashes = list(pairing.crashes.items())
    endings = [row_builder.crash_row(side, crash, pairing) for side, crash in crashes]
    # Where it adds no error, a transposed weight is only stored the other way round.
    differing = evidence.weights.items()
    weights = {
        x: None for (_, x), how in differing if how != TRANSPOSED or x in causes.named_weights
    }
    reference, candidate = pairing.reference, pairing.candidate
    nodes = {x.index: x.node or structure.nodes[x.index].name for x in reference.operations}
    unpaired = tuple(row_builder.unpaired(pairing, by_pair))
    is_whole = outputs and not any(x.is_output for x in unpaired)
    missing = Caveat("not every output was compared", "Some outputs could not be paired.")
    return Result(
        reference.name,
        candidate.name,
        (*rows, *outputs, *endings, *evidence.last_rows),
        tuple(outputs),
        unpaired,
        tuple(dict.fromkeys([*_notes(pairing, weights), *evidence.notes])),
        structure,
        nodes,
        crashes[0][1].error if crashes else None,
        () if is_whole or crashes else (missing,),
    )


def _notes(pairing: Pairing, weights: Collection[UsedWeight]) -> Iterator[str]:
    sides = pairing.sides.items()
    modes = [{call.training for call in run.calls} for _, run in sides]
    for (side, run), own, other in zip(sides, modes, reversed(modes), strict=True):
        active = (x for x in run.operations if is_training(x) and (x.call.training or run.is_onnx))
        if ops := dict.fromkeys(f"`{x.name}`" for x in active):
            yield f"The {side} is in train mode, which changes {listed(ops)}."
        elif own == {True} and True not in other:
            yield f"The {side} is in train mode."
    if weights:
        names = [f"`{x.name}`" for x in weights if x.name]
        among = f": {listed(names, most=4)}" if names else ""
        yield f"The weights differ, in {counted(len(weights), 'tensor')}{among}."
    for side, run in sides:
        yield from (f"In the {side}: {note}" for note in run.notes)
    results = [(x.reference, x.candidate) for x in pairing.pairs if x.is_output]
    if any(all(x.stats and x.stats.nan for x in activations) for activations in results):
        yield "Both sides give NaN, which can hide a difference. `ts.trace` finds where it is born."
    has_insides = all(
        any(x.consumers for y in run.operations for x in y.outputs) for _, run in sides
    )
    if has_insides and pairing.pairs and all(pair.is_output for pair in pairing.pairs):
        yield "Only the outputs could be paired. Say what else belongs together with `mapping`."
