"""Follows a rank, an element count, a layout, a dtype or a device through a step."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tensorscope.checks.lineage.elements import SELECTS, data_operands
from tensorscope.checks.lineage.sizes import slice_loss
from tensorscope.checks.lineage.tracked import BackStep, Tracked, shape_of
from tensorscope.record.notation import counted, dtype_text, shape_text
from tensorscope.record.op_traits import PERMUTATIONS, RECURRENT, RESHAPES, SPLITS
from tensorscope.record.steps import Step, Value


def follow_rank(step: Step, tracked: Tracked) -> BackStep:
    """Follow a number of axes back through a step."""
    if kept := _keeping(step, tracked, lambda x: len(shape_of(x)) == tracked.found):
        if step.op == "squeeze" and tracked.wanted == tracked.found - 1:
            effect = f"{shape_text(tracked.value.shape)} quietly kept all its axes"
            hint = "`squeeze` drops only an axis of size 1. Index or reduce a longer one."
            return BackStep(kept, effect, explains=True, hint=hint)
        return BackStep(kept)
    if not step.operands or step.op.startswith("new_"):
        return BackStep(effect=f"It was made with {counted(tracked.found, 'axis', 'axes')}")
    source = step.operands[0]
    rank = len(shape_of(source))
    effect = f"{shape_text(source.shape)} became {shape_text(tracked.value.shape)}"
    if tracked.wanted is None or (step.op in RESHAPES and "squeeze" not in step.op):
        return BackStep(effect=effect)
    # A squeeze with no axis also drops a batch of one, and the damage can show much later.
    if step.op == "squeeze" and tracked.found < tracked.wanted <= rank:
        unnamed = step.argument(1, "dim") is None
        hint = "Name the axis to squeeze, so that others of size 1 stay." if unnamed else ""
        return BackStep(effect=effect, explains=True, hint=hint)
    return BackStep([Tracked(source, rank, tracked.wanted + rank - tracked.found)], effect)


def follow_count(step: Step, tracked: Tracked) -> BackStep:
    """Follow a number of elements back through a step."""
    kept = _keeping(step, tracked, lambda x: x.numel == tracked.found)
    for axis, size in enumerate(shape_of(tracked.value)):
        fitting = (tracked.wanted or 0) * size / (tracked.found or 1)
        if fitting and (lost := slice_loss(step, axis, fitting.__eq__)):
            return BackStep(kept, lost, explains=True)
    if kept:
        return BackStep(kept)
    if not step.operands or step.op.startswith("new_"):
        return BackStep(effect=f"It was made with {counted(tracked.found, 'element')}")
    return BackStep(effect=f"The shape became {shape_text(tracked.value.shape)}")


def follow_strides(step: Step, tracked: Tracked) -> BackStep:
    """Follow a layout that is not contiguous back through a step."""

    def has_same_layout(operand: Value) -> bool:
        if step.op in SPLITS | {"unsqueeze", "squeeze", "getitem"}:
            return not _is_contiguous(operand)
        return not _is_contiguous(operand) and _memory_order(operand) == _memory_order(
            tracked.value
        )

    if step.op not in PERMUTATIONS and (kept := _keeping(step, tracked, has_same_layout)):
        return BackStep(kept)
    return BackStep(effect="It stopped being contiguous")


def follow_dtype(step: Step, tracked: Tracked) -> BackStep:
    """Follow a dtype back through a step."""
    found = dtype_text(tracked.found)
    if step.op == "one_hot":
        return BackStep(effect=f"It was made as {found}", hint="Convert the result with `float()`.")
    data = data_operands(step)
    kept = [replace(tracked, value=x) for x in data if x.dtype == tracked.found]
    if tracked.wanted is not None and any(x.dtype == tracked.wanted for x in data):
        wanted = dtype_text(tracked.wanted)
        if kept and torch.promote_types(tracked.found, tracked.wanted) == tracked.found:
            return BackStep(kept, f"{wanted} met {found} and was promoted", explains=True)
        if step.op == "div" and not tracked.wanted.is_floating_point:
            hint = "`//` divides and keeps the dtype."
            return BackStep(
                effect=f"Division turned {wanted} into {found}", explains=True, hint=hint
            )
    if kept:
        return BackStep(kept)
    if data:
        return BackStep(effect=f"{dtype_text(data[0].dtype)} became {found}")
    hint = "" if "dtype" in step.kwargs else f"Give `{step.op}` a `dtype`."
    return BackStep(effect=f"It was made as {found}", hint=hint)


def follow_device(step: Step, tracked: Tracked) -> BackStep:
    """Follow a device back through a step."""
    kept = [replace(tracked, value=x) for x in step.operands if x.device == tracked.found]
    if kept:
        return BackStep(kept)
    if step.operands:
        return BackStep(effect=f"It was moved to {tracked.found}")
    hint = "" if "device" in step.kwargs else f"Give `{step.op}` a `device`."
    return BackStep(effect=f"It was made on {tracked.found}", hint=hint)


def _keeping(step: Step, tracked: Tracked, has_it: Callable[[Value], bool]) -> list[Tracked]:
    """A layer's own weights may agree with its output by chance, so only the first may be one."""
    operands = [] if step.op.startswith("new_") else step.operands
    if step.op in SELECTS | RECURRENT | {"embedding", "linear"} or "conv" in step.op:
        operands = operands[:1]
    return [replace(tracked, value=x) for x in operands if has_it(x)]


def _memory_order(value: Value) -> list[int]:
    strides = value.stride or ()
    long_axes = [axis for axis in range(len(strides)) if shape_of(value)[axis] > 1]
    return sorted(long_axes, key=lambda axis: -strides[axis])


def _is_contiguous(value: Value) -> bool:
    expected = 1
    for size, stride in zip(shape_of(value)[::-1], (value.stride or ())[::-1], strict=False):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
