"""Follows an output's axis back through a run, to tell whether it is the one that is probed.

Another batch size shows that more surely. This is for a model that refuses any other.
"""

import math

from tensorscope.checks.lineage.axes import Sources, axis_sources, has_axis_rule
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.record.op_traits import RESHAPES
from tensorscope.record.steps import Record, Value


def axis_ancestors(record: Record, value: Value, axis: int) -> set[tuple[Value, int]]:
    """This axis, and each axis of an earlier value that it came from."""
    found, pending = {(value, axis)}, [(value, axis)]
    while pending:
        new = set(_sources(record, *pending.pop())) - found
        found |= new
        pending += new
    return found


def _sources(record: Record, value: Value, axis: int) -> Sources:
    if value.before is not None:
        return [(value.before, axis)] if value.before.shape == value.shape else []
    if (step := record.producer(value)) is None or not step.operands:
        return []
    source, shape = shape_of(step.operands[0]), shape_of(value)
    if step.op in RESHAPES:
        before, after = _extents(source), _extents(shape)
        if after[axis] in before:
            return [(step.operands[0], before.index(after[axis]))]
        return [(step.operands[0], at) for at, x in enumerate(before) if x not in after]
    if len(source) > len(shape) and source.count(shape[axis]) > 1 and not has_axis_rule(step.op):
        return []  # the shapes do not show which of the two is left
    return axis_sources(step, value, axis)


def _extents(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each axis's size and stride. A reshape leaves an axis alone if it keeps both."""
    return [(size, math.prod(shape[at + 1 :])) for at, size in enumerate(shape)]
