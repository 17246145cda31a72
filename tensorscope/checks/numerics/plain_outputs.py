"""Finds NaN and inf in outputs that are no tensors, such as `loss.item()` or a NumPy array."""

import cmath
import math
from typing import Any

import numpy as np

from tensorscope.record.steps import ModuleCall, Record, Statistics, Value


def nonfinite_numbers(output: Any) -> Statistics | None:
    """The NaNs and infs among the numbers and arrays in these containers; None if there is none."""
    pending, seen, nan, inf = [output], set(), 0, 0
    while pending:
        item = pending.pop()
        if isinstance(item, float | complex):
            nan, inf = nan + cmath.isnan(item), inf + cmath.isinf(item)
        elif isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "fc":
            nan += int(np.ma.filled(np.isnan(item), False).sum())
            inf += int(np.ma.filled(np.isinf(item), False).sum())
        elif isinstance(item, tuple | list | dict) and id(item) not in seen:
            seen.add(id(item))
            pending += dict.values(item) if isinstance(item, dict) else item
    return Statistics(math.nan, math.nan, math.nan, math.nan, nan, inf) if nan or inf else None


def dead_ends(call: ModuleCall, record: Record) -> list[Value]:
    """The call's non-finite values that no step computed with, the last first.

    `item`, `tolist` and `numpy` are no steps, so what they were called on is among these.
    """
    steps = [step for step in record.steps[call.start : call.stop] if step.outputs]
    read = {x for step in steps for operand in step.operands for x in operand.history()}
    return [x for step in steps[::-1] for x in step.outputs if x.is_nonfinite and x not in read]
