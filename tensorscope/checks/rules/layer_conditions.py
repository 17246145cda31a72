"""Conditions that the neural-network layers and the losses share."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorscope.checks.catalog import Check, define
from tensorscope.checks.operands import Operand, Rank, Size, Suspect
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import has_rank, move_channels
from tensorscope.record.notation import counted, listed, shape_text

SETTING = define(
    "layer-setting", "A setting such as a stride, a mode or a probability must be a valid one."
)
EMPTY_AXIS = define("layer-empty-axis", "An axis that a layer works along must not be empty.")
PARAMETER_SHAPE = define(
    "layer-parameter-shape", "A weight or bias must have the shape that its layer calls for."
)

PerAxis = int | Sequence[int]  # one number for all spatial axes, or one for each
SPATIAL_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


def spatial_rank(op: str) -> int:
    """The 2 of `conv2d`."""
    return next(int(character) for character in op if character.isdigit())


def as_list(setting: Any) -> list[Any]:
    """A setting's numbers, whether it was given as one or as several."""
    return list(setting) if isinstance(setting, Sequence) else [setting]


def per_axis(setting: PerAxis, axes: int) -> list[int]:
    """A number for each of that many axes. A single one stands for all."""
    numbers = [int(number) for number in as_list(setting)]
    return numbers * axes if len(numbers) == 1 else numbers


def valid_per_axis(axes: int, least: int, **settings: PerAxis) -> Violations:
    """Each setting has one number, or one for each spatial axis, and none below `least`."""
    for name, setting in settings.items():
        numbers = per_axis(setting, axes)
        if len(numbers) != axes:
            expected = "one number" if axes == 1 else f"one number or {axes}"
            yield SETTING(f"`{name}` is {setting}; expected {expected}.")
        elif min(numbers) < least:
            yield SETTING(f"`{name}` is {setting}; expected at least {least}.")


def is_positive(**settings: float) -> Violations:
    """Each of these settings is more than 0."""
    for name, setting in settings.items():
        if setting <= 0:
            yield SETTING(f"`{name}` is {setting}; expected more than 0.")


def is_probability(name: str, setting: float) -> Violations:
    """The setting lies from 0 to 1."""
    if not 0 <= setting <= 1:
        yield SETTING(f"`{name}` is {setting}; expected a probability from 0 to 1.")


def is_one_of(name: str, setting: object, choices: Sequence[object]) -> Violations:
    """The setting is one of these choices."""
    if setting not in choices:
        yield SETTING(f"`{name}` is {setting!r}; expected {listed(map(repr, choices), 'or', 9)}.")


def has_spatial_axes(x: Operand, axes: int) -> Violations:
    """`x` has channels and this many spatial axes, with or without a batch axis."""
    names = SPATIAL_AXES[axes]
    yield from has_rank(x, axes + 1, axes + 2, layout=f"(C, {names}) or (N, C, {names})")


def not_empty(x: Operand, axes: Iterable[int]) -> Violations:
    """None of these axes of `x` has size 0."""
    for axis in axes:
        if x.shape[axis] == 0:
            yield EMPTY_AXIS(f"{x.is_shape}: its axis {axis % x.ndim} is empty.", Size(x, axis))


def has_shape(
    check: Check, x: Operand, shape: Sequence[int], reason: str, *sources: Suspect, hint: str = ""
) -> Violations:
    """`x` has exactly this shape. `sources` are the sizes that the shape was taken from."""
    if x.shape != tuple(shape):
        details = f"{x.is_shape}; expected {shape_text(shape)}, {reason}."
        yield check(details, *differences(x, shape), *sources, hint=hint)


def differences(x: Operand, shape: Sequence[int]) -> list[Suspect]:
    """What keeps `x` from having this shape."""
    if x.ndim != len(shape):
        return [Rank(x, wanted=len(shape))]
    return [Size(x, axis, wanted=size) for axis, size in enumerate(shape) if x.shape[axis] != size]


def same_size(
    check: Check, what: str, left: tuple[Operand, int], right: tuple[Operand, int], hint: str = ""
) -> Violations:
    """Two axes, each given as (operand, axis), are equal. `what` names them: "batch sizes"."""
    (x, axis), (other, other_axis) = left, right
    size, other_size = x.shape[axis], other.shape[other_axis]
    if size != other_size:
        yield check(
            f"{x.is_shape} and {other.is_shape}: the {what} are {size} and {other_size}.",
            Size(x, axis, wanted=other_size),
            Size(other, other_axis, wanted=size),
            hint=hint,
        )


def has_channels(x: Operand, axis: int) -> str:
    """The clause "`x` is (2, 3, 8), with 3 channels on axis 1"."""
    return f"{x.is_shape}, with {counted(x.shape[axis], 'channel')} on axis {axis}"


def channels_last_hint(x: Operand) -> str:
    """For an op that asks for no number of channels: move them, if `x` ends as an image does."""
    is_image = x.ndim in (3, 4) and x.shape[-1] in (1, 3, 4) and min(x.shape[-3:-1]) > 4
    return move_channels(x, -3) if is_image else ""


def channels_hint(x: Operand, axis: int, wanted: int, setting: str) -> str:
    """Move the channels if they seem to be last; else change the layer's `setting`."""
    looks_square = x.ndim - axis > 2 and x.shape[axis] != x.shape[-2] == x.shape[-1]
    if x.shape[-1] == wanted and not looks_square:
        return move_channels(x, axis)
    return f"If {x} is right, `{setting}` should be {x.shape[axis]}."
