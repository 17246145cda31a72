"""Ops that read or write one element for each element of an index tensor."""

from typing import Any

import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Count, Operand, Rank, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import (
    axes_exist,
    has_rank,
    indices_within,
    same_dtype,
)
from tensorscope.checks.rules.in_place import owns_its_memory
from tensorscope.checks.rules.indices import along_axis, index_dtype
from tensorscope.checks.rules.promotion import constant_fits
from tensorscope.checks.rules.sizes import names_real_axes
from tensorscope.record.notation import counted, listed

INDEX_SHAPE = define("index-shape", "An index tensor must fit the tensors that it goes with.")
REDUCTION = define("scatter-reduction", "The reduction must be one that the op knows.")


@rule("gather")
def gather(input: Operand, dim: int, index: Operand) -> Violations:
    return _elementwise_index(input, dim, index)


@rule("scatter")
def scatter(
    input: Operand,
    dim: int,
    index: Operand,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str = "add",
    op: str,
) -> Violations:
    src = value if src is None else src
    if src is None or isinstance(src, list | tuple):
        yield not_a_tensor("src", src)
        return
    yield from _scattered(op, input, dim, index, src if isinstance(src, Operand) else None)
    if index.numel:
        yield from constant_fits(src, input.dtype, like=input)
    yield from known_reduction(reduce, "add", "multiply")


@rule("scatter_add")
def scatter_add(input: Operand, dim: int, index: Operand, src: Operand, *, op: str) -> Violations:
    return _scattered(op, input, dim, index, src)


@rule("scatter_reduce")
def scatter_reduce(
    input: Operand, dim: int, index: Operand, src: Operand, reduce: str, *, op: str
) -> Violations:
    yield from _scattered(op, input, dim, index, src)
    yield from known_reduction(reduce, "sum", "prod", "mean", "amax", "amin", "max", "min")


@rule("take")
def take(input: Operand, index: Operand) -> Violations:
    yield from [*index_dtype(index, torch.int64)] or indices_within(
        index, input.numel, f"elements in {input}", negative=True
    )


@rule("put")
def put(input: Operand, index: Operand, source: Operand) -> Violations:
    yield from take(input, index)
    yield from same_dtype(input, source)
    if index.numel != source.numel:
        yield INDEX_SHAPE(
            f"{index.is_shape} and {source.is_shape}, but each index needs one element.",
            Count(source, wanted=index.numel),
            Count(index, wanted=source.numel),
        )


@rule("take_along_dim")
def take_along_dim(input: Operand, indices: Operand, dim: int | None = None) -> Violations:
    if dim is None:
        if indices.numel:
            yield from [*index_dtype(indices)] or indices_within(
                indices, input.numel, f"elements in {input}"
            )
        return
    yield from index_dtype(indices, torch.int64)
    if wrong := [*names_real_axes(input, dim), *has_rank(indices, input.ndim)]:
        yield from wrong
        return
    clashes = [
        axis
        for axis, (ours, theirs) in enumerate(zip(input.shape, indices.shape, strict=True))
        if axis != dim % input.ndim and ours != theirs and 1 not in (ours, theirs)
    ]
    for axis in clashes:
        yield _clash(input, indices, axis, "which do not broadcast")
    if not input.shape[dim]:  # on any other axis, the indices wrap around
        yield from along_axis(indices, input, dim)


def _scattered(op: str, x: Operand, dim: int, index: Operand, src: Operand | None) -> Violations:
    yield from _elementwise_index(x, dim, index)
    if src is not None and index.numel:
        yield from _no_larger(index, src)
    yield from same_dtype(x, src, autocast=op == "scatter_add" and x.device.type != "cpu")
    if op.endswith("_"):
        yield from owns_its_memory(x)


def _elementwise_index(x: Operand, dim: int, index: Operand) -> Violations:
    wrong_axis = [*axes_exist(x, [dim])]
    yield from wrong_axis
    if not index.numel:
        return  # torch does not look at an empty index
    wrong_dtype = [*index_dtype(index)]
    yield from wrong_dtype
    if not wrong_axis:
        yield from _no_larger(index, x, but=dim % max(x.ndim, 1))
    if not (wrong_axis or wrong_dtype) and max(x.ndim, 1) == max(index.ndim, 1):
        yield from along_axis(index, x, dim)


def _no_larger(index: Operand, x: Operand, but: int | None = None) -> Violations:
    """The index has the rank of `x`, and fits inside it on every axis `but` one."""
    ours, theirs = x.shape or (1,), index.shape or (1,)
    if len(ours) != len(theirs):
        yield INDEX_SHAPE(
            f"{x.is_shape}, with {counted(x.ndim, 'axis', 'axes')}, "
            f"but {index.is_shape}, with {index.ndim}.",
            Rank(x, wanted=index.ndim),
            Rank(index, wanted=x.ndim),
        )
        return
    for axis in range(len(ours)):
        if axis != but and theirs[axis] > ours[axis]:
            yield _clash(x, index, axis, "but the index may not be the larger")


def _clash(x: Operand, index: Operand, axis: int, remark: str) -> Violation:
    ours, theirs = (x.shape or (1,))[axis], (index.shape or (1,))[axis]
    return INDEX_SHAPE(
        f"{x.is_shape} and {index.is_shape}: "
        f"on axis {axis}, the sizes are {ours} and {theirs}, {remark}.",
        *(Size(y, axis, wanted) for y, wanted in ((x, theirs), (index, ours)) if y.ndim),
    )


def known_reduction(reduce: str, *known: str) -> Violations:
    """The name of the reduction is one of these."""
    if reduce not in known:
        yield REDUCTION(f"`reduce` is {reduce!r}; expected {listed(map(repr, known[:5]), 'or')}.")
