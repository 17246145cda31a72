"""Cutting a tensor into sliding blocks with `unfold`, and adding blocks up with `fold`."""

import math
from typing import Any

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import axes_exist, has_rank
from tensorscope.checks.rules.layer_conditions import (
    SETTING,
    PerAxis,
    as_list,
    channels_last_hint,
    has_spatial_axes,
    is_positive,
    not_empty,
    per_axis,
    valid_per_axis,
)
from tensorscope.checks.rules.promotion import BOOL, INEXACT, has_kind
from tensorscope.record.notation import counted, shape_text

BLOCK_SIZE = define("fold-block-size", "A sliding block must fit inside what it slides over.")
BLOCKS = define(
    "fold-blocks", "The blocks to fold must have the kernel's size and fill the output."
)

_SETTINGS = {"kernel_size", "dilation", "padding", "stride"}


@rule("unfold", "unfold_copy")
def unfold(input: Operand, *args: Any, **kwargs: Any) -> Violations:
    """`F.unfold(x, kernel_size, ...)` and `x.unfold(dimension, size, step)` share this name.

    The function's other settings arrive by keyword, so three bare integers are the method.
    """
    method = dict(zip(("dimension", "size", "step"), args, strict=False)) | kwargs
    if method.keys() == {"dimension", "size", "step"} and len(args) <= 3:
        if all(isinstance(x, int) for x in method.values()):
            yield from _slices(input, **method)
    elif args or "kernel_size" in kwargs:
        yield from im2col(input, *args[:4], **{x: kwargs[x] for x in kwargs.keys() & _SETTINGS})


@rule("im2col")
def im2col(
    input: Operand,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Violations:
    yield from has_kind(input, (*INEXACT, BOOL))
    wrong = [*has_spatial_axes(input, 2)] or [*not_empty(input, range(-3, 0))]
    wrong += _settings(kernel_size, dilation, padding, stride)
    if wrong:
        yield from wrong
        return
    spans, pads = _spans(kernel_size, dilation), per_axis(padding, 2)
    least = [span - 2 * pad for span, pad in zip(spans, pads, strict=True)]
    if short := [axis for axis in (-2, -1) if input.shape[axis] < least[axis]]:
        yield BLOCK_SIZE(
            f"{input.is_shape}, but a block that spans {shape_text(spans)} "
            f"needs spatial sizes of at least {shape_text([max(x, 1) for x in least])}.",
            *(Size(input, axis, wanted=least[axis]) for axis in short),
            hint=channels_last_hint(input) if short == [-1] else "",
        )


@rule("fold", "col2im")
def fold(
    input: Operand,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Violations:
    yield from has_kind(input, (*INEXACT, BOOL))
    wrong = [*has_rank(input, 2, 3, layout="(C * kernel, blocks) or (N, C * kernel, blocks)")]
    wrong = wrong or [*not_empty(input, (-2, -1))]
    wrong += [
        *_pairs(1, output_size=output_size),
        *_settings(kernel_size, dilation, padding, stride),
    ]
    if wrong:
        yield from wrong
        return
    sizes, spans = per_axis(output_size, 2), _spans(kernel_size, dilation)
    columns = zip(sizes, spans, per_axis(padding, 2), per_axis(stride, 2), strict=True)
    grid = [(size + 2 * pad - span) // step + 1 for size, span, pad, step in columns]
    if min(grid) < 1:
        yield BLOCK_SIZE(
            f"`output_size` is {shape_text(sizes)}, too small for a block of {shape_text(spans)}."
        )
        return
    blocks, area = math.prod(grid), math.prod(per_axis(kernel_size, 2))
    is_swapped = input.shape[-2] == blocks and input.shape[-1] % area == 0
    if input.shape[-1] != blocks:
        yield BLOCKS(
            f"{input.is_shape}, with {counted(input.shape[-1], 'block')} on the last axis, but an "
            f"output of {shape_text(sizes)} takes {grid[0]} by {grid[1]}, which is {blocks}.",
            Size(input, -1, wanted=blocks),
            hint="The blocks must be on the last axis: use `.transpose(-1, -2)`."
            if is_swapped
            else "Fold with the size, stride, padding and dilation that cut the blocks.",
        )
    if input.shape[-2] % area and not is_swapped:
        yield BLOCKS(
            f"{input.is_shape}, so a block has {counted(input.shape[-2], 'element')}, "
            f"which is no multiple of the kernel's {area}.",
            Size(input, -2),
        )


def _slices(input: Operand, dimension: int, size: int, step: int) -> Violations:
    yield from is_positive(step=step)
    if size < 0:
        yield SETTING(f"`size` is {size}; expected at least 0.")
    if wrong := [*axes_exist(input, [dimension])]:
        yield from wrong
    elif size > (length := input.shape[dimension] if input.ndim else 1):
        yield BLOCK_SIZE(
            f"{input.is_shape}, so a window on axis {dimension} can span at most {length}; "
            f"got {size}.",
            Size(input, dimension, wanted=size),
        )


def _settings(
    kernel_size: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis
) -> Violations:
    yield from _pairs(1, kernel_size=kernel_size, dilation=dilation, stride=stride)
    yield from _pairs(0, padding=padding)


def _pairs(least: int, **settings: PerAxis) -> Violations:
    """Unlike a convolution, these do not take a sequence of one number for both axes."""
    for name, setting in settings.items():
        if as_list(setting) != [setting] and len(as_list(setting)) == 1:
            yield SETTING(f"`{name}` is {setting}; expected a number, or a pair of them.")
        else:
            yield from valid_per_axis(2, least, **{name: setting})


def _spans(kernel_size: PerAxis, dilation: PerAxis) -> list[int]:
    pairs = zip(per_axis(kernel_size, 2), per_axis(dilation, 2), strict=True)
    return [(kernel - 1) * spacing + 1 for kernel, spacing in pairs]
