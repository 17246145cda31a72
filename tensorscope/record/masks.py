"""Which numbers are additive masks: -10,000, -1e9, a dtype's lowest number or -inf, plus a score.

Each function takes a number or a real tensor, and answers for each element.
"""

from typing import overload

import torch

_MILDEST = -1e4
_USUAL = -1e9
MASK_THRESHOLD = 0.9 * _MILDEST  # with room for the score that was added to it


@overload
def may_be_mask(x: float) -> bool: ...
@overload
def may_be_mask(x: torch.Tensor) -> torch.Tensor: ...
def may_be_mask(x: float | torch.Tensor) -> bool | torch.Tensor:
    """Whether it is low enough to be a mask, and so must not set a scale or a tolerance.

    Data can be this low too. To leave an element out of a comparison, ask `is_mask`.
    """
    return x <= MASK_THRESHOLD


@overload
def is_mask(x: float, dtype: torch.dtype) -> bool: ...
@overload
def is_mask(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor: ...
def is_mask(x: float | torch.Tensor, dtype: torch.dtype) -> bool | torch.Tensor:
    """Whether it is -inf, or so near -1e9 or the lowest number of `dtype` that it is no data.

    Args:
        x: A number or a tensor, which may have been converted to a wider dtype.
        dtype: The floating-point dtype that the model held it in.
    """
    is_usual = (x > 1.005 * _USUAL) & (x < 0.995 * _USUAL)  # bfloat16 rounds -1e9 by 0.2%
    return is_usual | (x <= 0.99 * torch.finfo(dtype).min)
