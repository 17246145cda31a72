"""Which axis of which operand each axis of a step's output came from."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.record.op_traits import JOINS, PERMUTATIONS, RECURRENT, REDUCTIONS
from tensorscope.record.steps import Step, Value

Sources = list[tuple[Value, int]]  # empty if the step itself decides that axis
Mapper = Callable[[Step, Value, int], Sources]

WINDOWED = re.compile(r"conv|pool|interpolate|upsample|pad$|pixel_(un)?shuffle|repeat_interleave")

_MAPPERS: dict[str, Mapper] = {}


def axis_sources(step: Step, output: Value, axis: int) -> Sources:
    """The operands and axes that this axis of an output came from; none if the step decides it.

    The sizes may differ, as they do through a convolution.
    """
    if not step.operands or step.op.startswith("new_"):
        return []
    mapper = _MAPPERS.get(step.op) or (_windowed if WINDOWED.search(step.op) else _aligned)
    return mapper(step, output, axis)


def has_axis_rule(op: str) -> bool:
    """For any other op, `axis_sources` goes by the shapes alone."""
    return op in _MAPPERS


def within_reshape(
    source: Sequence[int], result: Sequence[int], axis: int, size: int, inner: int
) -> tuple[int, int] | None:
    """Where a size that lies on `axis` of a reshape's result lay in its source: (axis, inner)."""
    stride = inner * math.prod(result[axis + 1 :])
    for candidate in sorted(range(len(source)), key=lambda other: abs(other - axis)):
        after = math.prod(source[candidate + 1 :])
        if (
            not after
            or not stride * size
            or (size == 1 and (source[candidate], after) != (1, stride))
        ):
            continue
        if stride % after == 0 and (after * source[candidate]) % (stride * size) == 0:
            return candidate, stride // after
    return None


def permutation(step: Step) -> list[int]:
    """The source axis of each output axis."""
    rank = len(shape_of(step.operands[0]))
    order = list(range(rank))
    keywords = sorted(step.kwargs.items(), reverse=True)  # `source` before `destination`
    given = [*step.args[1:], *(x for _, x in keywords if not isinstance(x, Value))]
    axes = [axis % rank for item in given for axis in as_list(item)]
    if step.op == "permute":
        return axes
    if step.op in ("movedim", "moveaxis"):
        moved = dict(zip(axes[len(axes) // 2 :], axes[: len(axes) // 2], strict=True))
        rest = iter(axis for axis in order if axis not in moved.values())
        return [moved[axis] if axis in moved else next(rest) for axis in order]
    if step.op in ("T", "numpy_T", "t", "t_", "H", "matrix_H"):
        return order[::-1]
    first, second = axes or (rank - 2, rank - 1)
    order[first], order[second] = second, first
    return order


def subscript(step: Step) -> list[tuple[int, slice] | None] | None:
    """For each output axis of a basic subscript, its source axis and slice; None if it is new."""
    rank = len(shape_of(step.operands[0]))
    if step.op == "slice":
        before = [slice(None)] * (step.argument(1, "dim", 0) % rank)
        items: list[Any] = [*before, slice(step.argument(2, "start"), step.argument(3, "end"))]
    else:
        items = list(step.args[1]) if isinstance(step.args[1], tuple) else [step.args[1]]
    items = [0 if isinstance(item, Value) and item.shape == () else item for item in items]
    if not all(
        isinstance(item, slice) or type(item) is int or item in (None, ...) for item in items
    ):
        return None
    rest = [slice(None)] * (rank - sum(item not in (None, ...) for item in items))
    at = items.index(...) if ... in items else len(items)
    result: list[tuple[int, slice] | None] = []
    axes = iter(range(rank))
    for item in (*items[:at], *rest, *items[at + 1 :]):
        if item is None:
            result.append(None)
        elif isinstance(item, slice):
            result.append((next(axes), item))
        else:
            next(axes)
    return result


def as_list(item: Any) -> list[Any]:
    """The items of a list or tuple, or anything else as the only item."""
    return list(item) if isinstance(item, list | tuple) else [item]


def _maps(*ops: str) -> Callable[[Mapper], Mapper]:
    def register(mapper: Mapper) -> Mapper:
        _MAPPERS.update(dict.fromkeys(ops, mapper))
        return mapper

    return register


def _aligned(step: Step, output: Value, axis: int) -> Sources:
    """Any other op: operands that broadcast to the output, else the first where it agrees."""
    shape = shape_of(output)
    back = axis - len(shape)
    sources = []
    for operand in step.operands:
        other = shape_of(operand)
        fits = all(size in (1, full) for size, full in zip(other[::-1], shape[::-1], strict=False))
        if fits and -back <= len(other) <= len(shape) and other[back] == shape[axis]:
            sources.append((operand, len(other) + back))
    if sources:
        return sources
    first, other = step.operands[0], shape_of(step.operands[0])
    if len(other) == len(shape):
        return [(first, axis)] if other[axis] == shape[axis] else []
    if other[: axis + 1] == shape[: axis + 1]:
        return [(first, axis)]
    return [(first, len(other) + back)] if other[back:] == shape[back:] else []


def _windowed(step: Step, output: Value, axis: int) -> Sources:
    is_channel = (
        "conv" in step.op and axis == len(shape_of(output)) - len(shape_of(step.operands[1])) + 1
    )
    is_flattened = len(shape_of(output)) != len(shape_of(step.operands[0]))
    return [] if is_channel or is_flattened else [(step.operands[0], axis)]


@_maps(*PERMUTATIONS)
def _permuted(step: Step, output: Value, axis: int) -> Sources:
    return [(step.operands[0], permutation(step)[axis])]


@_maps("getitem", "slice")
def _subscripted(step: Step, output: Value, axis: int) -> Sources:
    axes = subscript(step)
    if axes is None:
        return _aligned(step, output, axis)
    source = axes[axis]
    return [] if source is None else [(step.operands[0], source[0])]


@_maps(*REDUCTIONS, "select", "unbind")
def _reduced(step: Step, output: Value, axis: int) -> Sources:
    first, rank = step.operands[0], len(shape_of(step.operands[0]))
    axes = as_list(step.argument(2 if "norm" in step.op else 1, "dim", step.kwargs.get("axis", 0)))
    if not all(isinstance(reduced, int) for reduced in axes) or rank == len(shape_of(output)):
        return _aligned(step, output, axis)
    return [(first, [x for x in range(rank) if x not in axes and x - rank not in axes][axis])]


@_maps("linear", "embedding", "one_hot", "bilinear", "lstm_cell", "gru_cell")
def _new_last_axis(step: Step, output: Value, axis: int) -> Sources:
    leading = shape_of(output)[:-1]
    data = next((x for x in step.operands if shape_of(x)[: len(leading)] == leading), None)
    return [(data, axis)] if data is not None and axis < len(leading) else []


@_maps(*RECURRENT)
def _recurrent(step: Step, output: Value, axis: int) -> Sources:
    if axis == len(shape_of(output)) - 1:
        return []
    sequence = step.operands[0]
    if not output.position:
        return [(sequence, axis)]
    is_batch = axis == 1 and len(shape_of(sequence)) == 3  # a state's axis 0 counts the layers
    return [(sequence, 0 if step.args[-1] is True else 1)] if is_batch else []


@_maps("matmul", "mm", "bmm", "addmm", "baddbmm")
def _product(step: Step, output: Value, axis: int) -> Sources:
    left, right = step.operands[-2:]
    back = axis - len(shape_of(output))
    if min(len(shape_of(left)), len(shape_of(right))) < 2:
        matrix = max(left, right, key=lambda side: len(shape_of(side)))
        return [(matrix, axis + (matrix is right and back == -1))]
    sides = {-1: [right], -2: [left]}.get(back, [left, right])
    return [
        (side, len(shape) + back)
        for side in sides
        if len(shape := shape_of(side)) >= -back
        and shape[back] == shape_of(output)[axis]
        and side.origin != "parameter"  # as in a linear layer, that is this step's own choice
    ]


@_maps("scaled_dot_product_attention")
def _attention(step: Step, output: Value, axis: int) -> Sources:
    return [(step.operands[2 if axis == len(shape_of(output)) - 1 else 0], axis)]


@_maps("einsum")
def _einsum(step: Step, output: Value, axis: int) -> Sources:
    inputs, _, result = str(step.args[0]).replace(" ", "").partition("->")
    if not isinstance(step.args[0], str):
        return []
    if "->" not in step.args[0]:  # the letters that come once, in order
        once = sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1)
        result = "..." + "".join(once)
    label = _labels(result, output)[axis]
    terms = (
        (_labels(term, x), x) for term, x in zip(inputs.split(","), step.operands, strict=True)
    )
    return [(x, labels.index(label)) for labels, x in terms if label in labels]


def _labels(term: str, value: Value) -> list[str | int]:
    """A letter for each axis. Those under an ellipsis are numbered from the right."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before + after) - len(shape_of(value)), 0), *after]


@_maps(*JOINS)
def _joined(step: Step, output: Value, axis: int) -> Sources:
    rank = len(shape_of(output))
    along = step.argument(1, "dim", step.kwargs.get("axis", 0)) % rank
    parts = [part for part in step.operands if part.numel] or step.operands
    if axis == along:
        return [(parts[0], axis)] if len(parts) == 1 and step.op != "stack" else []
    return [(part, axis - (step.op == "stack" and axis > along)) for part in parts]
