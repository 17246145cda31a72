"""Blames the layers that do harm, where one side is quantised or computes in fewer bits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tensorscope.comparison.backends.protocol import Backend
from tensorscope.comparison.harm import Harm, OwnErrors, most_harmful
from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.op_kinds import computes
from tensorscope.comparison.outline import Activation, Operation
from tensorscope.comparison.precision_causes import cast_cause, coarse_cause, rounding_causes
from tensorscope.comparison.result import Row
from tensorscope.comparison.statuses import INHERITED, NEW, OK, Distances

_EXPLAINED = 5  # of the rows that do the most harm, besides the new ones
_MAX_OPS = 200  # looked at upstream of one pair
_HALVES = {torch.float16, torch.bfloat16}
_NEGLIGIBLE = 1e-5  # a relative error that float32 makes by itself
_KEPT_WIDE = (
    "The {} does not reach the `optimised output`: on the CPU, onnxruntime runs most float16 "
    "ops in float32 and drops the casts between them. A device that computes in float16 does not."
)


@dataclass(frozen=True)
class PrecisionLoss:
    """What a lower precision does. `causes` may also explain pairs that are not new."""

    harms: Mapping[Pair, Harm] = field(default_factory=dict)
    causes: Mapping[Pair, str] = field(default_factory=dict)

    def added_to(self, row: Row, pair: Pair) -> Row:
        row = replace(row, cause=row.cause or self.causes.get(pair, ""))
        if pair not in self.harms:
            return row
        layer = pair.reference.producer
        node = layer.node.name if layer and pair.reference.name else ""
        return replace(row, harm=self.harms[pair].error, node=node)


def differs_in_dtype(pairing: Pairing) -> bool:
    runs = pairing.sides.values()
    dtypes = [{y.dtype for x in run.operations if computes(x) for y in x.outputs} for run in runs]
    return not _HALVES.isdisjoint(dtypes[0] ^ dtypes[1])


def is_quantised(pairing: Pairing) -> bool:
    return any(run.is_quantised for run in pairing.sides.values())


def surely_same(pairing: Pairing) -> set[Pair]:
    """Among quantised layers, a large difference is no sign of a wrong pair."""
    pairs = pairing.pairs if is_quantised(pairing) else ()
    sure = (x for x in pairs if x.in_same_code or not x.is_guess)
    return {x for x in sure if x.reference.shape == x.candidate.shape}


def assess(
    errors: OwnErrors,
    candidate: Backend,
    statuses: Mapping[Pair, str],
    distances: tuple[Distances, Distances],
    overwritten: Collection[Pair],
    saturation: str,
) -> tuple[dict[Pair, str], PrecisionLoss]:
    """The statuses as harm decides them. `distances` has the total and the isolated ones."""
    pairing, (total, isolated) = errors.pairing, distances
    tolerances, new = pairing.tolerances, {x for x, status in statuses.items() if status == NEW}
    # The rounding of a model's input stays in the error of the layer that reads it.
    ends = {y for x in overwritten if x.reference.producer for y in (x.reference, x.candidate)}
    layers = {x: _ops_since(x, ends) for x in (isolated if is_quantised(pairing) else new)}
    rounding = {x for x, ops in layers.items() if any(op.roundings for op in ops)}
    adding = {x for x in rounding if isolated[x].felt_error > _NEGLIGIBLE}
    suspects = (new - rounding) | {x for x in adding if x in overwritten or x.is_output}
    is_ordinary = all(
        isolated[x].passing_rtol <= tolerances.default(x.reference, x.candidate).rtol for x in new
    )
    harms: Mapping[Pair, Harm] = {}
    if (rounding or not is_ordinary) and not pairing.ends_early:
        kept = [x for x in errors.pairs if x in suspects]
        harms = most_harmful(sorted(kept, key=lambda x: -isolated[x].felt_error), errors.harm)
    ranked = sorted(harms, key=lambda x: -harms[x].error)
    if ranked and rounding:
        gross = {x for x in rounding & suspects if tolerances.exceeds_rounding(isolated[x])}
        untestable = (new & gross).difference(errors.pairs)  # the reference cannot take its values
        new = (new - rounding) | untestable | _harmful(pairing, total, harms, gross)
        statuses = {
            x: NEW if x in new else _settled(statuses[x], total[x].fails)
            for x in pairing.pairs
            if x in statuses or x in new
        }
    explained = {x: layers[x] for x in (*new, *ranked[:_EXPLAINED])}
    causes = rounding_causes(
        {x: y for x, y in explained.items() if x in rounding}, errors, candidate, saturation
    )
    causes |= {x: cause for x in new - rounding if (cause := coarse_cause(x))}
    causes |= {x: cause for x in new if (cause := cast_cause(x, layers[x]))}
    return dict(statuses), PrecisionLoss(harms, causes)


def kept_wide_notes(
    pairing: Pairing, statuses: Mapping[Pair, str], whole: Sequence[Row]
) -> list[str]:
    """Node by node float16 may spoil a file's outputs, and not when it is run `whole`."""
    new = (x.candidate for x, status in statuses.items() if status == NEW)
    halves = [x for x in new if x.dtype == torch.float16]
    if not (halves and pairing.candidate.is_onnx and whole and all(x.status == OK for x in whole)):
        return []
    if any(x.stats and not x.stats.finite for x in halves):
        return [_KEPT_WIDE.format("overflow")]
    is_spoilt = any(x.is_output and status != OK for x, status in statuses.items())
    return [_KEPT_WIDE.format("error")] if is_spoilt else []


def _harmful(
    pairing: Pairing, total: Distances, harms: Mapping[Pair, Harm], gross: set[Pair]
) -> set[Pair]:
    """`gross` has the pairs whose own error is beyond the tolerance as a whole."""
    outputs = [total[x] for x in pairing.output_pairs()]
    fails, worst = any(x.fails for x in outputs), max(harms, key=lambda x: harms[x].error)
    is_far = any(map(pairing.tolerances.exceeds_rounding, outputs))
    found = {x for x, harm in harms.items() if harm.fails and fails}
    if is_far or worst in gross or (gross and fails):
        found |= {worst, *(gross & harms.keys())}
    return found


def _settled(status: str, fails: bool) -> str:
    return status if status != NEW else INHERITED if fails else OK


def _ops_since(pair: Pair, ends: Collection[Activation]) -> list[Operation]:
    """The ops of both sides that made it from tensors which the two had in common."""
    found: dict[Operation, None] = {}
    pending = [pair.reference, pair.candidate]
    while pending and len(found) < _MAX_OPS:
        if (producer := pending.pop(0).producer) is not None and producer not in found:
            found[producer] = None
            pending += [x for x in producer.inputs if x not in ends]
    return list(found)
