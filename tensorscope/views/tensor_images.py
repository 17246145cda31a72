"""A tensor that is laid out like an image, cut down to a picture or a grid of channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tensorscope.record.notation import number_text
from tensorscope.views.pictures import ORANGE, colour_png, shaded_png

_PICTURE, _GRID = 256, 384  # pixels along the longer side
_MAX_CHANNELS, _MAX_ASPECT = 64, 4
_MIN_PICTURE, _MIN_MAP = 16, 4
_COLOURS = {1: "grey", 3: "RGB"}


@dataclass(frozen=True)
class Picture:
    """A PNG in a data URL, and the size to show it at."""

    url: str
    width: int
    height: int
    caption: str


def picture_of(tensor: torch.Tensor, index: Sequence[int]) -> Picture | None:
    """Of the sample, and the run of channels, that hold the element at `index`."""
    if tensor.ndim not in (3, 4) or tensor.is_complex() or tensor.is_quantized:
        return None
    one = tensor.detach()[index[0]] if tensor.ndim == 4 else tensor.detach()
    which = f"sample {index[0]}, " * (tensor.ndim == 4 and len(tensor) > 1)
    (first, middle, last), is_batch = one.shape, tensor.ndim == 4
    for image in (one, one.movedim(-1, 0)):
        is_square = image.shape[1] == image.shape[2]  # (1, T, D) is a sequence more often than not
        is_known = len(image) == 3 or (len(image) == 1 and (is_batch or is_square))
        if is_known and _is_plane(image, _MIN_PICTURE):
            return _colours(image, which)
    axis = -1 if is_batch and first == middle != last else -3
    planes = one.movedim(axis, 0)
    if not (_is_plane(planes, _MIN_MAP) and (is_batch or (first > 1 and middle == last))):
        return None
    return _channels(planes, index[axis], which, tensor.ndim + axis)


def _is_plane(planes: torch.Tensor, smallest: int) -> bool:
    short, long = sorted(planes.shape[1:])
    return short >= smallest and long <= _MAX_ASPECT * short


def _colours(image: torch.Tensor, which: str) -> Picture:
    """A range other than a picture's own is stretched, since it has been normalised."""
    block = math.ceil(max(image.shape[1:]) / _PICTURE)
    image = image if image.dtype is torch.float64 else image.float()
    pixels = F.avg_pool2d(image, block, ceil_mode=True).cpu().double()  # which keeps a NaN
    finite = pixels[pixels.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 1.0)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and image.nan_to_num(0, 0, 0).frac().eq(0).all():
        low, high = 0, 255
    zoom = _PICTURE // max(pixels.shape[1:])
    url = colour_png(((pixels - low) / (high - low or 1)).expand(3, -1, -1))
    caption = f"{which}as {_COLOURS[len(image)]} from {number_text(low)} to {number_text(high)}"
    return Picture(url, pixels.shape[2] * zoom, pixels.shape[1] * zoom, caption)


def _channels(planes: torch.Tensor, channel: int, which: str, axis: int) -> Picture:
    start = channel - channel % _MAX_CHANNELS
    shown = planes[start : start + _MAX_CHANNELS]
    across = math.ceil(math.sqrt(len(shown)))
    block = math.ceil(max(shown.shape[1:]) / (_GRID // across))
    tiles = torch.cat([_signed_extremes(x[None].float(), block).cpu() for x in shown])
    scales = tiles.nan_to_num(0, 0, 0).abs().amax((1, 2), keepdim=True)
    zoom = max(_GRID // across // max(tiles.shape[1:]), 1)
    tiles = (tiles / scales.masked_fill(scales == 0, 1)).repeat_interleave(zoom, 1)
    tiles = F.pad(tiles.repeat_interleave(zoom, 2), (1, 1, 1, 1, 0, -len(tiles) % across))
    grid = tiles.unflatten(0, (-1, across)).permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    channels = f"channels {start} to {start + len(shown) - 1} of {len(planes):,} (axis {axis})"
    caption = f"{which}{channels}, each at its own scale"
    return Picture(shaded_png(grid, ORANGE), grid.shape[1], grid.shape[0], caption)


def _signed_extremes(planes: torch.Tensor, block: int) -> torch.Tensor:
    """Each block's NaN, or else its largest magnitude."""
    _, places = F.max_pool2d(planes.abs(), block, ceil_mode=True, return_indices=True)
    return planes.flatten(1).gather(1, places.flatten(1)).view(places.shape)
