"""Ops that put other values into a tensor: everywhere, under a mask or past a bound."""

from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Dtype, Operand
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import DTYPE_UNSUPPORTED, broadcast_together, has_rank
from tensorscope.checks.rules.elementwise import are_operands, elementwise
from tensorscope.checks.rules.in_place import keeps_shape, owns_its_memory
from tensorscope.checks.rules.promotion import constant_fits, promoted
from tensorscope.checks.rules.sizes import integers, valid_sizes

NO_BOUND = define("clamp-bounds", "Clamping needs a lower bound, an upper bound or both.")

_WHERE_MASKS = (torch.bool, torch.uint8)  # uint8 only draws a warning


@rule("masked_fill")
def masked_fill(input: Operand, mask: Operand, value: Any, *, op: str) -> Violations:
    clashes = [*broadcast_together([input, mask])]
    yield from clashes
    if op.endswith("_") and not clashes:
        yield from keeps_shape(input, [mask])
    yield from _is_mask(mask)
    yield from _is_single(value)
    if isinstance(value, Operand) and not value.ndim and value.device.type != "meta":
        value = value.elements.item()
    yield from constant_fits(value, input.dtype, input)


@rule("where")
def where(
    condition: Operand, input: Any = None, other: Any = None, *, out: Operand | None = None
) -> Violations:
    if input is None and other is None:  # `where(condition)` lists positions
        return
    yield from are_operands(input=input, other=other)
    tensors = [x for x in (condition, input, other) if isinstance(x, Operand)]
    yield from broadcast_together(tensors)
    # `x.where(condition, y)` has the same name as the function, but its mask comes second.
    mask_first = condition.dtype in _WHERE_MASKS
    if not mask_first and isinstance(input, Operand) and input.dtype in _WHERE_MASKS:
        condition, input = input, condition
    elif not mask_first:
        yield from _is_mask(condition)
    if len(tensors) == 2 and (dtype := promoted([input, other])):
        branch = next(x for x in (input, other) if isinstance(x, Operand))
        for constant in (input, other):
            like = branch if branch.dtype == dtype else None
            yield from constant_fits(constant, dtype, like, count=1)


@rule("clamp", "clip")
def clamp(
    input: Operand, min: Any = None, max: Any = None, *, op: str, out: Operand | None = None
) -> Violations:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        yield NO_BOUND("`min` and `max` are both None.")
    yield from are_operands(min=0 if min is None else min, max=0 if max is None else max)
    yield from elementwise(op, [input, *bounds], out)
    if promoted([input, *bounds]) == input.dtype:
        for bound in bounds:
            yield from constant_fits(bound, input.dtype, input)


@rule("clamp_min")
def clamp_min(input: Operand, min: Any, *, op: str, out: Operand | None = None) -> Violations:
    yield from clamp(input, min=min, op=op, out=out)


@rule("clamp_max")
def clamp_max(input: Operand, max: Any, *, op: str, out: Operand | None = None) -> Violations:
    yield from clamp(input, max=max, op=op, out=out)


@rule("fill")
def fill(input: Operand, value: Any) -> Violations:
    yield from _is_single(value)
    yield from constant_fits(value, input.dtype, input, count=input.numel)


@rule("zero_")
def zero(input: Operand) -> Violations:
    """Only what holds for every in-place op."""
    yield from ()


@rule("full_like")
def full_like(input: Operand, fill_value: Any, *, dtype: Any = None) -> Violations:
    yield from constant_fits(
        fill_value, dtype or input.dtype, None if dtype else input, count=input.numel
    )


@rule("full")
def full(size: Any, fill_value: Any, *, dtype: Any = None) -> Violations:
    yield from _new_filled(size, fill_value, dtype or promoted([fill_value]))


@rule("new_full")
def new_full(input: Operand, size: Any, fill_value: Any, *, dtype: Any = None) -> Violations:
    yield from _new_filled(size, fill_value, dtype or input.dtype, None if dtype else input)


@rule("copy_")
def copy(input: Operand, other: Any = None, *, src: Any = None) -> Violations:
    source = other if src is None else src
    yield from are_operands(other=source)
    sources = [source] if isinstance(source, Operand) else []
    yield from [*broadcast_together([input, *sources])] or keeps_shape(input, sources)
    if source is not input:
        yield from owns_its_memory(input, sources)


def _is_mask(mask: Operand) -> Violations:
    if mask.dtype != torch.bool:
        yield DTYPE_UNSUPPORTED(
            f"The mask {mask.is_dtype}; expected bool.",
            Dtype(mask, wanted=torch.bool),
            hint=f"Compare it, as in `{mask.name} != 0`.",
        )


def _is_single(value: Any) -> Violations:
    yield from has_rank(value, 0) if isinstance(value, Operand) else are_operands(value=value)


def _new_filled(size: Any, value: Any, dtype: Any, like: Operand | None = None) -> Violations:
    wrong = [*valid_sizes(size)]
    yield from wrong
    if isinstance(dtype, torch.dtype):
        count = 2 if wrong else torch.Size(integers(size) or ()).numel()
        yield from constant_fits(value, dtype, like, count)
