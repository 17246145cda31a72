"""Arrays as PNG images inside a page, which a notebook keeps even when it is not trusted."""

import base64
import io

import torch

_LEVELS = 32
_INK, _NAN = (47, 127, 232), (212, 17, 212)


def shaded_png(shares: torch.Tensor) -> str:
    """A data URL of a matrix from 0 to 1, which is from transparent to blue. NaN is magenta."""
    from PIL import Image

    levels = (shares.clamp(0, 1) * (_LEVELS - 1)).round().nan_to_num(_LEVELS)
    image = Image.fromarray(levels.to("cpu", torch.uint8).numpy())
    image.putpalette([*_INK * _LEVELS, *_NAN])
    opacity = bytes(round(255 * min(x / (_LEVELS - 1), 1)) for x in range(_LEVELS + 1))
    image.save(stream := io.BytesIO(), "PNG", transparency=opacity)
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
