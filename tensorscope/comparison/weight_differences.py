"""Finds the weights that differ between the two sides."""

import functools
import math
from collections import Counter
from collections.abc import Mapping

import torch

from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.metrics.distance import Tolerance, measure, on_cpu
from tensorscope.comparison.outline import Operation, UsedWeight
from tensorscope.record.notation import number_text, shape_text

TRANSPOSED = "is transposed in the candidate"

Use = tuple[Operation, UsedWeight]  # the other side may have two weights where this one ties them
Differences = Mapping[Use, str]


def differing_weights(pairing: Pairing) -> Differences:
    """For each of the reference's that differs, the rest of a sentence that says how."""
    one_format = pairing.reference.is_onnx == pairing.candidate.is_onnx
    difference = functools.cache(_difference)
    found = {use: difference(use[1], x, one_format) for use, x in paired_weights(pairing).items()}
    return {use: how for use, how in found.items() if how}


def paired_weights(pairing: Pairing) -> dict[Use, UsedWeight]:
    """By name, or else by their place in a pair of ops. A tied weight's place comes first."""
    reference, candidate = pairing.reference, pairing.candidate
    partners: dict[Use, UsedWeight] = {}
    fused = {*pairing.folded, *pairing.folded.values()}
    skipped = {weight.name for x in fused for weight in x.weights}
    if reference.is_onnx == candidate.is_onnx:
        for pair in pairing.pairs:
            ours, theirs = pair.reference.producer, pair.candidate.producer
            if not ours or not theirs or not fused.isdisjoint((ours, theirs)):
                continue
            is_alike = pair.is_boundary and ours.name == theirs.name
            is_one_op = pair.in_same_code or (is_alike and not pairing.paired_elsewhere(pair))
            if is_one_op and len(ours.weights) == len(theirs.weights):
                partners |= {
                    (ours, x): y for x, y in zip(ours.weights, theirs.weights, strict=True)
                }
    named = {x.name: x for operation in candidate.operations for x in operation.weights if x.name}
    uses = [(operation, x) for operation in reference.operations for x in operation.weights]
    counts = Counter(weight for _, weight in uses)
    # TorchScript shows no modules to go by, but keeps the names.
    same_names = not candidate.is_onnx and named.keys() == {x.name for x in counts if x.name}
    for operation, weight in uses:
        if not weight.name or (counts[weight] > 1 and (operation, weight) in partners):
            continue
        name = pairing.paths.translated(weight.name)
        if name is None and same_names and (operation, weight) not in partners:
            name = weight.name
        if name in named and skipped.isdisjoint((weight.name, name)):
            partners[operation, weight] = named[name]
    return partners


def _difference(ours: UsedWeight, theirs: UsedWeight, one_format: bool) -> str:
    """Another implementation may store a weight in another shape, which is then not compared."""
    if ours.shape != theirs.shape:
        if not one_format or math.prod(ours.shape) == math.prod(theirs.shape):
            return ""
        shapes = f"{shape_text(ours.shape)} in the reference and {shape_text(theirs.shape)}"
        return f"is {shapes} in the candidate"
    if ours.stats is None or ours.dtype.is_floating_point != theirs.dtype.is_floating_point:
        return ""  # it cannot be read, or only its codes can
    mine, other = on_cpu(ours.read()), on_cpu(theirs.read())
    if steps := [x.step for x in (ours, theirs) if x.step is not None]:
        return _beyond_rounding(mine.float(), other.float(), sum(steps))
    floating = [x.dtype for x in (mine, other) if x.is_floating_point()]
    tolerance = Tolerance(max((torch.finfo(x).eps for x in floating), default=0.0))
    if floating:  # most are then equal, which is quick to see
        coarser = min(floating, key=lambda x: x.itemsize)
        mine, other = mine.to(coarser), other.to(coarser)
    distance = measure(mine, other, tolerance)
    if not distance.fails:
        return ""
    if mine.ndim > 1 and not measure(mine, other.transpose(0, 1), tolerance).fails:
        return TRANSPOSED
    if ours.dtype != theirs.dtype and not measure(_clipped(mine, other), other, tolerance).fails:
        ends = [number_text(max(x.max, -x.min)) for x in (ours.stats, theirs.stats) if x]
        return f"reaches {ends[0]} in the reference, and is clipped at {ends[-1]} in the candidate"
    return f"differs, by up to {number_text(distance.abs_error)}"


def _beyond_rounding(ours: torch.Tensor, theirs: torch.Tensor, step: float) -> str:
    """A quantised weight differs only if it is more than a step off, where it was not clipped."""
    largest = float(ours.abs().max())
    step = largest / 4 if math.isnan(step) else step + largest * torch.finfo(ours.dtype).eps * 4
    ways = [theirs, theirs.T] if theirs.ndim == 2 and len(theirs) == len(theirs.T) else [theirs]
    apart = [float((_clipped(ours, x) - x).abs().max()) for x in ways]
    if not apart[0] > step:
        return ""
    if min(apart) <= step:
        return TRANSPOSED
    return f"differs, by up to {number_text(float((ours - theirs).abs().max()))}"


def _clipped(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor.clamp(like.min(), like.max())
