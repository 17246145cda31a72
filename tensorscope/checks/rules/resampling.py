"""Changes of resolution: interpolation, sampling on a grid and pixel shuffles."""

from collections.abc import Sequence
from numbers import Integral

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Rank, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import has_rank, has_rank_at_least, is_floating, same_dtype
from tensorscope.checks.rules.layer_conditions import (
    SETTING,
    SPATIAL_AXES,
    PerAxis,
    as_list,
    has_channels,
    is_one_of,
    is_positive,
    not_empty,
    same_size,
    spatial_rank,
)
from tensorscope.record.notation import counted, shape_text

INTERPOLATE_SIZE = define(
    "interpolate-size", "Interpolation needs one positive, whole output size per spatial axis."
)
GRID_SHAPE = define("grid-shape", "A grid needs one point for each sample and output position.")
SHUFFLE_FACTOR = define(
    "pixel-shuffle-factor", "The axes that a pixel shuffle splits must be divisible by its factor."
)

_ANY_RANK_MODES = ("nearest", "nearest-exact", "area")
_SPATIAL_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


@rule("interpolate")
def interpolate(
    input: Operand,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Violations:
    if mode in _SPATIAL_RANKS:
        axes = _SPATIAL_RANKS[mode]
        layout = f"(N, C, {SPATIAL_AXES[axes]}) for mode {mode!r}"
        wrong = [*has_rank(input, axes + 2, layout=layout)]
    else:
        wrong = [*has_rank(input, 3, 4, 5, layout="(N, C, ...)")]
    if (size is None) == (scale_factor is None):
        given = "Neither `size` nor" if size is None else "Both `size` and"
        wrong.append(SETTING(f"{given} `scale_factor` given; expected exactly one."))
    yield from wrong or _output_size(input, size, scale_factor, least=int(mode != "area"))
    if not wrong and mode != "area":
        yield from not_empty(input, range(1, input.ndim))
    yield from _mode_settings(mode, align_corners, antialias)
    if recompute_scale_factor and size is not None:
        yield SETTING("`recompute_scale_factor` needs a `scale_factor`, not a `size`.")
    takes_bytes = mode not in ("linear", "trilinear", "area")
    if input.numel and size != 0 and not (takes_bytes and input.dtype == torch.uint8):
        yield from is_floating(input, complex_too=mode == "area")


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d")
@rule("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
def upsample(input: Operand, *, op: str) -> Violations:
    axes = spatial_rank(op)
    yield from has_rank(input, axes + 2, layout=f"(N, C, {SPATIAL_AXES[axes]})")


@rule("pixel_shuffle")
def pixel_shuffle(input: Operand, upscale_factor: int) -> Violations:
    if wrong := [*has_rank_at_least(input, 3), *is_positive(upscale_factor=upscale_factor)]:
        yield from wrong
    elif input.shape[-3] % upscale_factor**2:
        yield SHUFFLE_FACTOR(
            f"{has_channels(input, input.ndim - 3)}; "
            f"a factor of {upscale_factor} needs a multiple of {upscale_factor**2}.",
            Size(input, -3),
        )


@rule("pixel_unshuffle")
def pixel_unshuffle(input: Operand, downscale_factor: int) -> Violations:
    if wrong := [*has_rank_at_least(input, 3), *is_positive(downscale_factor=downscale_factor)]:
        yield from wrong
        return
    for axis, name in ((-2, "height"), (-1, "width")):
        if input.shape[axis] % downscale_factor:
            yield SHUFFLE_FACTOR(
                f"{input.is_shape}: its {name}, {input.shape[axis]}, "
                f"is not a multiple of the factor {downscale_factor}.",
                Size(input, axis),
            )


@rule("grid_sample")
def grid_sample(input: Operand, grid: Operand) -> Violations:
    layout = "(N, C, H, W) or (N, C, D, H, W)"
    if wrong := [*has_rank(input, 4, 5, layout=layout)] or [*has_rank(grid, input.ndim)]:
        yield from wrong
        return
    axes = input.ndim - 2
    yield from same_size(GRID_SHAPE, "batch sizes", (input, 0), (grid, 0))
    if grid.shape[-1] != axes:
        is_first = grid.shape[1] == axes
        yield GRID_SHAPE(
            f"{grid.is_shape}, but its last axis must hold the {axes} coordinates of a point.",
            Size(grid, -1, wanted=axes),
            hint="They seem to be on axis 1: move them with `.movedim(1, -1)`." if is_first else "",
        )
    yield from not_empty(input, range(2, input.ndim))
    if input.numel and grid.numel:
        yield from [*is_floating(input)] or same_dtype(input, grid, autocast=True)


def _mode_settings(mode: str, align_corners: bool | None, antialias: bool) -> Violations:
    yield from is_one_of("mode", mode, (*_ANY_RANK_MODES, *_SPATIAL_RANKS))
    if align_corners is not None and mode in _ANY_RANK_MODES:
        yield SETTING(f"`align_corners` is {align_corners}; mode {mode!r} needs None.")
    if antialias and _SPATIAL_RANKS.get(mode) != 2:
        yield SETTING(f"`antialias` is set, but mode {mode!r} does not have it.")
    if mode == "lanczos" and (align_corners or not antialias):
        yield SETTING("Mode 'lanczos' needs `antialias` on and `align_corners` off.")


def _output_size(
    input: Operand, size: PerAxis | None, scale_factor: float | Sequence[float] | None, least: int
) -> Violations:
    name, setting = ("scale_factor", scale_factor) if size is None else ("size", size)
    spatial = input.shape[2:]
    numbers = as_list(setting) * (1 if isinstance(setting, Sequence) else len(spatial))
    if len(numbers) != len(spatial):
        lacks_axes = len(numbers) > len(spatial)
        yield INTERPOLATE_SIZE(
            f"{input.is_shape}, with {counted(len(spatial), 'spatial axis', 'spatial axes')} after "
            f"the batch and the channels, but `{name}` has {counted(len(numbers), 'number')}.",
            Rank(input, wanted=len(numbers) + 2),
            hint=f"If {input} lacks a batch or channel axis, add it with `unsqueeze`."
            if lacks_axes
            else "",
        )
    elif size is None:
        sizes = [int(old * _number(scale)) for old, scale in zip(spatial, numbers, strict=True)]
        if lost := [axis for axis, new in enumerate(sizes, 2) if new < least]:
            yield INTERPOLATE_SIZE(
                f"{input.is_shape}, so a `scale_factor` of {setting} gives {shape_text(sizes)}.",
                *(Size(input, axis) for axis in lost),
            )
    elif not all(isinstance(x, Integral) and int(x) >= least for x in map(_number, numbers)):
        yield INTERPOLATE_SIZE(f"`size` is {size}; expected integers of at least {least}.")


def _number(setting: float | Operand) -> float:
    return setting.elements.item() if isinstance(setting, Operand) else setting
