"""Padding with a constant, or by reflecting, replicating or wrapping around."""

from collections.abc import Sequence

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Rank, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import is_floating
from tensorscope.checks.rules.layer_conditions import (
    SETTING,
    SPATIAL_AXES,
    has_spatial_axes,
    is_one_of,
    not_empty,
)
from tensorscope.record.notation import counted

PAD_AXES = define("pad-axes", "Padding needs two amounts for each axis that it pads.")
PAD_AMOUNT = define(
    "pad-amount", "Padding cannot reflect, wrap around or crop more than the axis holds."
)

_EDGE_MODES = ("reflect", "replicate")


@rule("pad")
def pad(
    input: Operand, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Violations:
    amounts = [int(amount) for amount in pad]
    if wrong := [
        *_has_axes(input, amounts, mode),
        *is_one_of("mode", mode, ("constant", *_EDGE_MODES, "circular")),
    ]:
        yield from wrong
        return
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    for place, (before, after) in enumerate(pairs):
        yield from _amounts_fit(input, -1 - place, before, after, mode, alone=len(pairs) == 1)
    if mode != "constant" and value:
        yield SETTING(f"`value` is {value}, but only constant padding takes one, not {mode!r}.")
    if mode in _EDGE_MODES:
        yield from not_empty(input, [-len(pairs) - 1])
        if input.dtype == torch.bool:
            yield from is_floating(input)


@rule("constant_pad_nd")
def constant_pad(input: Operand, amounts: Sequence[int]) -> Violations:
    yield from pad(input, amounts)


@rule(*(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in SPATIAL_AXES))
def edge_pad(input: Operand, padding: Sequence[int], *, op: str) -> Violations:
    yield from pad(input, padding, "reflect" if op.startswith("reflection") else "replicate")


def _has_axes(input: Operand, amounts: list[int], mode: str) -> Violations:
    axes = len(amounts) // 2
    if len(amounts) % 2:
        yield PAD_AXES(f"The padding is {amounts}: {len(amounts)} amounts do not make pairs.")
    elif axes > input.ndim:
        yield PAD_AXES(
            f"{input.is_shape}, but the padding {amounts} is for {counted(axes, 'axis', 'axes')}.",
            Rank(input, wanted=axes),
        )
    elif mode != "constant" and axes not in SPATIAL_AXES:
        yield PAD_AXES(f"The padding {amounts} is for {axes} axes; {mode!r} pads 1, 2 or 3.")
    elif mode != "constant":
        yield from has_spatial_axes(input, axes)


def _amounts_fit(
    input: Operand, axis: int, before: int, after: int, mode: str, alone: bool
) -> Violations:
    size, widest = input.shape[axis], max(before, after)
    start = f"{input.is_shape}, and axis {axis} is padded by {before} and {after}"
    limit = {"reflect": size - 1, "circular": size}.get(mode, widest)
    left = size + before + after
    if mode == "constant":  # it crops before it adds
        left = size + min(before, 0) + min(after, 0)
    if size == 0 and mode in _EDGE_MODES:
        yield from not_empty(input, [axis])
    elif widest > limit:
        yield PAD_AMOUNT(
            f"{start}, but {mode!r} can add at most {limit} to each side.",
            Size(input, axis, wanted=size + widest - limit),
        )
    elif left < 0 or (left == 0 and alone and mode in _EDGE_MODES):
        yield PAD_AMOUNT(f"{start}, which crops all of its {size} away.", Size(input, axis))
