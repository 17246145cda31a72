"""Which numbers are additive masks: -10,000, -1e9, a dtype's lowest number or -inf, plus a score.

A function that takes a number takes a real tensor too, and answers for each element.
"""

from typing import overload

import torch

from tensorscope.record.op_traits import CONSTANTS, JOINS, PARTIAL_FILLS, PRESERVING, SCATTERS
from tensorscope.record.steps import Step

_MILDEST = -1e4
_USUAL = -1e9
MASK_THRESHOLD = 0.9 * _MILDEST  # with room for the score that was added to it

_MAKING = CONSTANTS | PARTIAL_FILLS | SCATTERS | {"fill_", "where", "tensor", "mul", "mul_", "pad"}
_PASSING = PRESERVING | JOINS | {"add", "add_", "where", "triu", "triu_", "tril", "tril_", "mul"}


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


def makes_extreme_mask(step: Step) -> bool:
    """Whether it puts a number into its result that is infinite, or whose square is in float32."""
    given = (*step.args, *step.kwargs.values()) if step.op in _MAKING else ()
    return any(type(x) is float and abs(x) > 1e18 for x in given)


def passes_masks_on(op: str) -> bool:
    """Whether a mask among its operands usually shows in its result."""
    return op in _PASSING
