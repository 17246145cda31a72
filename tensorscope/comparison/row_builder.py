"""Turns the pairs into rows, in the order in which the reference ran."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensorscope.comparison.causes import Causes
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance
from tensorscope.comparison.op_kinds import computes
from tensorscope.comparison.outline import Activation, Crash, Operation, OutlineCall, RunOutline
from tensorscope.comparison.result import Row, Unpaired
from tensorscope.comparison.statuses import INHERITED, NEW, RAISED, Distances
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened
from tensorscope.record.steps import NOWHERE, Site, Statistics


def pair_rows(
    pairing: Pairing,
    statuses: Mapping[Pair, str],
    total: Distances,
    isolated: Distances,
    causes: Causes,
) -> dict[Pair, Row]:
    rows: dict[Pair, Row] = {}
    seen: set[Activation] = set()
    for pair, status in statuses.items():
        ours, theirs, is_first = pair.reference, pair.candidate, pair.reference not in seen
        cause, call = causes.of(pair, seen) if status == NEW else ("", pair.call)
        seen |= {ours, theirs}
        preferred = causes.culprits.get(pair, ours.producer if is_first else None)
        producers = [x for x in (preferred, theirs.producer, ours.producer) if x]
        site = next((x.site for x in producers if x.site.file), NOWHERE)
        end = "output" if pair.is_output else "input"  # no op makes a Python number either
        row = Row(call.path, producers[0].name if producers else end, status, cause=cause)
        rows[pair] = replace(
            located(measured(row, total[pair]), site),
            new_error=isolated[pair].rel_error if pair in isolated else math.nan,
            reference_nonfinite=nonfinite(ours.stats),
            candidate_nonfinite=nonfinite(theirs.stats),
            candidate=_label(theirs.producer, pairing.candidate) if theirs.producer else end,
            step=ours.producer.index if ours.producer else None,
            shape=ours.shape,
        )
    return rows


def in_order(pairing: Pairing, rows: Mapping[Pair, Row]) -> tuple[list[Row], list[Row]]:
    """With a row for each module that returns an earlier row's tensor; and the outputs' rows."""
    at = {pair.reference: pair for pair in reversed(list(rows))}
    timed = [((pair.reference.step, 0), row) for pair, row in rows.items()]
    for number, call in enumerate(pairing.reference.in_return_order(), 1):
        own = (at[x] for x in call.outputs.values() if x in at)
        for pair in pairing.returns.get(call) or (() if pairing.reference.is_onnx else own):
            if call.path and pair in rows and rows[pair].module != call.path:
                end = max([pair.reference.step, *(x.index for x in call.operations[-1:])])
                timed.append(((end, number), _passed_through(rows[pair], call.path, "output")))
    outputs = [_passed_through(rows[x], "", name) for x, name in pairing.output_pairs().items()]
    return [row for _, row in sorted(timed, key=lambda x: x[0])], outputs


def measured(row: Row, distance: Distance) -> Row:
    return replace(row, **vars(distance))


def nonfinite(stats: Statistics | None) -> int:
    return stats.nan + stats.inf if stats else 0


def located(row: Row, site: Site) -> Row:
    return replace(row, site=site, file=site.file, line=site.line or None)


def crash_row(side: str, crash: Crash, pairing: Pairing) -> Row:
    module = crash.module
    if side == "candidate":
        ours = (pairing.counterparts.get(x) for x in pairing.candidate.calls if x.path == module)
        module = next((call.path for call in ours if call), module)
    message = f"{type(crash.error).__name__}: {message_of(crash.error)}".replace("`", "'")
    cause = f"The {side} raised {shortened(message, 400)}"
    row = Row(module, crash.op, RAISED, cause=cause, side=side)
    return located(replace(row, step=crash.step if side == "reference" else None), crash.site)


def unpaired(pairing: Pairing, rows: Mapping[Pair, Row]) -> Iterator[Unpaired]:
    paired = {x for pair in rows for x in (pair.reference, pair.candidate)}
    returned = {x for pair in pairing.output_pairs() for x in (pair.reference, pair.candidate)}
    sides = pairing.sides
    for (side, run), other in zip(sides.items(), reversed(sides.values()), strict=True):
        found = {
            call.path: _why_unpaired(call, other, pairing)
            for call in run.calls
            if call.path and paired.isdisjoint(call.outputs.values())
        }
        yield from (Unpaired(side, name, reason) for name, reason in found.items())
        for label, activation in run.root.outputs.items():
            if activation not in returned:
                lacking = "not reached" if other.ends_early else "no counterpart"
                reason = lacking if activation.stats else "unreadable"
                yield Unpaired(side, f"output{label}", reason, is_output=True)


def _why_unpaired(call: OutlineCall, other: RunOutline, pairing: Pairing) -> str:
    if any(x in pairing.folded for x in call.operations[-1:]):
        return "fused with its batch norm"
    if other.ends_early:
        return "not reached"
    if not call.outputs:
        return "did not return" if pairing.ends_early else "returns no tensor"
    if all(x.stats is None for x in call.outputs.values()):
        return "unreadable"
    return "no counterpart" if any(map(computes, call.operations)) else "does no arithmetic"


def _passed_through(row: Row, module: str, op: str) -> Row:
    status = INHERITED if row.status == NEW else row.status
    return replace(
        row, module=module, op=op, status=status, new_error=math.nan, harm=math.nan, cause=""
    )


def _label(producer: Operation, run: RunOutline) -> str:
    return producer.node.name if run.is_onnx else f"{producer.call.path}:{producer.name}"
