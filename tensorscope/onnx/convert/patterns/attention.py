"""softmax(query @ key * scale + mask) @ value as one call, which never holds all the scores."""

import math

import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.convert.patterns.context import PatternContext, both_orders, is_close
from tensorscope.onnx.convert.state_tensors import content
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.reader.weights import to_torch

ATTEND = "F.scaled_dot_product_attention"
_MAX_SOURCES = 256


def attention(context: PatternContext, probs: Symbol, value: Symbol) -> str | None:
    """For the batches of heads that torch has a fast kernel for."""
    raw = _before_nan_guard(context, probs)
    softmax = context.node.maker(raw, "Softmax")
    if not softmax or softmax.attributes["axis"] not in (-1, 3) or probs not in context.unshared:
        return None
    total = softmax.inputs[0]
    assert total is not None
    for scores, *mask in [(total,), *both_orders(context.operands(total, "Add"))]:
        product, scale = _unscaled(context, scores)
        factors = [_unscaled(context, x) for x in context.operands(product, "MatMul")]
        if not factors or not all(_fits(x, scores) for x in mask):
            continue
        (query, by_query), (flipped, by_key) = factors
        if not all(x.rank == 4 and x.is_floating for x in (query, flipped, value)):
            return None
        scale, width = scale * by_query * by_key, query.size(-1)
        is_usual = width and math.isclose(scale, width**-0.5, rel_tol=5e-7)
        options = {} if is_usual else {"scale": float(f"{scale:.8g}")}
        result = context.node.call(ATTEND, query, _key(context, flipped), value, *mask, **options)
        if mask and raw is probs and _may_hide_a_row(context, mask[0]):
            return context.node.call(nan_if_all_masked, result, mask[0])
        return result
    return None


def nan_if_all_masked(attended: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A softmax gives NaN for a row that is all -inf, where torch's attention gives zeros."""
    return attended.masked_fill(mask.isneginf().all(-1, keepdim=True), torch.nan)


def _may_hide_a_row(context: PatternContext, mask: Symbol) -> bool:
    """False if the mask has no such row, or is made from finite numbers alone."""
    if mask.tensor is not None:
        return bool(content(mask).isneginf().all(-1).any())
    waiting, seen = [mask], {mask}
    while waiting:
        if (value := waiting.pop()).tensor is not None:
            if content(value).float().isinf().any():
                return True
            continue
        maker = context.builder.makers.get(value)
        if maker is None or maker.op_type == "Log" or len(seen) > _MAX_SOURCES:
            return True
        if (fill := maker.attributes.get("value")) is not None and _is_infinite(fill):
            return True
        sources = {x for x in maker.inputs if x and (x.is_floating or not x.dtype)} - seen
        waiting += sources
        seen |= sources
    return False


def _is_infinite(fill: float | ir.TensorProtocol) -> bool:
    return math.isinf(fill) if isinstance(fill, int | float) else bool(to_torch(fill).isinf().any())


def _before_nan_guard(context: PatternContext, probs: Symbol) -> Symbol:
    """Exporters write the function's zeros for a row that is all masked as a Where."""
    match context.operands(probs, "Where"):
        case [test, zero, raw] if context.operands(test, "IsNaN") == [raw] and is_close(zero, 0):
            return raw
    return probs


def _unscaled(context: PatternContext, x: Symbol) -> tuple[Symbol, float]:
    for source, factor in both_orders(context.operands(x, "Mul")):
        if factor.is_number and 0 < factor.const < math.inf:
            return source, factor.const
    match context.operands(x, "Div"):
        case [source, divisor] if divisor.is_number and 0 < divisor.const < math.inf:
            return source, 1 / divisor.const
    return x, 1


def _fits(mask: Symbol, scores: Symbol) -> bool:
    """The mask is broadcast to the scores, and never the other way."""
    if mask.rank not in (2, 3, 4) or mask.dtype != scores.dtype:
        return False
    return all(scores.size(axis) != 1 or mask.size(axis) == 1 for axis in range(-mask.rank, 0))


def _key(context: PatternContext, flipped: Symbol) -> Symbol | Code:
    """The key before its last two axes were swapped."""
    transpose = context.node.maker(flipped, "Transpose")
    if (
        transpose
        and (key := transpose.inputs[0])
        and len(order := transpose.attributes.get("perm", ())) == 4
    ):
        order = [*order[:2], order[3], order[2]]
        if order == [0, 2, 1, 3]:
            return Code(f"{key}.transpose(1, 2)")
        return key if order == [0, 1, 2, 3] else context.node.call(f"{key}.permute", *order)
    return _transposed_as_matrices(context, flipped) or Code(f"{flipped}.mT")


def _transposed_as_matrices(context: PatternContext, flipped: Symbol) -> Symbol | None:
    """Torch's dynamo exporter merges the batch and the heads for the swap."""
    transpose = context.node.maker(
        next(iter(context.operands(flipped, "Reshape")), None), "Transpose"
    )
    if (
        not transpose
        or transpose.attributes.get("perm") != [0, 2, 1]
        or not context.facts.exact_dim_names
    ):
        return None
    matrices = transpose.inputs[0]
    key = next(iter(context.operands(matrices, "Reshape")), None)
    if not key or not key.dims or key.dims.has_unknown_dim() or key.rank != 4:
        return None
    batch, heads, length, width = key.dims
    is_whole = (
        matrices and matrices.size(-1) == width and list(matrices.dims or ())[1:2] == [length]
    )
    return key if is_whole and list(flipped.dims or ()) == [batch, heads, width, length] else None
