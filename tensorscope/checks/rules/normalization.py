"""Batch, instance, group, layer and RMS normalisation."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Count, Operand, Rank, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import has_rank, has_rank_at_least, is_floating, same_dtype
from tensorscope.checks.rules.layer_conditions import (
    PARAMETER_SHAPE,
    SETTING,
    PerAxis,
    as_list,
    channels_hint,
    has_channels,
    has_shape,
    has_spatial_axes,
    is_positive,
)
from tensorscope.record.notation import shape_text

CHANNELS = define("norm-channels", "The input must have the channels that the norm was built for.")
SINGLE_VALUE = define("norm-single-value", "A norm needs more than one value for its statistics.")
GROUPS = define("norm-groups", "The channels must divide evenly into the groups.")
SHAPE = define("norm-shape", "The input must end in the normalised shape.")

_BATCH_NORM_LAYOUTS = {
    nn.BatchNorm1d: ((2, 3), "(N, C) or (N, C, L)"),
    nn.BatchNorm2d: ((4,), "(N, C, H, W)"),
    nn.BatchNorm3d: ((5,), "(N, C, D, H, W)"),
}


# `torch.batch_norm` and `torch.instance_norm` take their tensors in another order than their
# namesakes in torch.nn.functional, and only they have `cudnn_enabled`. This rule stands first so
# that it names the operands.
@rule("batch_norm", "instance_norm")
def builtin_norm(
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
    *,
    op: str,
) -> Violations:
    yield from _per_channel(op, input, [running_mean, running_var], [weight, bias], training)


@rule("batch_norm")
def batch_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool | None = None,
) -> Violations:
    if cudnn_enabled is not None:
        return
    yield from _per_channel(
        "batch_norm", input, [running_mean, running_var], [weight, bias], training
    )
    if training and input.ndim >= 2 and input.shape[0] * math.prod(input.shape[2:]) == 1:
        yield SINGLE_VALUE(
            f"{input.is_shape}, so in training each channel has a single value.",
            *(Size(input, axis) for axis in range(input.ndim) if axis != 1),
            hint="Use a batch of 2 or more (`drop_last=True` drops a last batch of 1), "
            "or call `.eval()` for inference.",
        )
    if training or eps < 0:
        yield from is_positive(eps=eps)


@rule("instance_norm")
def instance_norm(
    input: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool | None = None,
) -> Violations:
    if cudnn_enabled is not None:
        return
    statistics = [running_mean, running_var]
    yield from _per_channel("instance_norm", input, statistics, [weight, bias], use_input_stats)
    if use_input_stats and input.ndim >= 2 and math.prod(input.shape[2:]) == 1:
        yield SINGLE_VALUE(
            f"{input.is_shape}, so each channel of a sample has a single value.",
            *(Size(input, axis) for axis in range(2, input.ndim)),
        )


@rule("group_norm")
def group_norm(
    input: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None
) -> Violations:
    if wrong := [*has_rank_at_least(input, 2), *is_positive(num_groups=num_groups)]:
        yield from wrong
        return
    if wrong := [*_channels(input, [weight, bias], "num_channels")]:
        yield from wrong
    elif input.shape[1] % num_groups:
        yield GROUPS(
            f"{has_channels(input, 1)}, which cannot be split into {num_groups} groups.",
            Size(input, 1),
        )
    elif input.numel == num_groups:
        yield SINGLE_VALUE(
            f"{input.is_shape}, so each of its {num_groups} groups has a single value.",
            *(Size(input, axis) for axis in range(input.ndim) if axis != 1),
        )
    yield from _dtypes(input, [weight, bias])


@rule("layer_norm", "native_layer_norm")
def layer_norm(
    input: Operand,
    normalized_shape: PerAxis,
    weight: Operand | None = None,
    bias: Operand | None = None,
) -> Violations:
    yield from _ends_in(input, normalized_shape, [weight, bias])
    yield from _dtypes(input, [weight, bias])


@rule("rms_norm")
def rms_norm(
    input: Operand, normalized_shape: PerAxis, weight: Operand | None = None
) -> Violations:
    yield from _ends_in(input, normalized_shape, [weight])
    yield from is_floating(input, complex_too=True)


@rule(*_BATCH_NORM_LAYOUTS)
def batch_norm_module(module: nn.Module, input: Operand) -> Violations:
    for kind, (ranks, layout) in _BATCH_NORM_LAYOUTS.items():
        if isinstance(module, kind):
            yield from has_rank(input, *ranks, layout=layout)


@rule(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def instance_norm_module(module: nn.InstanceNorm1d, input: Operand) -> Violations:
    kinds = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    axes = next(axes for axes, kind in enumerate(kinds, 1) if isinstance(module, kind))
    axis, wanted = input.ndim - axes - 1, module.num_features
    if wrong := [*has_spatial_axes(input, axes)]:
        yield from wrong
    elif module.affine and input.shape[axis] != wanted:
        yield CHANNELS(
            f"{has_channels(input, axis)}, but `num_features` is {wanted}.",
            Size(input, axis, wanted=wanted),
            hint=channels_hint(input, axis, wanted, "num_features"),
        )


def _per_channel(
    op: str,
    input: Operand,
    statistics: list[Operand | None],
    affine: list[Operand | None],
    from_input: bool,
) -> Violations:
    if not input.numel:  # it is passed through unchecked
        return
    if wrong := [*has_rank_at_least(input, 2)]:
        yield from wrong
        return
    yield from _channels(input, statistics + affine, "num_features")
    # Instance norm converts its statistics.
    yield from _dtypes(input, affine + statistics if op == "batch_norm" else affine)
    missing = statistics.count(None)
    if missing == 1 or (missing and not from_input):
        needed = "both or neither" if from_input else "both outside training"
        yield SETTING(f"`running_mean` or `running_var` is None; expected {needed}.")


def _channels(input: Operand, parameters: Sequence[Operand | None], setting: str) -> Violations:
    channels = input.shape[1]
    # They all come from one setting, so the first speaks for the rest.
    odd = next((x for x in parameters if x is not None and x.numel != channels), None)
    if odd is not None:
        yield CHANNELS(
            f"{has_channels(input, 1)}, but {odd.is_shape}.",
            Size(input, 1, wanted=odd.numel),
            Size(odd, 0, wanted=channels) if odd.ndim == 1 else Count(odd, wanted=channels),
            hint=channels_hint(input, 1, odd.numel, setting),
        )


def _ends_in(
    input: Operand, normalized_shape: PerAxis, parameters: Sequence[Operand | None]
) -> Violations:
    shape = tuple(map(int, as_list(normalized_shape)))
    present = [x for x in parameters if x is not None]
    if not shape:
        yield SETTING("`normalized_shape` is empty; expected at least one size.")
        return
    details = f"{input.is_shape}, but `normalized_shape` is {shape_text(shape)}."
    if input.ndim < len(shape):
        yield SHAPE(details, Rank(input, wanted=len(shape)))
    elif odd := [axis for axis in range(-len(shape), 0) if input.shape[axis] != shape[axis]]:
        ending = shape_text(input.shape[-len(shape) :])
        hint = f"If {input} is right, `normalized_shape` should be {ending}."
        if input.ndim > 2 and shape == input.shape[1:2]:
            hint = f"{input} looks channels-first: move the channels with `.movedim(1, -1)`."
        sized = [x for x in present[:1] if x.shape == shape]
        yield SHAPE(
            details,
            *(Size(input, axis, wanted=shape[axis]) for axis in odd),
            *(Size(x, axis, wanted=input.shape[axis]) for x in sized for axis in odd),
            hint=hint,
        )
    for parameter in present:
        yield from has_shape(PARAMETER_SHAPE, parameter, shape, "which is `normalized_shape`")


def _dtypes(input: Operand, parameters: Sequence[Operand | None]) -> Violations:
    present = [x for x in parameters if x is not None]
    is_half = input.dtype in (torch.float16, torch.bfloat16)
    if is_half and all(x.dtype == torch.float32 for x in present):
        return
    # On the CPU, autocast leaves the norms alone.
    clashes = [*same_dtype(input, *present, autocast=input.device.type != "cpu")]
    yield from clashes or is_floating(input)
