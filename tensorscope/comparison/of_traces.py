"""Compares two traces, by their statistics and whatever tensors both kept. Nothing runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tensorscope.comparison.backends.record_outline import Outline
from tensorscope.comparison.conclusion import Evidence, conclude, require_pairs
from tensorscope.comparison.matching.name_mapping import NameLink
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, estimate, incomparable, on_cpu
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import Attribution
from tensorscope.errors import UsageError
from tensorscope.graph.from_record import run_graph
from tensorscope.record.file.contents import KeptTensor, StoredTensor
from tensorscope.record.notation import counted
from tensorscope.record.steps import Record


@dataclass(frozen=True)
class RecordedRun:
    name: str
    record: Record
    kept: Sequence[KeptTensor]
    error: BaseException | None


def compare_traces(
    sides: tuple[RecordedRun, RecordedRun],
    links: list[NameLink],
    rtol: float | None,
    atol: float | None,
) -> Result:
    runs = _outline(sides[0]), _outline(sides[1])
    for side, run in zip(("reference", "candidate"), runs, strict=True):
        made = [activation for operation in run.operations for activation in operation.outputs]
        if made and not any(activation.stats for activation in made):
            raise UsageError(f"The {side} trace has no statistics. Record it with stats=True.")
    tolerances = Tolerances(runs, rtol, atol)
    pairing = Pairing(*runs, links, tolerances)
    if not pairing.crashes:  # a trace's error is a fact to report, and not this call's to raise
        require_pairs(pairing)
    kept = _kept(sides[0], runs[0]) | _kept(sides[1], runs[1])
    exact = [x for x in pairing.pairs if x.reference in kept and x.candidate in kept]
    total = {x: _estimated(x, tolerances) for x in pairing.pairs}
    total |= {x: _measured(x, kept, tolerances) for x in exact}
    note = (
        f"Nothing was run. {counted(len(exact), 'kept tensor')} could be compared element by "
        f"element, and {len(total) - len(exact):,} only by their statistics. Those give the least "
        "that the error can be, and miss elements that have changed places. Error counts as new "
        "where it jumps, and inputs and weights were not compared."
    )
    attribution = Attribution(pairing, total)
    ruled_out = [x for x in pairing.pairs if x.is_boundary or x.in_same_code]
    evidence = Evidence(total, attribution.statuses_without_rerun(), ruled_out, notes=[note])
    structure = run_graph(sides[0].name, sides[0].record, ()).structure
    return conclude(pairing, attribution, evidence, structure)


def _outline(side: RecordedRun) -> RunOutline:
    record = side.record
    outline = Outline(side.name, record, {})
    run = outline.run
    for call in record.calls:
        if call.output is not None:
            outline.calls[call].outputs[""] = outline.activation(call.output)
    run.root.outputs = {f"[{i}]": outline.activation(x) for i, x in enumerate(record.results)}
    if side.error is not None:
        if record.steps and (last := record.steps[-1]).failed:
            run.crash = Crash(side.error, last.module, last.op, last.index, last.site)
        else:
            failed = (call.path for call in reversed(record.calls) if call.failed)
            run.crash = Crash(side.error, next(failed, ""))
    return run


def _kept(side: RecordedRun, run: RunOutline) -> dict[Activation, KeptTensor]:
    """A hook keeps a tensor at each call, so the nth under a name is that of the nth call."""
    activations: dict[str, list[Activation | None]] = {}
    for call in run.calls:
        activations.setdefault(call.path, []).append(call.outputs.get(""))
    for x in run.operations:
        activations.setdefault(f"{x.call.path}:{x.name}", []).append(next(iter(x.outputs), None))
    outputs = [x for x in side.kept if x.on == "output" and not x.position]
    counts = Counter(x.name for x in outputs)
    waiting = {name: iter(x) for name, x in activations.items() if len(x) == counts[name]}
    found = ((next(waiting[x.name]), x) for x in outputs if x.name in waiting)
    return {
        activation: x for activation, x in found if activation is not None and x.tensor is not None
    }


def _estimated(pair: Pair, tolerances: Tolerances) -> Distance:
    ours, theirs = pair.reference, pair.candidate
    assert ours.stats is not None
    assert theirs.stats is not None
    tolerance = tolerances.between(ours, theirs)
    any_layout = pair.adapter or (pair.is_guess and ours.numel == theirs.numel)
    if ours.shape != theirs.shape and not any_layout:
        return incomparable(tolerance)
    return estimate(ours.stats, theirs.stats, tolerance)


def _measured(pair: Pair, kept: dict[Activation, KeptTensor], tolerances: Tolerances) -> Distance:
    ours, theirs = _read(kept[pair.reference]), _read(kept[pair.candidate])
    tolerance = tolerances.between(pair.reference, pair.candidate)
    pair.find_layout(ours, theirs, tolerance)
    return pair.measure(ours, theirs, tolerance)


def _read(kept: KeptTensor) -> torch.Tensor:
    assert kept.tensor is not None
    return on_cpu(kept.tensor.read() if isinstance(kept.tensor, StoredTensor) else kept.tensor)
