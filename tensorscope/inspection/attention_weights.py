"""The weights that fused attention used and never returned, from its own arguments.

They are those before dropout, as (batch, heads, queries, keys), in at least float32.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tensorscope.torch_compat import fused_attention


def _scaled_dot_product(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    kind = query.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        # The kernel rounds its arguments, and not their products.
        low = query.dtype if query.dtype is torch.float64 else torch.get_autocast_dtype(kind)
        with torch.autocast(kind, enabled=False):
            options = attn_mask, dropout_p, is_causal, scale, enable_gqa
            return _scaled_dot_product(query.to(low), key.to(low), value, *options)
    dtype = torch.promote_types(query.dtype, torch.float32)
    query, key = query.to(dtype), key.to(dtype)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    queries, keys = scores.shape[-2:]
    if is_causal:
        scores.masked_fill_(_future(queries, keys, 0, scores.device), -math.inf)
    if hasattr(attn_mask, "variant"):  # a `CausalBias`
        last = keys - queries if attn_mask.variant.name == "LOWER_RIGHT" else 0
        scores.masked_fill_(_future(queries, keys, last, scores.device), -math.inf)
    elif attn_mask is not None and attn_mask.dtype is torch.bool:
        scores.masked_fill_(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores += attn_mask
    sees_nothing = scores.amax(-1, keepdim=True) == -math.inf  # the kernels give such a row zeros
    return scores.softmax(-1).masked_fill_(sees_nothing, 0)


def _multi_head(*args: Any, **kwargs: Any) -> torch.Tensor:
    call = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    query, key = given["query"], given["key"]
    if given["is_causal"] and given["key_padding_mask"] is None and not given["need_weights"]:
        given["attn_mask"] = _future(len(query), len(key), 0, query.device)  # the hint has won
    used_kernel = not given["need_weights"]
    given.update(need_weights=True, average_attn_weights=False, dropout_p=0.0, is_causal=False)
    weights = F.multi_head_attention_forward(**given)[1]
    assert weights is not None
    if used_kernel and query.isfinite().all() and key.isfinite().all():
        weights = weights.nan_to_num(0.0)  # as above
    return weights if query.ndim == 3 else weights[None]


def _future(queries: int, keys: int, last: int, device: torch.device) -> torch.Tensor:
    """The keys that each query may not see, if the first sees up to `last`."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(last + 1)


REBUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "scaled_dot_product_attention": _scaled_dot_product,
    "multi_head_attention_forward": _multi_head,
    "_native_multi_head_attention": fused_attention.weights_of_attention,
    "_transformer_encoder_layer_fwd": fused_attention.weights_of_encoder_layer,
}
