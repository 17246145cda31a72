"""Tells new gradient error from inherited, and says where and why it is added."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tensorscope.comparison.gradients.pairs import GradientPair, region
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Distance
from tensorscope.comparison.op_kinds import computes, family
from tensorscope.comparison.outline import Operation, OutlineCall
from tensorscope.comparison.result import Row
from tensorscope.comparison.row_builder import located, measured
from tensorscope.comparison.statuses import ABSORBED, INHERITED, NEW, OK
from tensorscope.record.notation import listed

_JUMP = 4.0  # where error from before is not taken out, new error is this much larger
_PARALLEL = 0.9999  # a cosine
_CUTS = ("detach", "detach_", "data", "numpy")
_CHOOSING = ("maxpool", "adaptivemaxpool", "max", "min", "amax", "amin", "topk", "sort")

_OTHER_LOSS = "The two backward passes start from other losses."

Distances = Mapping[GradientPair, Distance]
Terms = Mapping[Operation, torch.Tensor]


@dataclass(frozen=True)
class GradientEvidence:
    """What was measured of two backward passes.

    Attributes:
        pairs: In the order of the backward pass.
        isolated: With the reference's gradients put in at `overwritten`.
        starved: For a pair that has a gradient on one side only, the other side.
        terms: For a pair that adds error, what each op of each side adds to its gradient.
    """

    pairs: Sequence[GradientPair]
    total: Distances
    isolated: Distances = field(default_factory=dict)
    overwritten: Collection[GradientPair] = ()
    starved: Mapping[GradientPair, str] = field(default_factory=dict)
    terms: Mapping[GradientPair, tuple[Terms, Terms]] = field(default_factory=dict)


def statuses(pairing: Pairing, evidence: GradientEvidence) -> dict[GradientPair, str]:
    total = evidence.total
    lasting = {x for x in evidence.pairs if x.is_end and total[x].fails}
    for pair in reversed(evidence.pairs):
        if pair in lasting:
            lasting.update(x for x in pair.following if total[x].fails)
    found: dict[GradientPair, str] = {}
    passed_on: dict[GradientPair, float] = {}
    for pair in evidence.pairs:
        own = evidence.isolated.get(pair, total[pair])
        fed = max((passed_on.get(x, 0.0) for x in pair.following), default=0.0)
        passed_on[pair] = 0.0 if pair in evidence.overwritten else max(fed, own.passing_rtol)
        is_new = own.fails and fed <= min(own.rtol, own.passing_rtol / _JUMP)
        if pair in lasting:
            found[pair] = NEW if is_new and not _breaks_ties(pair) else INHERITED
        else:
            found[pair] = ABSORBED if total[pair].fails else OK
    is_far = any(x.is_end and pairing.tolerances.exceeds_drift(total[x]) for x in lasting)
    if is_far and NEW not in found.values():
        found[next(x for x in evidence.pairs if x in lasting)] = NEW
    return found


def gradient_rows(pairing: Pairing, evidence: GradientEvidence) -> dict[GradientPair, Row]:
    """A row has the gradient that an op's backward gives to its operand, and bears its name."""
    known = {x for pair in evidence.pairs for x in (pair.reference, pair.candidate)}
    rows = {}
    for pair, status in statuses(pairing, evidence).items():
        ours, theirs = pair.readers
        if not ours:  # an output, whose gradient is where the pass starts
            if status == NEW:
                row = Row("", "output.grad", NEW, cause=_OTHER_LOSS, is_gradient=True)
                rows[pair] = measured(row, evidence.total[pair])
            continue
        call, cause, shown = ours[0].call, "", ours[0]
        if status == NEW:
            call, ours, theirs = _culprits(pairing, pair, evidence.terms.get(pair))
            regions = region(ours, known), region(theirs, known)
            terms = evidence.terms.get(pair)
            if (
                terms
                and terms[1].keys().isdisjoint(theirs)
                and not any(map(_is_special, regions[1]))
            ):
                regions = (
                    [*ours],
                    [*theirs],
                )  # nothing comes back, so what lies further on does not count
            call, shown, cause = _explained(pairing, call, regions, ours[0])
            cause = " ".join(filter(None, [_symptom(pair, evidence, ours, theirs), cause]))
        op = (
            f"{pair.name.rpartition('.')[2]}.grad" if pair.is_weight else f"{ours[0].name} backward"
        )
        other = next(iter(theirs), None)
        row = Row(
            call.path,
            f"{pair.name}.grad" if pair.name and status != NEW and not pair.is_weight else op,
            status,
            new_error=evidence.isolated[pair].rel_error if pair in evidence.isolated else math.nan,
            cause=cause,
            candidate=f"{other.call.path}:{other.name}" if other else "",
            step=ours[0].index,
            shape=pair.reference.shape,
            is_gradient=True,
        )
        rows[pair] = located(measured(row, evidence.total[pair]), shown.site)
    return rows


def _breaks_ties(pair: GradientPair) -> bool:
    """In a lower precision more elements tie for a maximum, and one of them gets its gradient."""
    chooses = any(family(x.name) in _CHOOSING for x in pair.readers[0])
    return chooses and pair.reference.dtype != pair.candidate.dtype


def _culprits(
    pairing: Pairing, pair: GradientPair, terms: tuple[Terms, Terms] | None
) -> tuple[OutlineCall, Sequence[Operation], Sequence[Operation]]:
    """Of the ops that read a tensor, as a norm and a residual sum do, those whose terms differ.
    With the innermost call that has them."""
    ours, theirs = (
        [*dict.fromkeys([*x, *y])] for x, y in zip(terms or ((), ()), pair.readers, strict=True)
    )
    differs = _differs(pair, terms) if terms else _differ_in_code
    calls = dict.fromkeys(call for x in ours for call in x.call.with_parents())
    for call in sorted(calls, key=lambda x: -len([*x.with_parents()])):
        other = pairing.counterparts.get(call)
        mine = [x for x in ours if call in x.call.with_parents()]
        others = [x for x in theirs if other and other in x.call.with_parents()]
        if others and (len(mine) == len(ours) or differs(mine, others)):
            ours, theirs = mine, others
            break
    twins = {x.reference.producer: x.candidate.producer for x in pairing.pairs}
    both = [(x, y) for x in ours for y in theirs if twins.get(x) is y]
    sound = {z for x, y in both if not differs([x], [y]) for z in (x, y)}
    if not sound.issuperset(ours):
        ours, theirs = ([x for x in side if x not in sound] for side in (ours, theirs))
    return _common_call(ours), ours, theirs


def _differs(
    pair: GradientPair, terms: tuple[Terms, Terms]
) -> Callable[[Sequence[Operation], Sequence[Operation]], bool]:
    return lambda ours, theirs: (
        pair.layout.measure(*_sums(pair, terms, ours, theirs), pair.tolerance).fails
    )


def _differ_in_code(ours: Sequence[Operation], theirs: Sequence[Operation]) -> bool:
    """Two traces have no terms to go by."""
    return [x.name for x in ours] != [x.name for x in theirs]


def _sums(
    pair: GradientPair, terms: tuple[Terms, Terms], *operations: Sequence[Operation]
) -> tuple[torch.Tensor, torch.Tensor]:
    ours, theirs = (
        sum((side[x] for x in ops if x in side), torch.zeros(key.shape, device="cpu"))
        for key, side, ops in zip((pair.reference, pair.candidate), terms, operations, strict=True)
    )
    return ours, theirs


def _common_call(operations: Sequence[Operation]) -> OutlineCall:
    ancestries = [set(x.call.with_parents()) for x in operations]
    return next(x for x in operations[0].call.with_parents() if all(x in y for y in ancestries))


def _explained(
    pairing: Pairing,
    call: OutlineCall,
    regions: tuple[Sequence[Operation], Sequence[Operation]],
    first: Operation,
) -> tuple[OutlineCall, Operation, str]:
    """The call to blame, the op whose line to show, and what in the code differs."""
    sides = [*zip(pairing.sides, regions, reversed(regions), strict=True)][::-1]
    for side, own, other in sides:
        names = {x.name for x in other}
        for operation in (x for x in own if x.name not in names):
            if _is_special(operation):
                theirs = (pairing.counterparts.get(x) for x in operation.call.with_parents())
                place = next(filter(None, theirs), call) if call in pairing.counterparts else call
                place = operation.call if side == "reference" else place
                does = (
                    "has its own backward in" if operation.is_custom else "cuts the gradient with"
                )
                return place, operation, f"The {side} {does} `{operation.name}`."
    call = _common_call([first, *filter(computes, regions[0])])
    if custom := [x for x in regions[1] if x.is_custom]:
        return call, custom[0], f"Both sides have their own backward in `{custom[0].name}`."
    mine, others = ([f"`{x.name}`" for x in sorted(y, key=lambda x: x.index)] for y in regions)
    if mine != others and others:
        return (
            call,
            first,
            f"The reference runs {listed(mine)} here, and the candidate {listed(others)}.",
        )
    return call, first, ""


def _is_special(operation: Operation) -> bool:
    return operation.name in _CUTS or operation.is_custom


def _symptom(
    pair: GradientPair,
    evidence: GradientEvidence,
    ours: Sequence[Operation],
    theirs: Sequence[Operation],
) -> str:
    subject = f"`{pair.name}`" if pair.is_weight else f"the input of `{ours[0].name}`"
    if pair in evidence.starved:
        return f"The {evidence.starved[pair]} gives {subject} no gradient."
    for side, other, own in (("reference", "candidate", 0), ("candidate", "reference", 1)):
        keys = [(x.reference, x.candidate) for x in evidence.pairs if x.is_end]
        if sum(x[own] is (pair.reference, pair.candidate)[own] for x in keys) > 1:
            return f"The {side} ties {subject} to another layer's, and the {other} does not."
    if pair not in evidence.terms:
        return ""
    mine, other_sum = _sums(pair, evidence.terms[pair], ours, theirs)
    if mine.isfinite().all() and not other_sum.isfinite().all():
        return f"Only the candidate gives {subject} a gradient with NaN or inf."
    if mine.any() != other_sum.any():
        return f"The {'candidate' if mine.any() else 'reference'} gives {subject} no gradient here."
    distance = pair.layout.measure(mine, other_sum, replace(pair.tolerance, least_scale=0.0))
    if distance.fails and abs(distance.cosine) > _PARALLEL and pair.layout.window is None:
        factor = math.copysign((other_sum.norm() / mine.norm()).item(), distance.cosine)
        return f"The candidate gives {subject} {factor:.3g} times the reference's gradient."
    return ""
