"""Says why an op's backward gave NaN or inf, where the forward pass's statistics bear that out."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tensorscope.record.steps import Step, Value

_VALID_ZERO = "If that is a valid value here, add an epsilon under the root."
_FIND_OUT = "Find out why the operand is 0 there."


class Slope(NamedTuple):
    """Where some ops have no finite slope, and whether a step's values can have been there."""

    ops: tuple[str, ...]
    is_reached: Callable[[Step], bool]
    why: str
    hint: str


def _may_be_zero(value: Value) -> bool:
    """Or so small that its reciprocal squared overflows. An input has not been measured."""
    if value.stats is None or not value.dtype.is_floating_point:
        return value.stats is None or value.stats.min <= 0 <= value.stats.max
    tiny: float = torch.finfo(value.dtype).max ** -0.5
    return value.stats.min <= tiny and value.stats.max >= -tiny


def _may_reach_one(step: Step) -> bool:
    stats = step.operands[0].stats
    return stats is None or max(-stats.min, stats.max) >= 1


def _is_low_power(step: Step) -> bool:
    exponent = step.argument(1, "exponent")
    return isinstance(exponent, int | float) and exponent < 1 and _may_be_zero(step.operands[0])


def _has_bad_base(step: Step) -> bool:
    stats = step.operands[0].stats
    return len(step.operands) == 2 and (stats is None or stats.min <= 0)


_SLOPES = (
    Slope(
        ("sqrt", "std", "cdist"),
        lambda step: _may_be_zero(step.outputs[0]),
        "a square root has no finite slope at 0",
        _VALID_ZERO,
    ),
    Slope(
        ("rsqrt", "log", "log2", "log10", "xlogy", "div", "reciprocal"),
        lambda step: _may_be_zero(step.operands[-1]),
        "its slope divides by a number that is 0 or tiny",
        _FIND_OUT,
    ),
    Slope(("pow",), _is_low_power, "a power below 1 has no finite slope at 0", _VALID_ZERO),
    Slope(
        ("pow",),
        _has_bad_base,
        "its slope is not finite at a base of 0, nor in the exponent at a negative base",
        "If such a base is valid here, keep it above 0 with `clamp_min`.",
    ),
    Slope(
        ("acos", "asin", "arccos", "arcsin", "atanh"),
        _may_reach_one,
        "it has no finite slope at -1 and 1",
        "If those are valid values here, clamp the operand to just inside them.",
    ),
    Slope(
        ("atan2", "angle", "hypot"),
        lambda step: all(map(_may_be_zero, step.operands)),
        "it has no slope at the origin",
        "If that is a valid point here, move it off the origin by an epsilon.",
    ),
    Slope(
        ("eigh", "svd", "eig"),
        lambda step: True,
        "its vectors have no slope where two eigenvalues or singular values are equal",
        "Differentiate only the values, as with `eigvalsh` or `svdvals`, or keep them apart.",
    ),
)


def why_nonfinite(step: Step) -> tuple[str, str]:
    """The reason and a hint, which are empty if the record shows none."""
    if any(x.is_nonfinite for x in (*step.outputs, *step.operands)):
        return (
            "the forward pass discarded a NaN or inf here, and 0 times that is NaN",
            "Make the operand safe before this op. `where` after it does not protect the backward.",
        )
    for slope in _SLOPES if step.operands and step.outputs else ():
        if step.op.rstrip("_") in slope.ops and slope.is_reached(step):
            return slope.why, slope.hint
    return "", ""
