"""The fused operators that onnxruntime's optimizer writes."""

import onnx_ir as ir

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.convolutions import conv
from tensorscope.onnx.ops.recurrent import ACTIVATIONS, named_activation

MICROSOFT = "com.microsoft"


def like(node: OpNode, expression: str, model: Symbol, rank: int | None = None) -> Symbol:
    """A result of the same type as `model`. No schema tells this, and later nodes may need it."""
    result = node.let(expression)
    result.type, result.dims = model.type, ir.Shape([None] * rank) if rank else None
    return result


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def fused_gelu(node: OpNode, x: Symbol, bias: Symbol | None = None) -> Symbol:
    options = {"approximate": "tanh"} if node.op_type == "FastGelu" else {}
    y = node.call("F.gelu", Code(f"{x} + {bias}") if bias else x, **options)
    return like(node, y, x, x.rank)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: OpNode, x: Symbol) -> Symbol:
    alpha = node.get("alpha", 1.702)
    y = f"F.silu({x})" if alpha == 1 else f"{x} * torch.sigmoid({x} * {literal(alpha)})"
    return like(node, y, x, x.rank)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: OpNode, a: Symbol, b: Symbol) -> Symbol:
    return like(node, _product(node, a, b), a)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: OpNode, a: Symbol, b: Symbol, c: Symbol | None = None) -> Symbol:
    y = _product(node, a, b) + (f" + {_scaled(f'{c}', node.get('beta', 1))}" if c else "")
    given = [node.get(f"activation_{name}") for name in ("alpha", "beta")]
    return like(node, _activate(node, y, given), a, 2)


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: OpNode,
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    residual: Symbol | None = None,
) -> Symbol:
    y = conv(node, x, weight, bias) + (f" + {residual}" if residual else "")
    return like(node, _activate(node, y, node.get("activation_params", [])), x, weight.rank)


def _product(node: OpNode, a: Symbol, b: Symbol) -> str:
    left, right = (
        f"{x}"
        + ".movedim(0, -2)" * bool(node.get(f"transBatch{side}"))
        + ".mT" * bool(node.get(f"trans{side}") and x.rank != 1)
        for side, x in (("A", a), ("B", b))
    )
    return _scaled(f"{left} @ {right}", node.get("alpha", 1))


def _scaled(term: str, factor: float) -> str:
    return term if factor == 1 else f"{term} * {literal(factor)}"


def _activate(node: OpNode, y: str, given: list[float | None]) -> str:
    name = node.get("activation", "").lower()
    if name in ("relu", "tanh", "sigmoid"):
        return f"torch.{name}({y})"
    if name == "clip":
        return node.call("torch.clamp", Code(y), *given)
    if name and name not in ACTIVATIONS:
        node.refuse(f"with activation {node['activation']!r}")
    pairs = zip([*given, None, None], ACTIVATIONS.get(name, ()), strict=False)
    parameters = [default if value is None else value for value, default in pairs]
    return f"{node.call(named_activation, name, *parameters)}({y})" if name else y


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    node: OpNode,
    x: Symbol,
    skip: Symbol,
    scale: Symbol,
    shift: Symbol | None = None,
    bias: Symbol | None = None,
) -> tuple[Symbol | None, ...]:
    return _skip_norm(node, "F.layer_norm", [x, skip, bias], scale, *filter(None, [shift]))


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    node: OpNode, x: Symbol, skip: Symbol, scale: Symbol, bias: Symbol | None = None
) -> tuple[Symbol | None, ...]:
    return _skip_norm(node, "F.rms_norm", [x, skip, bias], scale)


def _skip_norm(
    node: OpNode, function: str, terms: list[Symbol | None], scale: Symbol, *shift: Symbol
) -> tuple[Symbol | None, ...]:
    """The result, then a mean and a deviation that are only for training, and then the sum."""
    rank = terms[0].rank if terms[0] else None
    total = like(node, " + ".join(f"{term}" for term in terms if term), scale, rank)
    return (
        like(node, _normalize(node, function, total, scale, *shift), scale, rank),
        None,
        None,
        total,
    )


def _normalize(node: OpNode, function: str, x: Symbol, scale: Symbol, *shift: Symbol) -> str:
    shape = scale.shape if scale.shape and all(scale.shape) else Code(f"{scale}.shape")
    return node.call(function, x, shape, scale, *shift, eps=node.get("epsilon", 1e-12))


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    node: OpNode,
    ids: Symbol,
    segments: Symbol | None,
    word_table: Symbol,
    position_table: Symbol,
    segment_table: Symbol | None,
    scale: Symbol,
    shift: Symbol,
    mask: Symbol | None = None,
    positions: Symbol | None = None,
) -> tuple[Symbol | str, ...]:
    terms = [f"F.embedding({ids}, {word_table})", f"{position_table}[: {ids}.shape[1]]"]
    if positions:
        terms[1] = f"F.embedding({positions}, {position_table})"
    if segments:
        terms.append(f"F.embedding({segments}, {segment_table})")
    total = like(node, " + ".join(terms), scale, 3)
    y = like(node, _normalize(node, "F.layer_norm", total, scale, shift), scale, 3)
    lengths = f"({mask} == 1).sum(1).int()" if mask else f"torch.zeros_like({ids}[:, 0])"
    return y, lengths, total
