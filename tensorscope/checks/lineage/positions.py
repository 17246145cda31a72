"""Which element of which operand an element of a step's output came from."""

import math
from collections.abc import Sequence

import torch

from tensorscope.checks.lineage.axes import as_list, subscript
from tensorscope.checks.lineage.tracked import Position, shape_of
from tensorscope.record.op_traits import JOINS, PERMUTATIONS, RESHAPES, SLICES, SPLITS
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import main_tensors, mapped

_STRIDED = PERMUTATIONS | SLICES | SPLITS | {"diagonal", "getitem"}
_STACKS = {"vstack": 0, "row_stack": 0, "hstack": 1, "column_stack": 1, "dstack": 2}  # their axes
_TILED = {"expand", "expand_as", "broadcast_to", "repeat", "tile"}


def source_of(step: Step, output: Value, position: Position) -> tuple[Value, Position] | None:
    """For a step that only moves elements by a rule in its arguments; None for any other.

    It is None too for an element that `pad` added.
    """
    if not step.operands or any(x.stride is None for x in step.operands):
        return None
    first, op = step.operands[0], step.op
    if op in RESHAPES:
        return first, unravel(_ravel(position, shape_of(output)), shape_of(first))
    if op in JOINS:
        axis = step.argument(1, "dim", step.kwargs.get("axis", 0))
        return _joined(step, position, axis % len(position))
    if op in _STACKS and all(len(shape_of(x)) == len(position) for x in step.operands):
        return _joined(step, position, min(_STACKS[op], len(position) - 1))
    if op in _TILED:
        return first, aligned(position, first)
    if op == "broadcast_tensors":
        return (own := step.operands[output.position or 0]), aligned(position, own)
    if op == "pad":
        return _padded(step, position)
    if op == "getitem" and subscript(step) is None:
        return None
    if op in _STRIDED and len(step.operands) == 1:
        return _viewed(step, output, position)
    return None


def aligned(position: Position, operand: Value) -> Position:
    """The element of an operand that broadcasting or tiling puts at this position."""
    shape = shape_of(operand)
    kept = position[len(position) - len(shape) :]
    return tuple(index % size for index, size in zip(kept, shape, strict=True))


def unravel(offset: int, shape: Sequence[int]) -> Position:
    """The position of the element with this number, counted in row-major order."""
    return tuple(offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _ravel(position: Position, shape: Sequence[int]) -> int:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))


def _joined(step: Step, position: Position, axis: int) -> tuple[Value, Position] | None:
    before, index, after = position[:axis], position[axis], position[axis + 1 :]
    if step.op == "stack":
        return step.operands[index], (*before, *after)
    for part in (x for x in step.operands if x.numel):
        if index < shape_of(part)[axis]:
            return part, (*before, index, *after)
        index -= shape_of(part)[axis]
    return None


def _padded(step: Step, position: Position) -> tuple[Value, Position] | None:
    fronts, inner = as_list(step.argument(1, "pad"))[::2], list(position)
    if not all(isinstance(front, int) for front in fronts):
        return None
    for axis, front in enumerate(fronts, 1):
        inner[-axis] -= front
    sizes = shape_of(step.operands[0])
    is_inside = all(0 <= index < size for index, size in zip(inner, sizes, strict=True))
    return (step.operands[0], tuple(inner)) if is_inside else None


def _viewed(step: Step, output: Value, position: Position) -> tuple[Value, Position]:
    """Take the same view of a contiguous tensor with no elements, and read its strides."""
    shape = shape_of(step.operands[0])
    with no_torch_function(), unobserved():
        blank = torch.empty(shape, device="meta")
        args, kwargs = mapped((step.args, step.kwargs), Value, lambda _: blank, objects=False)
        view = main_tensors(step.func(*args, **kwargs))[output.position or 0]
        steps = zip(position, view.stride(), strict=True)
        offset = int(view.storage_offset()) + sum(index * stride for index, stride in steps)
    return step.operands[0], unravel(offset, shape)
