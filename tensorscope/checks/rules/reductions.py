"""Reductions, running totals and sorting: ops that work along an axis."""

from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.arithmetic import binary
from tensorscope.checks.rules.conditions import RANK, same_dtype
from tensorscope.checks.rules.promotion import (
    ANY,
    FLOAT,
    INEXACT,
    ORDERED,
    REAL,
    by_op,
    computes_in,
    has_kind,
)
from tensorscope.checks.rules.sizes import integer, integers, names_axes, no_float_sizes

EMPTY = define("empty-reduction", "A reduction with no identity needs at least one element.")
K_RANGE = define("topk-range", "`k` must lie within the size of the axis.")

# fmt: off
_TOTALS = by_op({
    ANY: "sum prod all any count_nonzero logsumexp cumsum cumprod",
    ORDERED: "nansum cummax cummin",
    INEXACT: "mean logcumsumexp",
    (FLOAT,): "nanmean",
})
_PICKS = by_op({
    ORDERED: "max min amax amin aminmax mode",
    REAL: "argmax argmin median nanmedian",
})
# fmt: on
_MAX_AXES = 64  # the axes to reduce are kept in a bit set


@rule(*_TOTALS)
def total(input: Operand, dim: Any = None, *, op: str, dtype: Any = None) -> Violations:
    is_unseen = not input.numel and op in ("cummax", "cummin")  # these return it at once
    if not is_unseen or torch.__version__ >= "2.14":
        yield from names_axes(input, dim)
    if not is_unseen:
        yield from computes_in(input, dtype, _TOTALS[op.removesuffix("_")])


@rule("std", "var", "std_mean", "var_mean")
def spread(input: Operand, dim: Any = None) -> Violations:
    if not isinstance(dim, bool):  # `x.std(False)` sets `unbiased`
        yield from names_axes(input, dim)
    yield from has_kind(input, INEXACT)


@rule("norm", "vector_norm")
def norm(input: Operand, p: Any = None, dim: Any = None, *, dtype: Any = None) -> Violations:
    yield from names_axes(input, dim)
    yield from computes_in(input, dtype, INEXACT)


@rule(*_PICKS)
def pick(
    input: Operand, dim: Any = None, *, op: str, other: Any = None, out: Any = None
) -> Violations:
    """Reductions whose result is one of the elements, or its position."""
    other = dim if other is None else other
    if op in ("max", "min") and isinstance(other, Operand | float):
        yield from binary(input, other, op=f"{op}imum", out=out)
        return
    wrong = [*names_axes(input, dim)]
    yield from wrong or _has_candidates(input, dim, op)
    if input.numel or (dim is not None and op not in ("amax", "amin", "mode")):
        yield from has_kind(input, _PICKS[op])
    if op in ("amax", "amin", "aminmax"):
        yield from same_dtype(input, *_tensors(out))
        if input.ndim > _MAX_AXES and dim is not None:
            yield RANK(f"{input} has {input.ndim} axes; expected at most {_MAX_AXES}.")


@rule("sort", "argsort")
def sort(input: Operand, dim: Any = -1) -> Violations:
    yield from names_axes(input, dim)
    yield from has_kind(input, ORDERED)


@rule("topk", "kthvalue")
def topk(input: Operand, k: Any, dim: Any = -1, *, op: str) -> Violations:
    yield from no_float_sizes(k)
    axis, count = integer(dim), integer(k)
    if wrong := [*names_axes(input, dim)]:
        yield from wrong
    elif axis is not None and count is not None:
        size, least = input.shape[axis] if input.ndim else 1, int(op == "kthvalue")
        if not least <= count <= size:
            yield K_RANGE(
                f"{input.is_shape}, with {size} on axis {axis}, "
                f"so `k` must be from {least} to {size}; got {count}.",
                *([Size(input, axis, wanted=count)] if input.ndim and count > size else []),
            )
    if input.ndim or op == "topk":
        yield from has_kind(input, REAL)


def _has_candidates(x: Operand, dim: Any, op: str) -> Violations:
    axes = integers(dim)
    if op == "mode" and dim is None:
        axes = [-1]
    if not axes and not x.numel and not op.endswith("median"):  # an empty median is NaN
        yield EMPTY(f"{x.is_shape}, with no elements.", Size(x, x.shape.index(0)))
    for axis in axes or ():
        if x.ndim and not x.shape[axis]:
            yield EMPTY(f"{x.is_shape}, and its axis {axis} is empty.", Size(x, axis))


def _tensors(out: Any) -> list[Operand]:
    return [x for x in (out if isinstance(out, list | tuple) else [out]) if isinstance(x, Operand)]
