"""Asks torch's private fast path for each head's weights. Both take their op's own arguments."""

from typing import Any

import torch
import torch.nn.functional as F

_PROJECTED = 9  # the arguments up to the output projection's bias


def weights_of_attention(*args: Any) -> torch.Tensor:
    mask, _, _, mask_type = (*args[_PROJECTED:], None, None, None, None)[:4]
    given: tuple[Any, ...] = (*args[:_PROJECTED], mask, True, False, mask_type)
    return torch._native_multi_head_attention(*given)[1]


def weights_of_encoder_layer(x: torch.Tensor, width: int, heads: int, *args: Any) -> torch.Tensor:
    projections, (_, norm_first, eps, weight, bias) = args[:4], args[4:9]
    mask, mask_type = (*args[15:], None, None)[:2]
    if norm_first:
        x = F.layer_norm(x, (width,), weight, bias, eps)
    return weights_of_attention(x, x, x, width, heads, *projections, mask, True, False, mask_type)
