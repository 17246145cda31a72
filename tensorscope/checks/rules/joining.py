"""Concatenating and stacking."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorscope.checks.catalog import Check, define
from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Operand, Rank, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import RANK, axes_exist
from tensorscope.checks.rules.sizes import integer
from tensorscope.record.notation import counted
from tensorscope.record.op_traits import CONCATENATIONS

CAT_SIZE = define("cat-size", "Concatenated tensors must match on every axis but the joined one.")
STACK_SIZE = define("stack-size", "Stacked tensors must all have the same shape.")
JOIN_RANK = define("join-rank", "Tensors that are joined must have the same number of axes.")
TENSOR_LIST = define("tensor-list", "The op takes a list or tuple of one or more tensors.")

# For each axis that takes part in the join, the tensor's own axis, or None for an added one.
Axes = Sequence[int | None]
Layout = Callable[[Operand], Axes]

# How the stacking shorthands lay out tensors of low rank, and the axis that they then join.
_SHORTHANDS: dict[str, tuple[list[Axes], int]] = {
    "hstack": ([[None]], 1),
    "vstack": ([[None, None], [None, 0]], 0),
    "row_stack": ([[None, None], [None, 0]], 0),
    "column_stack": ([[None, None], [0, None]], 1),
    "dstack": ([[None, None, None], [None, 0, None], [0, 1, None]], 2),
}


@rule(*CONCATENATIONS)
def cat(tensors: Any, dim: Any = 0) -> Violations:
    if wrong := [*tensor_list("tensors", tensors)]:
        yield from wrong
    elif scalar := next((x for x in tensors if not x.ndim), None):
        yield RANK(
            f"{scalar.is_shape}, with no axis to join along.",
            Rank(scalar, wanted=1),
            hint="`torch.stack` joins 0-d tensors.",
        )
    elif (axis := integer(dim)) is not None:
        yield from _concatenated(tensors, axis, _own_axes)


@rule("stack")
def stack(tensors: Any, dim: int = 0) -> Violations:
    if wrong := [*tensor_list("tensors", tensors)] or [*_same_rank(tensors, _own_axes)]:
        yield from wrong
        return
    yield from _same_sizes(STACK_SIZE, tensors, _own_axes)
    yield from axes_exist(tensors[0], [dim], extra=1)


@rule(*_SHORTHANDS)
def shorthand(tensors: Any, *, op: str) -> Violations:
    if wrong := [*tensor_list("tensors", tensors)]:
        yield from wrong
        return
    layouts, dim = _SHORTHANDS[op]
    if op == "hstack" and tensors[0].ndim < 2:
        dim = 0
    yield from _concatenated(
        tensors, dim, lambda x: layouts[x.ndim] if x.ndim < len(layouts) else _own_axes(x)
    )


def tensor_list(name: str, items: Any) -> Violations:
    """`items` is a list or tuple of tensors, and is not empty."""
    if isinstance(items, Operand):
        yield TENSOR_LIST(
            f"{items} is a single tensor; expected a list or tuple of them.",
            hint="Put the tensors in one list, as in `[a, b]`.",
        )
    elif not isinstance(items, list | tuple):
        yield TENSOR_LIST(f"`{name}` is of type {type(items).__name__}; expected a list or tuple.")
    elif not items:
        yield TENSOR_LIST(f"`{name}` is empty.")
    else:
        for position, item in enumerate(items):
            if not isinstance(item, Operand):
                yield not_a_tensor(f"{name}[{position}]", item)
                return


def _own_axes(x: Operand) -> Axes:
    return range(x.ndim)


def _concatenated(tensors: Sequence[Operand], dim: int, layout: Layout) -> Violations:
    # A tensor of shape (0,) stands for "nothing yet", and joins with anything.
    tensors = [x for x in tensors if x.numel or len(layout(x)) > 1]
    if not tensors:
        return
    rank = len(layout(tensors[0]))
    if wrong := [*_same_rank(tensors, layout)]:
        yield from wrong
    elif -rank <= dim < rank:
        yield from _same_sizes(CAT_SIZE, tensors, layout, joined=dim % rank)
    else:
        yield from axes_exist(tensors[0], [dim])


def _same_rank(tensors: Sequence[Operand], layout: Layout) -> Violations:
    first = tensors[0]
    if other := next((x for x in tensors if len(layout(x)) != len(layout(first))), None):
        yield JOIN_RANK(
            f"{first.is_shape}, with {counted(first.ndim, 'axis', 'axes')}, "
            f"but {other.is_shape}, with {other.ndim}.",
            Rank(first, wanted=other.ndim),
            Rank(other, wanted=first.ndim),
        )


def _same_sizes(
    check: Check, tensors: Sequence[Operand], layout: Layout, joined: int | None = None
) -> Violations:
    """One violation for each axis but the joined one on which the tensors differ."""
    first, rank = tensors[0], len(layout(tensors[0]))
    sizes = {x: [1 if axis is None else x.shape[axis] for axis in layout(x)] for x in tensors}
    uneven = [axis for axis in range(rank) if len({size[axis] for size in sizes.values()}) > 1]
    for axis in uneven:
        if axis == joined:
            continue
        other = next(x for x in tensors if sizes[x][axis] != sizes[first][axis])
        ours, theirs = sizes[first][axis], sizes[other][axis]
        along = "" if joined is None else f", joined along axis {joined}"
        # Sizes that differ by one more likely come from rounding than from a wrong axis.
        wrong_axis = uneven == [axis] and abs(ours - theirs) > 1
        yield check(
            f"{first.is_shape} and {other.is_shape}{along}: on axis {axis}, {ours} meets {theirs}.",
            *(
                Size(x, own, wanted=wanted)
                for x, wanted in ((first, theirs), (other, ours))
                if (own := layout(x)[axis]) is not None
            ),
            hint=f"They differ only on axis {axis}, so `cat` can join them along that one."
            if wrong_axis
            else "",
        )
