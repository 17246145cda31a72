"""Compares two traces, by their statistics and whatever tensors both kept. Nothing runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tensorscope.comparison import caveats
from tensorscope.comparison.backends.record_outline import RecordOutline
from tensorscope.comparison.backends.torch_layers import mark_by_names
from tensorscope.comparison.conclusion import (
    Evidence,
    alike_pairs,
    conclude,
    forward_differs,
    require_pairs,
)
from tensorscope.comparison.gradients.of_traces import with_gradients
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance, estimate, incomparable, on_cpu
from tensorscope.comparison.metrics.tolerances import Tolerances
from tensorscope.comparison.options import ComparisonOptions
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.comparison.result import Result
from tensorscope.comparison.statuses import Attribution
from tensorscope.errors import UsageError
from tensorscope.record.file.contents import KeptTensor, StoredTensor
from tensorscope.record.gradients import Gradients
from tensorscope.record.steps import Record

_NOTHING_RAN = (
    "Nothing was run. Error counts as new where it jumps, and inputs and weights were not compared."
)
_EARLY_ENDS = ("interrupted", "stopped", "truncated")  # other gaps are in a trace's checks


@dataclass(frozen=True)
class RecordedRun:
    """What a comparison reads of a trace."""

    name: str
    record: Record
    kept: Sequence[KeptTensor]
    error: BaseException | None
    gradients: Gradients | None


def compare_traces(sides: tuple[RecordedRun, RecordedRun], options: ComparisonOptions) -> Result:
    lacking = [x for x, y in zip(("reference", "candidate"), sides, strict=True) if not y.gradients]
    if lacking and options.gradients:
        raise UsageError(
            f"The {lacking[0]} trace has no gradients. Call its `backward()` before it is compared "
            "or saved."
        )
    outlines = [RecordOutline(x.name, x.record, {}) for x in sides]
    runs = _completed(outlines[0], sides[0]), _completed(outlines[1], sides[1])
    for side, run in zip(("reference", "candidate"), runs, strict=True):
        made = [x for operation in run.operations for x in operation.outputs]
        if made and not any(x.stats for x in made):
            raise UsageError(f"The {side} trace has no statistics. Record it with stats=True.")
    tolerances = Tolerances(runs, options.rtol, options.atol)
    pairing = Pairing(*runs, options.links, tolerances)
    if not pairing.crashes:  # a trace's error is a fact to report, and not this call's to raise
        require_pairs(pairing)
    kept = _kept(sides[0], runs[0]) | _kept(sides[1], runs[1])
    exact = [x for x in pairing.pairs if x.reference in kept and x.candidate in kept]
    total = {x: _estimated(x, tolerances) for x in pairing.pairs}
    total |= {x: _measured(x, kept, tolerances) for x in exact}
    compiled = (side for side, run in pairing.sides.items() if run.is_compiled)
    unchecked = [caveats.ran_eagerly(side, in_trace=True) for side in compiled]
    if len(exact) < len(total):
        unchecked.append(caveats.statistics_only(len(total) - len(exact), len(exact)))
    attribution = Attribution(pairing, total)
    ruled_out = [x for x in pairing.pairs if x.is_boundary or x.in_same_code]
    statuses = attribution.statuses_without_rerun()
    notes = [_NOTHING_RAN]
    if len(lacking) == 1:
        notes.append(f"Gradients were not compared, since the {lacking[0]} trace has none.")
    evidence = Evidence(total, statuses, ruled_out, notes, caveats=unchecked)
    result = conclude(pairing, attribution, evidence)
    if lacking:
        return result
    if result.first is not None:
        return forward_differs(result)
    backward = [
        (x.gradients, _parameters(outline, x.record))
        for outline, x in zip(outlines, sides, strict=True)
        if x.gradients
    ]
    return with_gradients(result, pairing, alike_pairs(statuses), backward)


def _parameters(outline: RecordOutline, record: Record) -> dict[str, Activation]:
    operands = (x for step in record.steps for x in step.operands)
    return {x.name: outline.activation(x) for x in operands if x.origin == "parameter"}


def _completed(outline: RecordOutline, side: RecordedRun) -> RunOutline:
    record, run = side.record, outline.run
    mark_by_names(run)
    for call in record.calls:
        if call.output is not None:
            outline.call(call).outputs[""] = outline.activation(call.output)
    run.root.outputs = {f"[{i}]": outline.activation(x) for i, x in enumerate(record.results)}
    run.is_compiled = any(gap.kind == "eager" for gap in record.gaps)
    run.gap = next((gap for gap in record.gaps if gap.kind in _EARLY_ENDS), None)
    if side.error is not None and not any(gap.kind == "interrupted" for gap in record.gaps):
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
    return {made: x for made, x in found if made is not None and x.tensor is not None}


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
