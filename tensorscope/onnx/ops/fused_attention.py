"""The attention operators of onnxruntime."""

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.attention import (
    attend,
    attention_bias,
    extend_cache,
    merge_heads,
    rotary_options,
    rotate_pairs,
    split_heads,
)
from tensorscope.onnx.ops.fused import MICROSOFT, like
from tensorscope.onnx.ops.quantized import integer_matmul
from tensorscope.onnx.ops.sliding import non_default


@operator("Attention", domain=MICROSOFT)
def projected_attention(
    node: OpNode,
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
    past: Symbol | None = None,
    added: Symbol | None = None,
) -> tuple[Symbol, str]:
    projected = like(node, f"{x} @ {weight}" + f" + {bias}" * bool(bias), x, 3)
    return _self_attention(node, projected, mask, past, added)


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    node: OpNode,
    x: Symbol,
    weight: Symbol,
    bias: Symbol,
    x_scale: Symbol,
    weight_scale: Symbol,
    mask: Symbol | None = None,
    x_zero: Symbol | None = None,
    weight_zero: Symbol | None = None,
    past: Symbol | None = None,
) -> tuple[Symbol, str]:
    sums = node.call(integer_matmul, x, weight, x_zero, weight_zero)
    projected = f"({sums}.float() * ({x_scale} * {weight_scale})).to({bias}.dtype) + {bias}"
    return _self_attention(node, like(node, projected, bias, 3), mask, past, None)


def _self_attention(
    node: OpNode, projected: Symbol, mask: Symbol | None, past: Symbol | None, added: Symbol | None
) -> tuple[Symbol, str]:
    _refuse_any(node, "do_rotary", "past_present_share_buffer")
    sizes = node.get("qkv_hidden_sizes")
    parts = node.call(f"{projected}.split", sizes, 2) if sizes else f"{projected}.chunk(3, 2)"
    q, k, v = (split_heads(node, part, node["num_heads"]) for part in node.unpack(parts, 3))
    past_k, past_v = (past and Code(f"{past}[{index}]") for index in (0, 1))
    k, v = extend_cache(node, past_k, k), extend_cache(node, past_v, v)
    y = _attend(node, q, k, v, mask, added, past_k)
    return like(node, y, projected, 3), f"torch.stack([{k}, {v}])"


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    node: OpNode,
    query: Symbol,
    key: Symbol | None = None,
    value: Symbol | None = None,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
    added: Symbol | None = None,
    past_k: Symbol | None = None,
    past_v: Symbol | None = None,
) -> tuple[Symbol, ...]:
    if not key or not value:
        node.refuse("with packed inputs")
    q, k, v = query, key, value
    if bias:
        biases = node.unpack(f"{bias}.tensor_split([{q}.shape[2], 2 * {q}.shape[2]])", 3)
        pairs = zip((q, k, v), biases, strict=True)
        q, k, v = (x if x.rank == 4 else node.let(f"{x} + {own}") for x, own in pairs)
    # Keys and values of rank 4 come from a cache, with their bias and their heads.
    q, k, v = (x if x.rank == 4 else split_heads(node, x, node["num_heads"]) for x in (q, k, v))
    k, v = extend_cache(node, past_k, k), extend_cache(node, past_v, v)
    return like(node, _attend(node, q, k, v, mask, added, past_k), query, 3), k, v


def _attend(
    node: OpNode,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    mask: Symbol | None,
    added: Symbol | None,
    past_k: Symbol | Code | None,
) -> str:
    terms = [f"{added}"] if added else []
    if mask:
        if mask.rank == 4:
            node.refuse("with a mask of rank 4")
        terms.append(node.call(padding_bias, mask, k, node.get("mask_filter_value", -10000.0)))
    if node.get("unidirectional"):
        start = Code(f"{past_k}.shape[2]") if past_k else 0
        terms.append(node.call(attention_bias, q, k, None, ahead=0, start=start))
    options = non_default(
        attn_mask=(node.let(" + ".join(terms), "bias") if terms else None, None),
        scale=(node.get("scale", 0), 0),
    )
    return merge_heads(node.let(node.call("F.scaled_dot_product_attention", q, k, v, **options)))


def padding_bias(mask: torch.Tensor, k: torch.Tensor, fill: float) -> torch.Tensor:
    """`fill` for each padded key. A mask of rank 1 holds the ends, and perhaps then the starts."""
    batch, keys = len(k), torch.arange(k.shape[2], device=k.device)
    if mask.ndim == 1:
        starts = mask[batch:, None] if len(mask) == 2 * batch else 0
        mask = (keys >= starts) & (keys < mask[:batch, None])
    fill = max(fill, torch.finfo(k.dtype).min)
    return (mask.reshape(len(mask), 1, -1, mask.shape[-1]) <= 0).to(k.dtype) * fill


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_by_position(
    node: OpNode, x: Symbol, positions: Symbol, cos: Symbol, sin: Symbol
) -> Symbol:
    _refuse_any(node, "is_packed_batching")
    rows = node.let(node.call(token_positions, positions, Code(f"{x}.shape[-2]")), "positions")
    angles = Code(f"{cos}[{rows}]"), Code(f"{sin}[{rows}]")
    return like(node, node.call(rotate_pairs, x, *angles, **rotary_options(node)), x, x.rank)


def token_positions(positions: torch.Tensor, tokens: int) -> torch.Tensor:
    """A position for each token. A single number is that of the first."""
    if positions.numel() > 1:
        return positions
    return positions.reshape(1, 1) + torch.arange(tokens, device=positions.device)


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    node: OpNode,
    query: Symbol,
    key: Symbol | None,
    value: Symbol | None,
    past_k: Symbol | None,
    past_v: Symbol | None,
    last: Symbol,
    total: Symbol,
    cos: Symbol | None = None,
    sin: Symbol | None = None,
    positions: Symbol | None = None,
    added: Symbol | None = None,
) -> tuple[Symbol, ...]:
    _refuse_any(node, "sliding_window_cache", "kv_cache_bit_width")
    if node.get("smooth_softmax") == 1 or not node.get("causal", 1):
        node.refuse("with smooth_softmax, or not causal")
    heads = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if key and value:
        q, k, v = (
            split_heads(node, *pair) for pair in zip((query, key, value), heads, strict=True)
        )
    else:
        q, k, v = node.unpack(
            node.call(f"{split_heads(node, query, sum(heads))}.split", heads, 1), 3
        )
    # A first prompt is padded at its end, and so starts at 0 whatever its length.
    start = node.let(f"({last}.reshape(-1, 1) + 1 - {q}.shape[2]).clamp(min=0)", "start")
    places = node.let(f"{start} + torch.arange({q}.shape[2], device={q}.device)", "places")
    if node.get("do_rotary"):
        angles = [Code(f"{table}[{positions or places}]") for table in (cos, sin)]
        interleaved = bool(node.get("rotary_interleaved"))
        q, k = (node.let(node.call(rotate_pairs, x, *angles, interleaved)) for x in (q, k))
    k = node.let(node.call(write_cache, past_k, k, places, total.item()), "present")
    v = node.let(node.call(write_cache, past_v, v, places, total.item()), "present")
    window = node.get("local_window_size", -1)
    options = non_default(
        window=(max(window, 0), 0),
        scale=(node.get("scale", 0), 0),
        softcap=(node.get("softcap", 0), 0),
    )
    y = node.let(node.call(attend_to_cache, q, k, v, added, start, last, **options))
    return like(node, merge_heads(y), query, 3), k, v


def write_cache(
    past: torch.Tensor | None, new: torch.Tensor, places: torch.Tensor, total: int
) -> torch.Tensor:
    """The cache, grown to `total` tokens, with the new ones at their places and zeros after."""
    past = new[:, :, :0] if past is None else past
    cache = F.pad(past, (0, 0, 0, max(total - past.shape[2], 0)))
    index = places[:, None, :, None]
    is_old = torch.arange(cache.shape[2], device=new.device)[:, None] < index[:, :, :1]
    return cache.where(is_old, 0).scatter(2, index.expand_as(new), new)


def attend_to_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    added: torch.Tensor | None,
    start: torch.Tensor,
    last: torch.Tensor,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0,
) -> torch.Tensor:
    """Causal attention of queries from `start` on, to the keys up to `last` in their window."""
    bias = attention_bias(q, k, added, window - 1 if window else None, 0, start.view(-1, 1, 1, 1))
    is_padding = torch.arange(k.shape[2], device=k.device) > last.reshape(-1, 1, 1, 1)
    bias = bias.masked_fill(is_padding, -torch.inf)
    if softcap:
        return attend(q, k, v, bias, scale, softcap)[0]
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)


def _refuse_any(node: OpNode, *attributes: str) -> None:
    for attribute in attributes:
        if node.get(attribute):
            node.refuse(f"with {attribute}")
