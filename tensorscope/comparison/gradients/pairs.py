"""Decides which gradients of the two sides should be equal, and how far apart they may be."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorscope.comparison.matching.pair import Pair
from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Tolerance
from tensorscope.comparison.outline import Activation, Operation, RunOutline, UsedWeight

# A few rows and columns of a gradient are far larger than the rest, and so is their rounding.
_PEAK_SHARE = 0.25
_ZERO_BIAS = 0.05  # of the sum that its terms would give with random signs
_CANCELLED = 0.01  # a gradient this much smaller than the one after it is judged at that scale


@dataclass(eq=False)
class GradientPair:
    """A tensor of each side whose gradients should be equal.

    Attributes:
        layout: How their elements correspond. For two weights its activations are stand-ins.
        readers: The ops of each side that read the tensor, and so make its gradient.
        is_end: It is a parameter or an input, whose gradient the user gets.
        following: The nearest pairs downstream, whose gradients make this one.
    """

    reference: Activation | UsedWeight
    candidate: Activation | UsedWeight
    layout: Pair
    readers: tuple[Sequence[Operation], Sequence[Operation]]
    name: str = ""
    is_end: bool = False
    is_weight: bool = False
    following: list["GradientPair"] = field(default_factory=list)
    tolerance: Tolerance = field(default_factory=lambda: Tolerance(0.0))


def of_activations(pairs: Collection[Pair]) -> Iterator[GradientPair]:
    """Inside code that differs, two equal tensors may be put to other uses."""
    for pair in pairs:
        ours, theirs = pair.reference, pair.candidate
        is_sure = (pair.is_boundary or pair.in_same_code) and pair.is_comparable
        if is_sure and all(map(_is_differentiable, (ours, theirs))):
            yield GradientPair(ours, theirs, pair, (ours.consumers, theirs.consumers))


def of_inputs(pairing: Pairing) -> Iterator[GradientPair]:
    ours, theirs = map(_inputs, pairing.sides.values())
    for label, x in ours.items():
        if (y := theirs.get(label)) and x.shape == y.shape:
            name = (
                "input"
                if len(ours) == 1
                else f"input{label.removeprefix('[0]').removeprefix('[1]')}"
            )
            layout = Pair(x, y, pairing.reference.root)
            yield GradientPair(x, y, layout, (x.consumers, y.consumers), name, is_end=True)


def of_weights(
    pairing: Pairing, partners: Collection[tuple[UsedWeight, UsedWeight]]
) -> Iterator[GradientPair]:
    readers = _readers(pairing.reference) | _readers(pairing.candidate)
    for ours, theirs in partners:
        both = [Activation(x.shape, x.dtype, None) for x in (ours, theirs)]
        layout = Pair(both[0], both[1], readers[ours][0].call)
        name = ours.name or "tensor"
        yield GradientPair(ours, theirs, layout, (readers[ours], readers[theirs]), name, True, True)


def linked(
    pairing: Pairing,
    pairs: Collection[GradientPair],
    sizes: Mapping[Activation | UsedWeight, float],
) -> list[GradientPair]:
    """In the order of the backward pass, with `following` and the tolerances. `sizes` has the
    root mean square of the reference's gradients."""
    ordered = sorted(pairs, key=_order)
    at: dict[Activation | UsedWeight, list[GradientPair]] = {}
    for pair in ordered:
        at.setdefault(pair.reference, []).append(pair)
    # A gradient has been through all the arithmetic on the way to the outputs.
    outputs = [pairing.tolerances.between(x.reference, x.candidate) for x in pairing.output_pairs()]
    loosest = max(outputs, key=lambda x: x.rtol, default=Tolerance(0.0))
    tolerance = replace(loosest, channels=None, peak_share=_PEAK_SHARE)
    for pair in ordered:
        reached = (x for op in region(pair.readers[0], at) for x in op.outputs)
        pair.following = [y for x in reached for y in at.get(x, ())]
        least = (_least_scale(pair, x, sizes) for x in pair.following)
        pair.tolerance = replace(tolerance, least_scale=max(least, default=0.0))
    return ordered


def region(readers: Sequence[Operation], known: Collection[object]) -> list[Operation]:
    """The ops whose backward lies between a tensor's gradient and the `known` ones after it."""
    found = list(dict.fromkeys(readers))
    seen = set(found)
    for operation in found:  # grows as it goes
        for output in operation.outputs:
            if output not in known and _is_differentiable(output):
                found += (fresh := [x for x in dict.fromkeys(output.consumers) if x not in seen])
                seen.update(fresh)
    return found


def _least_scale(
    pair: GradientPair, following: GradientPair, sizes: Mapping[Activation | UsedWeight, float]
) -> float:
    """A gradient that is zero in theory, as of a bias before a norm, is the rounding of a sum."""
    terms = math.prod(following.reference.shape) / max(math.prod(pair.reference.shape), 1)
    growth, size = math.sqrt(max(terms, 1.0)), sizes.get(following.reference, 0.0)
    if size < following.tolerance.least_scale * _CANCELLED:  # what it is made of is rounding too
        return following.tolerance.least_scale * growth
    is_bias = pair.is_weight and len(pair.reference.shape) < 2
    is_zero = is_bias and sizes.get(pair.reference, 0.0) < _ZERO_BIAS * size * growth
    return size * growth * (1 / _PEAK_SHARE if is_zero else _CANCELLED)


def _order(pair: GradientPair) -> tuple[int, bool]:
    """A gradient is complete once the first op that reads the tensor has run backward."""
    if isinstance(pair.reference, Activation) and not pair.is_weight:
        return -pair.reference.step, False
    return -min(x.index for x in pair.readers[0]), True


def _is_differentiable(activation: Activation) -> bool:
    return activation.dtype.is_floating_point or activation.dtype.is_complex


def _inputs(run: RunOutline) -> dict[str, Activation]:
    return {k: x for k, x in run.inputs.items() if x.producer is None and _is_differentiable(x)}


def _readers(run: RunOutline) -> dict[UsedWeight, list[Operation]]:
    found: dict[UsedWeight, list[Operation]] = {}
    for operation in run.operations:
        for weight in operation.weights:
            found.setdefault(weight, []).append(operation)
    return found
