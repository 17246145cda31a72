"""Attention and rotary position embeddings."""

import math
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.sliding import non_default


@operator("Attention", since=23)
def attention(
    node: OpNode,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    mask: Symbol | None = None,
    past_k: Symbol | None = None,
    past_v: Symbol | None = None,
    lengths: Symbol | None = None,
) -> tuple[str | Symbol, ...]:
    is_flat = q.rank == 3 or (q.rank is None and node.get("q_num_heads"))
    if is_flat:
        heads = node["q_num_heads"], node["kv_num_heads"], node["kv_num_heads"]
        q, k, v = (split_heads(node, *pair) for pair in zip((q, k, v), heads, strict=True))
    is_grouped = not (q.shape and k.shape and q.shape[1] and q.shape[1] == k.shape[1])
    k, v = extend_cache(node, past_k, k), extend_cache(node, past_v, v)
    is_causal = bool(node["is_causal"])
    reach = non_default(
        behind=(node.get("left_window_size", -1), -1),
        ahead=(0 if is_causal else node.get("right_window_size", -1), -1),
    )
    precision = node.get("softmax_precision")
    extras = non_default(
        softcap=(node["softcap"], 0),
        precision=(precision and node.dtype(precision), None),
        stage=(node["qk_matmul_output_mode"] if node.outputs > 3 else None, None),
    )
    options = non_default(scale=(node.get("scale"), None))
    if is_causal and len(reach) == 1 and not (mask or past_k or lengths or extras):
        options["is_causal"] = True
    elif reach or lengths or (mask and not _fits(mask, k)):
        start = non_default(
            start=(past_k and Code(f"{past_k}.shape[2]"), None), lengths=(lengths, None)
        )
        mask = node.let(node.call(attention_bias, q, k, mask, **reach, **start), "bias")
    scores: list[Symbol] = []
    if extras:
        y, *scores = node.unpack(node.call(attend, q, k, v, mask, **options, **extras), 2)
    else:
        options |= non_default(attn_mask=(mask, None), enable_gqa=(is_grouped, False))
        fused = attend_in_float32 if q.dtype == torch.float16 else "F.scaled_dot_product_attention"
        y = node.let(node.call(fused, q, k, v, **options))
    return merge_heads(y) if is_flat else y, k, v, *scores


def split_heads(node: OpNode, x: Symbol, heads: int) -> Symbol:
    """From (batch, tokens, heads * size) to (batch, heads, tokens, size)."""
    y = node.let(f"{x}.unflatten(2, ({heads:d}, -1)).permute(0, 2, 1, 3)", "heads")
    y.type, y.dims = x.type, ir.Shape([None, heads, x.dims[1] if x.dims else None, None])
    return y


def merge_heads(y: Symbol) -> str:
    return f"{y}.transpose(1, 2).flatten(2)"


def extend_cache(node: OpNode, past: Symbol | Code | None, new: Symbol) -> Symbol:
    return node.let(node.call("torch.cat", [past, new], 2), "present") if past else new


def _fits(mask: Symbol, k: Symbol) -> bool:
    """Whether torch takes the mask as it is: it has a column for each key, and a usual dtype."""
    if not mask.dims or not k.dims or len(mask.dims) < 2 or mask.dtype not in (torch.bool, k.dtype):
        return False
    keys = k.dims[2]
    return mask.dims[-1] == keys and (isinstance(keys, int) or keys.value is not None)


def attention_bias(
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    behind: int | None = None,
    ahead: int | None = None,
    start: int | torch.Tensor = 0,
    lengths: torch.Tensor | None = None,
) -> torch.Tensor:
    """What is added to the scores: -inf where a query may not see a key.

    A query sees `behind` keys before its own position, which counts from `start`, and `ahead`
    keys after it. With `lengths`, the queries are the last of that many keys.
    """
    queries, keys = (
        torch.arange(q.shape[2], device=q.device),
        torch.arange(k.shape[2], device=q.device),
    )
    bias = q.new_zeros(len(queries), len(keys))
    if mask is not None:
        added = mask.to(q.dtype).log() if mask.dtype == torch.bool else mask.to(q.dtype)
        bias = bias + F.pad(added, (0, len(keys) - mask.shape[-1]), value=-math.inf)
    if lengths is not None:
        bias = bias.where(keys < lengths.reshape(-1, 1, 1, 1), -math.inf)
        start = lengths.reshape(-1, 1, 1, 1) - len(queries)
    distance = keys - (start + queries[:, None])
    if behind is not None:
        bias = bias.where(distance >= -behind, -math.inf)
    return bias if ahead is None else bias.where(distance <= ahead, -math.inf)


def attend_in_float32(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """Attention in float32. In float16, torch's kernel rounds more than the standard allows."""
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.float()
    y = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), attn_mask, **options)
    return y.to(q.dtype)


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None = None,
    softcap: float = 0,
    precision: torch.dtype | None = None,
    stage: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention, and its scores at one stage: 0 raw, 1 capped, 2 masked, 3 as probabilities."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    # Each side takes half of the scale, so that float16 does not overflow in between.
    root = (
        q.new_tensor(q.shape[-1] ** -0.5 if scale is None else scale, dtype=torch.float32)
        .sqrt()
        .to(q.dtype)
    )
    raw = (q * root) @ (k * root).mT
    capped = masked = softcap * torch.tanh(raw / softcap) if softcap else raw
    if mask is not None:
        masked = capped.where(mask, -math.inf) if mask.dtype == torch.bool else capped + mask
    is_blind = masked.isneginf().all(-1, keepdim=True)
    weights = masked.masked_fill(is_blind, 0).softmax(-1, dtype=precision)
    weights = weights.masked_fill(is_blind, 0).to(q.dtype)
    return weights @ v.to(q.dtype), (raw, capped, masked, weights)[stage]


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    node: OpNode, x: Symbol, cos: Symbol, sin: Symbol, positions: Symbol | None = None
) -> str:
    angles = [
        Code(f"{table}[{positions}]") if positions else literal(table) for table in (cos, sin)
    ]
    return node.call(rotate_pairs, x, *angles, **rotary_options(node))


def rotary_options(node: OpNode) -> dict[str, object]:
    return non_default(
        interleaved=(bool(node.get("interleaved")), False),
        heads=(node.get("num_heads", 0), 0),
        width=(node.get("rotary_embedding_dim", 0), 0),
    )


def rotate_pairs(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    heads: int = 0,
    width: int = 0,
) -> torch.Tensor:
    """Turn pairs among the first `width` features of each head, by an angle per token and pair."""
    if x.ndim == 3:
        split = x.unflatten(2, (heads, -1) if heads else (-1, 2 * cos.shape[-1])).transpose(1, 2)
        return rotate_pairs(split, cos, sin, interleaved, 0, width).transpose(1, 2).flatten(2)
    width = width or 2 * cos.shape[-1]
    cos, sin = cos[..., None, :, : width // 2], sin[..., None, :, : width // 2]
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)
