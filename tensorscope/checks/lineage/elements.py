"""Follows one element, such as an index that is out of range, through a step."""

import re
from dataclasses import replace

import torch

from tensorscope.checks.lineage.positions import source_of
from tensorscope.checks.lineage.tracked import BackStep, Tracked
from tensorscope.checks.operands import element_text
from tensorscope.record.op_traits import (
    ALIASES,
    CASTS,
    CONSTANTS,
    GATHERS,
    JOINS,
    PARTIAL_FILLS,
    PRESERVING,
    SCATTERS,
    TAKES_TEMPLATE,
)
from tensorscope.record.steps import Step, Value

# Only the first operand of these gives the output its elements. The rest select or are templates.
SELECTS = GATHERS | PARTIAL_FILLS | TAKES_TEMPLATE

_WRITES = SCATTERS | {"index_add_"}
_MOVES = PRESERVING | JOINS | _WRITES | {"copy_", "tensor", "where"}
_MOVES |= {"pad", "pad_sequence", "sort", "unique"}
_MOVES |= {"clamp", "clamp_", "clip", "clamp_min", "clamp_max", "abs", "round"}

_IN_POSITION = ALIASES | CASTS | PARTIAL_FILLS | {"clone", "contiguous", "copy", "where"}
_IN_POSITION |= {"add", "sub", "mul", "clamp", "clip", "clamp_min", "clamp_max", "abs", "round"}

_FILLS = re.compile("fill|full|pad$|where|setitem|clamp|clip")


def follow_element(step: Step, tracked: Tracked) -> BackStep:
    """Follow one element back through a step.

    Without statistics for an operand, an op that only moves elements is taken at its word.
    """
    subject = f"The {element_text(tracked.found)}"
    if tracked.position is not None and (
        source := source_of(step, tracked.value, tracked.position)
    ):
        return BackStep([replace(tracked, value=source[0], position=source[1])])
    literals = [x for x in (*step.args[1:], *step.kwargs.values()) if type(x) in (int, float)]
    if _FILLS.search(step.op) and tracked.found in literals:
        return BackStep(effect=f"{subject} was written")
    if step.op in CONSTANTS:
        return BackStep(effect=f"{subject} was written", innocent=tracked.found not in (0, 1))
    carriers = data_operands(step) if step.op in _MOVES else _unchanged_by_arithmetic(step)
    if kept := [_carried(step, tracked, x) for x in carriers if may_hold(x, tracked.found)]:
        return BackStep(kept)
    return BackStep(effect=f"{subject} was {'computed' if step.operands else 'made'}")


def may_hold(value: Value, element: float) -> bool:
    """Whether the value's statistics, if it has any, allow it to hold this element."""
    slack = 1 if value.dtype.is_floating_point else 0  # a cast to an integer truncates
    return value.stats is None or value.stats.min - slack <= element <= value.stats.max + slack


def data_operands(step: Step) -> list[Value]:
    """The operands whose elements reach the output."""
    if step.op in SELECTS:
        return step.operands[:1]
    if step.op == "embedding":
        return [x for x in step.operands if x.dtype.is_floating_point]
    if step.op in _WRITES:
        return [step.operands[0], *(x for x in step.args[-1:] if isinstance(x, Value))]
    if step.op == "where":
        return [x for x in step.operands if x.dtype != torch.bool] or step.operands
    return step.operands


def _carried(step: Step, tracked: Tracked, operand: Value) -> Tracked:
    """The element in an operand. Its position is lost if a tensor's values chose it."""
    is_target = operand is step.operands[0] and step.op in SCATTERS
    stays = (is_target or step.op.rstrip("_") in _IN_POSITION) and (
        operand.shape == tracked.value.shape
    )
    return replace(tracked, value=operand, position=tracked.position if stays else None)


def _unchanged_by_arithmetic(step: Step) -> list[Value]:
    """Adding 0 keeps every element, and multiplying by a mask those that it does not clear."""
    op = step.op.removesuffix("_")
    if op in ("add", "sub") and step.args[1:] == (0,):
        return step.operands
    if op == "mul" and len(step.operands) == 2:
        rest = [x for x in step.operands if not _is_mask(x)]
        if len(rest) == 2:  # an input has no statistics to show that it is a mask
            rest = [x for x in rest if _has_same_extreme(x, step.outputs[0])]
        return rest if len(rest) == 1 else []
    return []


def _is_mask(value: Value) -> bool:
    if value.stats is None or value.dtype.is_floating_point:
        return value.dtype == torch.bool or "mask" in value.name
    return value.stats.min >= 0 and value.stats.max <= 1


def _has_same_extreme(operand: Value, product: Value) -> bool:
    return bool(operand.stats and product.stats and operand.stats.max == product.stats.max)
