"""Arrays as PNG images in a page, which a notebook keeps even when it is not trusted."""

import base64
import io
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

Colour = tuple[int, int, int]
BLUE, ORANGE = (47, 127, 232), (226, 88, 34)

_LEVELS = 31  # on each side of zero
_NAN, _INF = (212, 17, 212), (234, 179, 8)


def shaded_png(
    shares: torch.Tensor, positive: Colour = BLUE, zoom: tuple[int, int] = (1, 1)
) -> str:
    """A matrix from -1 to 1, transparent at 0 so that it suits any theme. NaN is magenta, and inf
    yellow. Each element is `zoom` pixels high and wide."""
    levels = (shares.clamp(-1, 1) * _LEVELS).round() + _LEVELS
    levels = levels.nan_to_num(2 * _LEVELS + 1).masked_fill(shares.isinf(), 2 * _LEVELS + 2)
    colours = [BLUE] * _LEVELS + [positive] * (_LEVELS + 1) + [_NAN, _INF]
    opacity = [round(255 * abs(x) / _LEVELS) for x in range(-_LEVELS, _LEVELS + 1)]
    pixels = levels.to("cpu", torch.uint8).numpy()
    return _data_url(pixels.repeat(zoom[0], 0).repeat(zoom[1], 1), colours, opacity)


def colour_png(pixels: torch.Tensor) -> str:
    """Channels of red, green and blue from 0 to 1. A pixel that is not finite is magenta."""
    levels = (pixels * 255).round().movedim(0, -1)
    levels[~levels.isfinite().all(-1)] = levels.new_tensor(_NAN)
    return _data_url(levels.to("cpu", torch.uint8).numpy())


def _data_url(
    pixels: npt.NDArray[np.uint8], palette: Sequence[Colour] = (), opacity: Sequence[int] = ()
) -> str:
    from PIL import Image

    image, stream = Image.fromarray(pixels), io.BytesIO()
    if palette:
        image.putpalette([x for colour in palette for x in colour])
        image.info["transparency"] = bytes(opacity)
    image.save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
