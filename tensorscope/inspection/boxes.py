"""Follows boxes of elements back through one step, to where they lay in its operands.

A box is two opposite corners. An array of them has the shape (corner, box, axis). An axis that the
step mixes, as a linear layer does its features, is covered whole in the operand.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from tensorscope.checks.lineage.axes import axis_sources
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.record.memory import is_view
from tensorscope.record.op_traits import (
    ELEMENTWISE,
    GATHERS,
    JOINS,
    PERMUTATIONS,
    RESHAPES,
    SCATTERS,
    SLICES,
    SPLITS,
)
from tensorscope.record.steps import Step, Value
from tensorscope.torch_compat.nesting import main_tensors, mapped

Indices = npt.NDArray[np.int64]

PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
# These copy elements to other places, so they are run again on the elements' numbers.
MOVING = GATHERS | SCATTERS | JOINS | {"flip", "roll", "rot90", "repeat", "tile"}
MOVING |= {"pad", "constant_pad_nd"}

_STRIDED = PERMUTATIONS | SLICES | SPLITS | {"getitem", "diagonal", "unfold"}
# These can keep a shape, and still put in each place what belongs to others.
_UNFOLLOWED = re.compile(
    "sort|topk|kthvalue|fft|flip|dist$|dot$|inner|outer|kron|inv$|inverse|solve|matrix_|strided"
    "|shuffle|grid_sample|scatter|index_|put_?$|fold|diag|stack$|embedding|_like$"
)
_MAX_NUMBERED = 1 << 24
_FIRST_NUMBER = 1 << 40  # above any number that a step pads with


class OperandBoxes(NamedTuple):
    """Where some of the boxes lay. `kept` picks those from all that were asked for."""

    value: Value
    boxes: Indices
    kept: npt.NDArray[np.bool_] | slice = slice(None)


def whole(shape: Sequence[int], count: int) -> Indices:
    """Boxes that each cover a whole tensor."""
    boxes = np.zeros((2, count, len(shape)), np.int64)
    boxes[1] = np.maximum(np.array(shape, np.int64) - 1, 0)
    return boxes


def ravel(corners: Indices, shape: Sequence[int]) -> Indices:
    """Each corner's number among the elements of a shape."""
    return corners @ np.cumprod([1, *shape[:0:-1]], dtype=np.int64)[::-1][: len(shape)]


def sources(
    step: Step, output: Value, boxes: Indices, indices: Sequence[torch.Tensor]
) -> list[OperandBoxes]:
    """`indices` are the step's operands that are not floats, if it is among `MOVING`."""
    if not (step.operands and output.numel):
        return []
    first = step.operands[0]
    if step.op in RESHAPES:
        is_same = first.numel == output.numel
        return (
            [OperandBoxes(first, _unravel(ravel(boxes, shape_of(output)), first))]
            if is_same
            else []
        )
    if step.op in _STRIDED and len(step.operands) == 1 and is_view(step):
        return list(_through_view(step, output, boxes))
    if step.op in MOVING:
        return list(_through_copy(step, output, boxes, indices))
    if _UNFOLLOWED.search(step.op) or step.op in _STRIDED:
        return []
    return list(_through_axes(step, output, boxes))


def _through_view(step: Step, output: Value, boxes: Indices) -> Iterator[OperandBoxes]:
    first = step.operands[0]
    view = _rerun(step, output, {first: torch.empty(shape_of(first), device="meta")})
    if view is not None:
        flat = boxes @ np.array(view.stride(), np.int64) + int(view.storage_offset())
        yield OperandBoxes(first, _unravel(flat, first))


def _through_copy(
    step: Step, output: Value, boxes: Indices, indices: Sequence[torch.Tensor]
) -> Iterator[OperandBoxes]:
    parts = list(dict.fromkeys(x for x in step.operands if x.can_be_nan))
    starts = np.cumsum([0, *(x.numel for x in parts)]) + _FIRST_NUMBER
    if max(starts[-1] - _FIRST_NUMBER, output.numel) > _MAX_NUMBERED:
        return
    given = dict(zip((x for x in step.operands if not x.can_be_nan), indices, strict=False))
    for part, start in zip(parts, starts.tolist(), strict=False):
        numbers = torch.arange(start, start + part.numel, dtype=torch.float64, device="cpu")
        given[part] = numbers.view(shape_of(part))
    if (result := _rerun(step, output, given)) is None:
        return
    # A rotary embedding puts its features together from parts. The first speaks for the others.
    near = np.concatenate([boxes[1, :, :-1], boxes[0, :, -1:]], 1)
    found = result.numpy()[tuple(np.moveaxis(np.stack([*boxes, near]), -1, 0))].reshape(3, -1)
    for part, start in zip(parts, starts, strict=False):
        inside = (start <= found) & (found < start + part.numel)
        if not inside[0].any():
            continue
        corners = _unravel(np.where(inside, found - start, 0).astype(np.int64), part)
        features = (shape_of(part) or (1,))[-1]
        corners[2, :, -1:] = features - 1
        corners[1] = np.where(inside[1, :, None], corners[1], corners[2])
        kept = inside[0] & (inside[1] | inside[2] & (features > 1))
        yield OperandBoxes(part, corners[:2, kept], kept)


def _rerun(step: Step, output: Value, given: dict[Value, torch.Tensor]) -> torch.Tensor | None:
    try:
        args, kwargs = mapped((step.args, step.kwargs), Value, given.__getitem__, False)
        results = main_tensors(step.func(*args, **kwargs)) or [given[step.operands[0]]]
    except Exception:  # an argument that the record does not keep
        return None
    result = results[step.outputs.index(output)]
    return result if result.shape == output.shape else None


def _through_axes(step: Step, output: Value, boxes: Indices) -> Iterator[OperandBoxes]:
    """For a step that computes. An axis keeps its positions if it keeps its length."""
    shape = shape_of(output)
    found = {x: whole(shape_of(x), boxes.shape[1]) for x in _carriers(step, output)}
    for axis, size in enumerate(shape):
        for source, own in axis_sources(step, output, axis):
            if source in found and shape_of(source)[own] == size:
                found[source][..., own] = boxes[..., axis]
    if step.op not in PRODUCTS or len(found) == len(step.operands):  # x @ x confuses the sides
        yield from (OperandBoxes(*x) for x in found.items())


def _carriers(step: Step, output: Value) -> list[Value]:
    """The operands whose positions the output can have."""
    if step.op in ELEMENTWISE or step.op in PRODUCTS:
        return step.operands[:1] if step.op in ("to", "type_as") else step.operands
    if step.op == "copy_":
        return step.operands[1:]
    is_weights = "attention" in step.op and output is not step.outputs[0]
    return [] if is_weights else step.operands[:1]


def _unravel(flat: Indices, value: Value) -> Indices:
    shape = shape_of(value)
    return np.stack(np.unravel_index(flat, shape or (1,)), -1)[..., : len(shape)]
