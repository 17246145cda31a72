"""Follows a rank, an element count, a layout, a dtype or a device through a step."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tensorscope.checks.lineage.axes import PERMUTATIONS, RECURRENT, RESHAPES
from tensorscope.checks.lineage.elements import SELECTS, data_operands
from tensorscope.checks.lineage.sizes import slice_loss
from tensorscope.checks.lineage.tracked import Clue, Move, shape_of
from tensorscope.record.notation import counted, dtype_text, shape_text
from tensorscope.record.steps import Step, Value


def follow_rank(step: Step, clue: Clue) -> Move:
    if kept := _keeping(step, clue, lambda x: len(shape_of(x)) == clue.found):
        if step.op == "squeeze" and clue.wanted == clue.found - 1:
            effect = f"{shape_text(clue.value.shape)} quietly kept all its axes"
            hint = "`squeeze` drops only an axis of size 1. Index or reduce a longer one."
            return Move(kept, effect, explains=True, hint=hint)
        return Move(kept)
    if not step.operands or step.op.startswith("new_"):
        return Move(effect=f"It was made with {counted(clue.found, 'axis', 'axes')}")
    source = step.operands[0]
    rank = len(shape_of(source))
    effect = f"{shape_text(source.shape)} became {shape_text(clue.value.shape)}"
    if clue.wanted is None or (step.op in RESHAPES and "squeeze" not in step.op):
        return Move(effect=effect)
    # A squeeze with no axis also drops a batch of one, and the damage can show much later.
    if step.op == "squeeze" and clue.found < clue.wanted <= rank:
        unnamed = step.argument(1, "dim") is None
        hint = "Name the axis to squeeze, so that others of size 1 stay." if unnamed else ""
        return Move(effect=effect, explains=True, hint=hint)
    return Move([Clue(source, rank, clue.wanted + rank - clue.found)], effect)


def follow_count(step: Step, clue: Clue) -> Move:
    kept = _keeping(step, clue, lambda x: x.numel == clue.found)
    for axis, size in enumerate(shape_of(clue.value)):
        fitting = (clue.wanted or 0) * size / (clue.found or 1)
        if fitting and (lost := slice_loss(step, axis, fitting.__eq__)):
            return Move(kept, lost, explains=True)
    if kept:
        return Move(kept)
    if not step.operands or step.op.startswith("new_"):
        return Move(effect=f"It was made with {counted(clue.found, 'element')}")
    return Move(effect=f"The shape became {shape_text(clue.value.shape)}")


def follow_strides(step: Step, clue: Clue) -> Move:
    def has_same_layout(operand: Value) -> bool:
        if step.op in ("unsqueeze", "squeeze", "getitem", "split", "chunk", "unbind"):
            return not _is_contiguous(operand)
        return not _is_contiguous(operand) and _memory_order(operand) == _memory_order(clue.value)

    if step.op not in PERMUTATIONS and (kept := _keeping(step, clue, has_same_layout)):
        return Move(kept)
    return Move(effect="It stopped being contiguous")


def follow_dtype(step: Step, clue: Clue) -> Move:
    found = dtype_text(clue.found)
    if step.op == "one_hot":
        return Move(effect=f"It was made as {found}", hint="Convert the result with `float()`.")
    data = data_operands(step)
    kept = [replace(clue, value=x) for x in data if x.dtype == clue.found]
    if clue.wanted is not None and any(x.dtype == clue.wanted for x in data):
        wanted = dtype_text(clue.wanted)
        if kept and torch.promote_types(clue.found, clue.wanted) == clue.found:
            return Move(kept, f"{wanted} met {found} and was promoted", explains=True)
        if step.op == "div" and not clue.wanted.is_floating_point:
            hint = "`//` divides and keeps the dtype."
            return Move(effect=f"Division turned {wanted} into {found}", explains=True, hint=hint)
    if kept:
        return Move(kept)
    if data:
        return Move(effect=f"{dtype_text(data[0].dtype)} became {found}")
    hint = "" if "dtype" in step.kwargs else f"Give `{step.op}` a `dtype`."
    return Move(effect=f"It was made as {found}", hint=hint)


def follow_device(step: Step, clue: Clue) -> Move:
    kept = [replace(clue, value=x) for x in step.operands if x.device == clue.found]
    if kept:
        return Move(kept)
    if step.operands:
        return Move(effect=f"It was moved to {clue.found}")
    hint = "" if "device" in step.kwargs else f"Give `{step.op}` a `device`."
    return Move(effect=f"It was made on {clue.found}", hint=hint)


def _keeping(step: Step, clue: Clue, has_it: Callable[[Value], bool]) -> list[Clue]:
    """A layer's own weights may agree with its output by chance, so only the first may be one."""
    operands = [] if step.op.startswith("new_") else step.operands
    if step.op in SELECTS | RECURRENT | {"embedding", "linear"} or "conv" in step.op:
        operands = operands[:1]
    return [replace(clue, value=x) for x in operands if has_it(x)]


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
