"""Compares two traces, by their statistics and whatever tensors both kept. Nothing runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tensorscope.comparison.backends.record_outline import Outline
from tensorscope.comparison.conclusion import Evidence, conclude, require_pairs
from tensorscope.comparison.matching.name_mapping import Link
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Gap, estimate, incomparable, plain
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.outline import Crash, Point, Run
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import Judge
from tensorscope.errors import UsageError
from tensorscope.graph.from_record import run_graph
from tensorscope.record.file.contents import KeptTensor, StoredTensor
from tensorscope.record.notation import counted
from tensorscope.record.steps import Record


@dataclass(frozen=True)
class Recorded:
    name: str
    record: Record
    kept: Sequence[KeptTensor]
    error: BaseException | None


def compare_records(
    sides: tuple[Recorded, Recorded],
    links: list[Link],
    rtol: float | None,
    atol: float | None,
) -> Result:
    runs = _outline(sides[0]), _outline(sides[1])
    for side, run in zip(("reference", "candidate"), runs, strict=True):
        made = [point for operation in run.operations for point in operation.outputs]
        if made and not any(point.stats for point in made):
            raise UsageError(f"The {side} trace has no statistics. Record it with stats=True.")
    tolerances = Tolerances(runs, rtol, atol)
    pairing = Pairing(*runs, links, tolerances)
    if not pairing.crashes:  # a trace's error is a fact to report, and not this call's to raise
        require_pairs(pairing)
    kept = _kept(sides[0], runs[0]) | _kept(sides[1], runs[1])
    exact = [x for x in pairing.pairs if x.reference in kept and x.candidate in kept]
    free = {x: _estimated(x, tolerances) for x in pairing.pairs}
    free |= {x: _measured(x, kept, tolerances) for x in exact}
    note = (
        f"Nothing was run. {counted(len(exact), 'kept tensor')} could be compared element by "
        f"element, and {len(free) - len(exact):,} only by their statistics. Those give the least "
        "that the error can be, and miss elements that have changed places. Error counts as new "
        "where it jumps, and inputs and weights were not compared."
    )
    judge = Judge(pairing, free)
    cuts = [x for x in pairing.pairs if x.is_boundary or x.in_same_code]
    evidence = Evidence(free, judge.statuses_without_rerun(), cuts, notes=[note])
    structure = run_graph(sides[0].name, sides[0].record, ()).structure
    return conclude(pairing, judge, evidence, structure)


def _outline(side: Recorded) -> Run:
    record = side.record
    outline = Outline(side.name, record, {})
    run = outline.run
    for call in record.calls:
        if call.output is not None:
            outline.calls[call].outputs[""] = outline.point(call.output)
    run.root.outputs = {f"[{i}]": outline.point(x) for i, x in enumerate(record.results)}
    if side.error is not None:
        if record.steps and (last := record.steps[-1]).failed:
            run.crash = Crash(side.error, last.module, last.op, last.index, last.site)
        else:
            failed = (call.path for call in reversed(record.calls) if call.failed)
            run.crash = Crash(side.error, next(failed, ""))
    return run


def _kept(side: Recorded, run: Run) -> dict[Point, KeptTensor]:
    """A hook keeps a tensor at each call, so the nth under a name is that of the nth call."""
    points: dict[str, list[Point | None]] = {}
    for call in run.calls:
        points.setdefault(call.path, []).append(call.outputs.get(""))
    for x in run.operations:
        points.setdefault(f"{x.call.path}:{x.name}", []).append(next(iter(x.outputs), None))
    outputs = [x for x in side.kept if x.on == "output" and not x.position]
    counts = Counter(x.name for x in outputs)
    waiting = {name: iter(x) for name, x in points.items() if len(x) == counts[name]}
    found = ((next(waiting[x.name]), x) for x in outputs if x.name in waiting)
    return {point: x for point, x in found if point is not None and x.tensor is not None}


def _estimated(pair: Pair, tolerances: Tolerances) -> Gap:
    ours, theirs = pair.reference, pair.candidate
    assert ours.stats is not None
    assert theirs.stats is not None
    tolerance = tolerances.between(ours, theirs)
    any_layout = pair.adapter or (pair.is_guess and ours.numel == theirs.numel)
    if ours.shape != theirs.shape and not any_layout:
        return incomparable(tolerance)
    return estimate(ours.stats, theirs.stats, tolerance)


def _measured(pair: Pair, kept: dict[Point, KeptTensor], tolerances: Tolerances) -> Gap:
    ours, theirs = _read(kept[pair.reference]), _read(kept[pair.candidate])
    tolerance = tolerances.between(pair.reference, pair.candidate)
    pair.find_layout(ours, theirs, tolerance)
    return pair.measure(ours, theirs, tolerance)


def _read(kept: KeptTensor) -> torch.Tensor:
    assert kept.tensor is not None
    return plain(kept.tensor.read() if isinstance(kept.tensor, StoredTensor) else kept.tensor)
