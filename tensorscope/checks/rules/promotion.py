"""Which dtype an op computes in, and which dtypes and constants it takes."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Dtype, Operand
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import DTYPE_UNSUPPORTED
from tensorscope.record.notation import dtype_text, listed, number_text

CONSTANT_OVERFLOW = define("constant-overflow", "A constant must fit in the tensor's dtype.")

# The kinds of dtype, each of which can be cast to those after it, and the usual sets of them.
ANY = BOOL, INTEGER, FLOAT, COMPLEX = "bool", "integer", "floating-point", "complex"
NUMERIC = (INTEGER, FLOAT, COMPLEX)
ORDERED = (BOOL, INTEGER, FLOAT)
REAL = (INTEGER, FLOAT)
INEXACT = (FLOAT, COMPLEX)
BITS = (BOOL, INTEGER)


def by_op(table: dict[tuple[str, ...], str]) -> dict[str, tuple[str, ...]]:
    """Turn `{kinds: "op op op"}` into `{op: kinds}`."""
    return {op: kinds for kinds, ops in table.items() for op in ops.split()}


def kind_of(dtype: torch.dtype) -> str:
    """Whether the dtype is boolean, integer, floating-point or complex."""
    if dtype.is_complex:
        return COMPLEX
    if dtype.is_floating_point:
        return FLOAT
    return BOOL if dtype == torch.bool else INTEGER


def is_number(argument: Any) -> bool:
    """Whether it is a Python or NumPy number, as opposed to a tensor."""
    return isinstance(argument, numbers.Complex)


def promoted(arguments: Sequence[Any]) -> torch.dtype | None:
    """The dtype in which these tensors and numbers meet; None if torch has none for them."""
    tensors = sorted((x for x in arguments if isinstance(x, Operand)), key=lambda x: -x.ndim)
    rest = [*(x.tensor for x in tensors), *filter(is_number, arguments)]
    shape = (0,) if tensors and tensors[0].ndim else ()
    try:
        dtype = torch.result_type(rest[0], rest[0])
        for other in rest[1:]:
            dtype = torch.result_type(torch.empty(shape, dtype=dtype, device="cpu"), other)
    except (RuntimeError, OverflowError, TypeError):
        return None
    return dtype


def has_kind(x: Operand, kinds: Collection[str], hint: str = "") -> Violations:
    """The dtype of `x` is of one of these kinds."""
    if kind_of(x.dtype) not in kinds:
        yield DTYPE_UNSUPPORTED(
            f"{x.is_dtype}; expected {kinds_text(kinds)}.",
            Dtype(x, wanted=torch.float32 if FLOAT in kinds else None),
            hint=hint,
        )


def computes_in(x: Operand, dtype: Any, kinds: Collection[str]) -> Violations:
    """`has_kind` for an op whose `dtype` argument, if it is given, converts `x` first."""
    if not isinstance(dtype, torch.dtype):
        yield from has_kind(x, kinds)
    elif kind_of(dtype) not in kinds:
        yield DTYPE_UNSUPPORTED(f"`dtype` is {dtype_text(dtype)}; expected {kinds_text(kinds)}.")


def kinds_text(kinds: Collection[str]) -> str:
    """As in: an integer or boolean dtype."""
    text = listed(kinds, "or")
    return f"{'an' if text.startswith(INTEGER) else 'a'} {text} dtype"


def constant_fits(
    value: Any, dtype: torch.dtype, like: Operand | None = None, count: int = 2
) -> Violations:
    """The number can be stored in `dtype`, which `like` has.

    Torch is asked, because it forgives some values: -1 as uint8, or anything as float16 if the
    `count` of elements to fill is 1.
    """
    if not is_number(value):
        return
    try:
        torch.full((min(count, 2),), value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        name = dtype_text(dtype)
        subject = f"{like.is_dtype}, which" if like else f"The result is {name}, which"
        text = number_text(value) if isinstance(value, float) else value
        hint = ""
        if dtype.is_floating_point and isinstance(value, numbers.Real):
            end = "min" if value < 0 else "max"
            hint = f"`torch.finfo(dtype).{end}` fits in every floating-point dtype."
        yield CONSTANT_OVERFLOW(
            f"{subject} holds {_range_text(dtype)}, but the constant is {text}.",
            *([Dtype(like)] if like else []),
            hint=hint,
        )


def _range_text(dtype: torch.dtype) -> str:
    if kind_of(dtype) == BOOL:
        return "0 or 1"
    if kind_of(dtype) == INTEGER:
        return f"{torch.iinfo(dtype).min} to {torch.iinfo(dtype).max}"
    return f"{number_text(torch.finfo(dtype).min)} to {number_text(torch.finfo(dtype).max)}"
