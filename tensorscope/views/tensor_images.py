"""A tensor that is laid out like an image, cut down to a picture or a grid of channels."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tensorscope.record.notation import number_text
from tensorscope.views.pictures import ORANGE, colour_png, shaded_png

_PICTURE, _GRID = 256, 384  # pixels along the longer side
_MOST_CHANNELS, _MOST_ASPECT = 64, 4
_SMALLEST_PICTURE, _SMALLEST_MAP = 16, 4


@dataclass(frozen=True)
class Picture:
    """`url` holds a PNG, to be shown at this size."""

    url: str
    width: int
    height: int
    caption: str


def picture_of(tensor: torch.Tensor, sample: int) -> Picture | None:
    """Of one sample, if there is a batch. Three channels are colours, first or last."""
    if tensor.ndim not in (3, 4) or tensor.is_complex() or tensor.is_quantized:
        return None
    one = tensor.detach()[sample] if tensor.ndim == 4 else tensor.detach()
    which = f"sample {sample}, " * (tensor.ndim == 4 and len(tensor) > 1)
    for image in (one, one.movedim(-1, 0)):
        if len(image) == 3 and _is_plane(image, _SMALLEST_PICTURE):
            return _colours(image, which)
    return _channels(one, which) if tensor.ndim == 4 and _is_plane(one, _SMALLEST_MAP) else None


def _signed_extremes(planes: torch.Tensor, block: int) -> torch.Tensor:
    """Each block's NaN, or else its largest magnitude."""
    _, places = F.max_pool2d(planes.abs(), block, ceil_mode=True, return_indices=True)
    return planes.flatten(1).gather(1, places.flatten(1)).view(places.shape)


def _is_plane(planes: torch.Tensor, smallest: int) -> bool:
    short, long = sorted(planes.shape[1:])
    return short >= smallest and long <= _MOST_ASPECT * short


def _colours(image: torch.Tensor, which: str) -> Picture:
    """The range is stretched, since a model's input has usually been normalised."""
    every = math.ceil(max(image.shape[1:]) / _PICTURE)
    pixels = image[:, ::every, ::every].cpu().double()
    finite = pixels[pixels.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 1.0)
    zoom = _PICTURE // max(pixels.shape[1:])
    url = colour_png((pixels - low) / (high - low or 1))
    caption = f"{which}as RGB from {number_text(low)} to {number_text(high)}"
    return Picture(url, pixels.shape[2] * zoom, pixels.shape[1] * zoom, caption)


def _channels(planes: torch.Tensor, which: str) -> Picture:
    shown = planes[:_MOST_CHANNELS]
    across = math.ceil(math.sqrt(len(shown)))
    block = math.ceil(max(shown.shape[1:]) / (_GRID // across))
    tiles = torch.cat([_signed_extremes(x[None].float(), block).cpu() for x in shown])
    scales = tiles.nan_to_num(0, 0, 0).abs().amax((1, 2), keepdim=True)
    zoom = max(_GRID // across // max(tiles.shape[1:]), 1)
    tiles = (tiles / scales.masked_fill(scales == 0, 1)).repeat_interleave(zoom, 1)
    tiles = F.pad(tiles.repeat_interleave(zoom, 2), (1, 1, 1, 1, 0, -len(tiles) % across))
    grid = tiles.unflatten(0, (-1, across)).permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    caption = f"{which}channels 0 to {len(shown) - 1} of {len(planes):,}, each at its own scale"
    return Picture(shaded_png(grid, ORANGE), grid.shape[1], grid.shape[0], caption)
