"""Judges a NaN or inf that no operand's fault accounts for."""

import math
import re

import torch

from tensorscope.checks.numerics import masks
from tensorscope.checks.numerics.op_context import Scene, bad
from tensorscope.checks.numerics.reasons import reason
from tensorscope.checks.numerics.trails import Birth, Kind
from tensorscope.tracing.statistics import first_position


def judge(scene: Scene, mask: Birth | None) -> Birth:
    """A new fault, a new mask, or the old `mask` that an operand brought."""
    step = scene.step
    has_constant = masks.has_infinite_constant(step)
    if not has_constant and mask is None:
        return computed(scene, bad(scene.output, scene.kind))
    if scene.kind == "nan" and not has_constant and (where := scene.new_nans()) is not None:
        return computed(scene, where)
    if scene.kind == "nan" or re.search("loss|entropy", step.op):
        birth = computed(scene, bad(scene.output, scene.kind), masked=True)
        birth.mask = mask
        return birth
    if not has_constant and (where := scene.new_infinities()) is not None:
        return computed(scene, where)
    return mask or Birth(Kind.MASK, step, scene.value)


def computed(scene: Scene, where: torch.Tensor, masked: bool = False) -> Birth:
    """The birth of these elements, from operands that were finite or, if `masked`, masks."""
    position, result = first_position(where), math.nan if scene.kind == "nan" else math.inf
    why = reason(scene.step, result, scene.arguments_at(position), masked)
    if why.overflow and scene.kind == "inf" and masks.overflows_as_mask(scene, where):
        return Birth(Kind.MASK, scene.step, scene.value)
    return Birth(Kind.FAULT, scene.step, scene.value, position, scene.operands_at(position), why)
