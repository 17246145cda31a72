"""Inputs that fit a file's signature."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.errors import LoadError, UsageError
from tensorscope.onnx.reader.weights import torch_dtype
from tensorscope.onnx.runtime.signature import Input
from tensorscope.record.notation import listed, suggestion

_LENGTH, _IMAGE_SIDE, _SAMPLE_RATE = 16, 64, 16_000
_MAX_ELEMENTS = 1 << 24  # that a window's length may ask of one input
_RECURRENT = re.compile(r"(?<!hidden_)state|^(h|c|hx|cx|hidden|cell)_?\d*$|initial_[hc]", re.I)


def example_inputs(
    inputs: Iterable[Input], sizes: Mapping[str, Any], least: Mapping[str, int]
) -> dict[str, Any]:
    """Make up a value for each input that has no default.

    Args:
        inputs: As the file declares them.
        sizes: A number for a named size, or a whole shape for an input.
        least: The length that each input needs for the windows that slide over it.
    """
    wanted = {x.name: x for x in inputs if not x.has_default}
    named = {size: None for x in wanted.values() for size in x.shape or () if isinstance(size, str)}
    for name, size in sizes.items():
        is_shape = isinstance(size, tuple | list)
        if name not in (wanted if is_shape else named):
            known = f"the sizes {listed(map(repr, named), most=12)}" if named else "no size"
            raise UsageError(
                f"{name}={size!r} fits nothing.{suggestion(name, {*named, *wanted} - {name})} The "
                f"file names {known}. An input takes a whole shape, as in x=(1, 16)."
            )
        if not all(isinstance(x, Integral) and int(x) >= 0 for x in (size if is_shape else [size])):
            raise UsageError(f"Sizes are whole numbers from 0; got {name}={size!r}.")
    for declared in wanted.values():
        if declared.type is not None and declared.type.dtype == ir.DataType.STRING:
            raise LoadError(f"The input {declared.name!r} takes strings, which torch lacks.")
    chosen, generator = dict(sizes), torch.Generator().manual_seed(0)
    longest_first = sorted(wanted, key=lambda name: -least[name])  # a mask may share its names
    shapes = {name: _shape(wanted[name], chosen, least[name]) for name in longest_first}
    # A length among the inputs, as in `input_lengths`, usually describes the first input.
    length = next((shapes[x][1] for x in wanted if len(shapes[x]) > 1), 1)
    return {
        x: _example_value(x.lower(), wanted[x].type, shapes[x], length, generator) for x in wanted
    }


def _shape(declared: Input, chosen: dict[str, Any], least: int) -> list[int]:
    if isinstance(given := chosen.get(declared.name), tuple | list):
        return list(given)
    if declared.shape is None:
        return [1]
    shape, rank = [], len(declared.shape)
    defaults = [_default_size(str(x).lower(), axis, rank) for axis, x in enumerate(declared.shape)]
    if rank == 1 and least > 1:  # a sound with no batch axis
        defaults = [_LENGTH]
    elif rank == 4 and declared.shape[3] in (1, 3, 4):  # an image with its channels last
        defaults[1] = defaults[2]
    elif rank == 3 and declared.shape[1] is None and _RECURRENT.search(declared.name):
        defaults[1] = 1  # (layers, batch, features)
    if rank == 2 and isinstance(width := declared.shape[1], int) and width >= least:
        least = 1  # a row of frames
    lengths = [
        axis
        for axis, size in enumerate(declared.shape)
        if not isinstance(size, int) and defaults[axis] >= _LENGTH
    ]
    # A power of two survives halving, and one above the least leaves room for a slice.
    enough = 1 << least.bit_length()
    for axis, (size, usual) in enumerate(zip(declared.shape, defaults, strict=True)):
        if axis in lengths and usual < least and enough ** len(lengths) <= _MAX_ELEMENTS:
            usual = enough
        if isinstance(size, str):
            size = chosen.setdefault(size, usual)
        shape.append(int(size) if isinstance(size, Integral) else usual)
    return shape


def _default_size(name: str, axis: int, rank: int) -> int:
    if "past" in name and "+" not in name:  # an empty cache lets the mask be as long as the ids
        return 0
    if "batch" in name or (axis == 0 and not any(x in name for x in ("seq", "len"))):
        return 1
    if rank == 4 and not any(x in name for x in ("seq", "len")):
        return 3 if axis == 1 else _IMAGE_SIDE
    return _LENGTH


def _example_value(
    name: str, kind: ir.TypeProtocol | None, shape: list[int], length: int, seeded: torch.Generator
) -> Any:
    """Values that are safe for what such an input usually is."""
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        member = _example_value(name, kind.elem_type, shape, length, seeded)
        return [member] if isinstance(kind, ir.SequenceType) else member
    dtype = torch_dtype(kind.dtype) if kind is not None and kind.dtype else torch.float32
    if "mask" in name:
        values = torch.ones(shape)
    elif re.fullmatch("sr|sampl(e|ing)_?rate", name):
        values = torch.full(shape, _SAMPLE_RATE)
    elif dtype.is_floating_point or dtype.is_complex:
        # A few numbers are settings, such as a speed or a scale, and must be positive.
        is_setting = len(shape) < 2 and any(x in name for x in ("speed", "scale", "temperature"))
        values = torch.ones(shape) if is_setting else torch.randn(shape, generator=seeded)
    elif "position" in name and shape:
        values = torch.arange(shape[-1]).expand(shape).clone()
    elif "len" in name and len(shape) < 2:
        values = torch.full(shape, length)
    elif dtype == torch.uint8:
        values = torch.randint(256, shape, generator=seeded)
    else:  # every table has a row 0, and all but the smallest a row 1
        values = torch.randint(2 if len(shape) > 1 else 1, shape, generator=seeded)
    return values.to(dtype)
