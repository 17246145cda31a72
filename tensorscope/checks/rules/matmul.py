"""Matrix products."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Dtype, Operand, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import (
    DTYPE_UNSUPPORTED,
    broadcast_together,
    has_rank,
    has_rank_at_least,
    same_dtype,
)
from tensorscope.checks.rules.fitting import expands_to
from tensorscope.checks.rules.layer_conditions import same_size
from tensorscope.checks.rules.sizes import names_real_axes
from tensorscope.record.notation import counted

INNER_SIZE = define("matmul-inner-size", "The inner sizes of a matrix product must be equal.")
BATCH_SIZE = define("matmul-batch-size", "This product does not broadcast its batch axes.")
TENSORDOT_AXES = define("tensordot-axes", "The axes to contract must come in pairs.")

_FACTOR_RANKS = {"dot": (1, 1), "vdot": (1, 1), "mv": (2, 1), "mm": (2, 2), "bmm": (3, 3)}
_FACTOR_RANKS |= {"addmv": (2, 1), "addmm": (2, 2), "addbmm": (3, 3), "baddbmm": (3, 3)}
_AUTOCAST_ON_CPU = {"matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "linear", "einsum"}


@rule("matmul")
def matmul(input: Operand, other: Operand) -> Violations:
    ranks = [*has_rank_at_least(input, 1), *has_rank_at_least(other, 1)]
    yield from ranks
    if not ranks:
        yield from _inner_sizes(input, other)
        yield from broadcast_together([input, other], skip=2)
    yield from product_dtypes("matmul", input, other)


@rule("mm", "bmm")
def mm(input: Operand, mat2: Operand, *, op: str) -> Violations:
    return _product(op, input, mat2)


@rule("mv")
def mv(input: Operand, vec: Operand) -> Violations:
    return _product("mv", input, vec)


@rule("dot")
def dot(input: Operand, tensor: Operand) -> Violations:
    return _product("dot", input, tensor)


@rule("vdot")
def vdot(input: Operand, other: Operand) -> Violations:
    return _product("vdot", input, other)


@rule("addmm")
def addmm(input: Any, mat1: Any, mat2: Any, *, op: str) -> Violations:
    return _added_product(op, input=input, mat1=mat1, mat2=mat2)


@rule("addmv")
def addmv(input: Any, mat: Any, vec: Any, *, op: str) -> Violations:
    return _added_product(op, input=input, mat=mat, vec=vec)


@rule("addbmm", "baddbmm")
def addbmm(input: Any, batch1: Any, batch2: Any, *, op: str) -> Violations:
    return _added_product(op, input=input, batch1=batch1, batch2=batch2)


@rule("outer", "ger")
def outer(input: Operand, vec2: Operand) -> Violations:
    yield from has_rank(input, 1)
    yield from has_rank(vec2, 1)


@rule("inner")
def inner(input: Operand, other: Operand) -> Violations:
    if input.ndim and other.ndim:
        yield from _contracted_sizes(input, -1, other, -1)
        yield from product_dtypes("inner", input, other)


@rule("tensordot")
def tensordot(a: Operand, b: Operand, dims: Any = 2, dims_other: Any = None) -> Violations:
    yield from product_dtypes("tensordot", a, b)
    if isinstance(dims, Operand):
        dims = dims.elements.tolist() if dims.numel > 1 else int(dims.elements)
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            yield TENSORDOT_AXES(
                f"{a.is_shape} and {b.is_shape}, so `dims` must be "
                f"from 0 to {min(a.ndim, b.ndim)}; got {dims}."
            )
            return
        dims = range(-dims, 0), range(dims)
    yield from _paired_axes(a, b, *(dims if dims_other is None else (dims, dims_other)))


def product_dtypes(op: str, left: Operand, right: Operand, *added: Operand | None) -> Violations:
    """The factors, and whatever is added to their product, share a numeric dtype."""
    empty = not (left.numel and right.numel)
    if empty and op.endswith(("matmul", "bmm", "bmm_")) and left.ndim > 1 and right.ndim > 2:
        return  # an empty batched product may return before it looks at the dtypes
    autocast = op in _AUTOCAST_ON_CPU or (left.device.type != "cpu" and not op.endswith("_"))
    yield from same_dtype(left, right, *added, autocast=autocast)
    if left.dtype == right.dtype == torch.bool and not empty:
        yield DTYPE_UNSUPPORTED(
            f"{left.is_dtype}; expected a numeric dtype.", Dtype(left, wanted=torch.float32)
        )


def _product(op: str, left: Operand, right: Operand, added: Operand | None = None) -> Violations:
    """A product that takes fixed ranks and does not broadcast its factors."""
    name = op.removesuffix("_")
    left_rank, right_rank = _FACTOR_RANKS[name]
    ranks = [*has_rank(left, left_rank), *has_rank(right, right_rank)]
    yield from ranks
    if not ranks:
        yield from _inner_sizes(left, right)
        yield from equal_batches(left, right, range(left_rank - 2))
        if added is not None:
            rows = left.shape[1:2] if name == "addbmm" else left.shape[:-1]
            shape = rows + right.shape[1:][-1:]
            # `addbmm_` alone resizes its target.
            exactly = op.endswith("_") and name != "addbmm"
            yield from expands_to(added, shape, "the product", exactly=exactly)
    casts_added = name == "addmv" and torch.__version__ < "2.12"
    yield from product_dtypes(op, left, right, None if casts_added else added)


def equal_batches(left: Operand, right: Operand, axes: range) -> Violations:
    """Both operands have the same size on each of these axes."""
    for axis in axes:
        ours, theirs = left.shape[axis], right.shape[axis]
        if ours != theirs:
            yield BATCH_SIZE(
                f"{left.is_shape} and {right.is_shape}: "
                f"on axis {axis}, the batch sizes are {ours} and {theirs}.",
                Size(left, axis, wanted=theirs),
                Size(right, axis, wanted=ours),
            )


def _added_product(op: str, **arguments: Any) -> Violations:
    if any(isinstance(x, Number) for x in arguments.values()):
        return  # the deprecated form, with beta and alpha among the tensors
    wrong = [not_a_tensor(name, x) for name, x in arguments.items() if not isinstance(x, Operand)]
    added, left, right = arguments.values()
    yield from wrong or _product(op, left, right, added)


def _paired_axes(a: Operand, b: Operand, of_a: Sequence[int], of_b: Sequence[int]) -> Violations:
    if len(of_a) != len(of_b):
        yield TENSORDOT_AXES(
            f"`dims` names {counted(len(of_a), 'axis', 'axes')} of {a} but {len(of_b)} of {b}."
        )
    elif of_a and (wrong := [*names_real_axes(a, of_a), *names_real_axes(b, of_b)]):
        yield from wrong
    else:
        for a_axis, b_axis in zip(of_a, of_b, strict=True):
            if 1 not in (a.shape[a_axis], b.shape[b_axis]):
                yield from _contracted_sizes(a, a_axis, b, b_axis)


def _inner_sizes(left: Operand, right: Operand) -> Violations:
    hint = ""
    if right.ndim > 1 and right.shape[-1] == left.shape[-1]:
        hint = f"They fit if the last two axes of {right} are swapped."
    elif left.ndim > 1 and left.shape[-2] == right.shape[-2:][0]:
        hint = f"They fit if the last two axes of {left} are swapped."
    return _contracted_sizes(left, -1, right, -2 if right.ndim > 1 else -1, hint)


def _contracted_sizes(
    left: Operand, left_axis: int, right: Operand, right_axis: int, hint: str = ""
) -> Violations:
    return same_size(INNER_SIZE, "inner sizes", (left, left_axis), (right, right_axis), hint)
