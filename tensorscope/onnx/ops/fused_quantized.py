"""The operators that onnxruntime's quantizers write."""

from typing import Any

import torch
import torch.nn.functional as F

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.fused import MICROSOFT, like
from tensorscope.onnx.ops.pooling import average_pool
from tensorscope.onnx.ops.quantization import quantize_dynamically, round_to_integers
from tensorscope.onnx.ops.quantized import integer_matmul
from tensorscope.onnx.ops.recurrent import read_variants, recur_by_steps


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    node: OpNode,
    a: Symbol,
    b: Symbol,
    a_scale: Symbol,
    b_scale: Symbol,
    a_zero: Symbol | None = None,
    b_zero: Symbol | None = None,
    bias: Symbol | None = None,
) -> Symbol:
    y = f"{node.call(integer_matmul, a, b, a_zero, b_zero)}.float() * ({a_scale} * {b_scale})"
    y = y if b_scale.dtype == torch.float32 else f"({y}).to({b_scale}.dtype)"
    return like(node, f"{y} + {bias}" if bias else y, b_scale, a.rank if b.rank == 2 else None)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    node: OpNode,
    x: Symbol,
    b: Symbol,
    b_scale: Symbol,
    b_zero: Symbol | None = None,
    bias: Symbol | None = None,
) -> Symbol:
    a, a_scale, a_zero = node.unpack(node.call(quantize_dynamically, x), 3)
    a.dims = x.dims
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(node: OpNode, x: Symbol, *inputs: Symbol | None) -> tuple[Symbol, ...]:
    if len(inputs) != 11:
        node.refuse(f"with {len(inputs) + 1} inputs")
    w, r, bias, lengths, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = inputs
    activations, options = read_variants(node, "LSTM", lengths, peepholes)
    weights = [(w, w_scale, w_zero), (r, r_scale, r_zero)]
    return node.unpack(
        node.call(quantized_lstm, x, weights, bias, [h, c], activations, **options), 3
    )


def quantized_lstm(
    x: torch.Tensor,
    weights: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]],
    *args: Any,
    **variants: Any,
) -> tuple[torch.Tensor, ...]:
    """An LSTM with quantized weights, which also quantizes what it multiplies them by."""

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        codes, scale, zero = quantize_dynamically(x)
        return F.linear((codes.float() - zero) * scale, weight, bias)

    w, r = (
        (codes.mT.float() - zero.reshape(len(codes), -1, 1)) * scale.reshape(len(codes), -1, 1)
        for codes, scale, zero in weights
    )
    variants["linear"] = linear
    return recur_by_steps("LSTM", x, w, r, *args, **variants)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    node: OpNode,
    x: Symbol,
    codes: Symbol,
    scales: Symbol,
    zeros: Symbol | None = None,
    groups: Symbol | None = None,
    bias: Symbol | None = None,
) -> Symbol:
    if groups or node.get("weight_prepacked"):
        node.refuse("with reordered weights")
    rows = [Code(node.call(f"{v}.reshape", node["N"], -1)) for v in (codes, scales, zeros) if v]
    weight = node.call(dequantize_blocks, *rows, bits=_bits(node), block=node["block_size"])
    y = node.call("F.linear", x, Code(f"{weight}[:, : {node['K']:d}]"), *filter(None, [bias]))
    return like(node, y, x, x.rank)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    node: OpNode, codes: Symbol, indices: Symbol, scales: Symbol, zeros: Symbol | None = None
) -> Symbol:
    if codes.rank != 2 or node.get("gather_axis", 0) % 2 or node.get("quantize_axis", 1) % 2 == 0:
        node.refuse("on other than the rows of a table")
    rows = [Code(f"{table}[{indices}]") for table in (codes, scales, zeros) if table]
    bits = _bits(node)
    if codes.onnx_dtype and codes.onnx_dtype.bitwidth < 8:  # these are held one to a byte already
        rows, bits = rows if zeros else [*rows, Code(f"torch.zeros_like({rows[1]})")], 8
    y = node.call(dequantize_blocks, *rows, bits=bits, block=node.get("block_size", 128))
    return like(node, y, scales, None if indices.rank is None else indices.rank + 1)


def _bits(node: OpNode) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        node.refuse(f"with {bits} bits")
    return int(bits)


def dequantize_blocks(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    *,
    bits: int,
    block: int,
) -> torch.Tensor:
    """Rows of packed codes as numbers, with a scale and a zero point for each block of a row."""
    codes = unpack_codes(codes, bits)
    if zeros is None:
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    zeros = (zeros if zeros.is_floating_point() else unpack_codes(zeros, bits)).to(scales.dtype)
    width, blocks = codes.shape[-1], scales.shape[-1]
    codes = F.pad(codes, (0, blocks * block - width)).unflatten(-1, (blocks, block))
    return ((codes - zeros[..., :blocks, None]) * scales[..., None]).flatten(-2)[..., :width]


def unpack_codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Each byte as several codes, its low bits first."""
    if bits == 8:
        return packed
    codes = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(codes, -1).flatten(-2)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    node: OpNode,
    a: Symbol,
    a_scale: Symbol,
    a_zero: Symbol,
    b: Symbol,
    b_scale: Symbol,
    b_zero: Symbol,
    c: Symbol | None = None,
    scale: Symbol | None = None,
    zero: Symbol | None = None,
) -> str:
    left = Code(f"{a}.T") if node.get("transA") else a
    right = Code(f"{b}.T") if node.get("transB") else b
    sums = node.call(integer_matmul, left, right, a_zero, b_zero) + f" + {c}" * bool(c)
    y = f"({sums}).float() * ({literal(node.get('alpha', 1))} * {a_scale} * {b_scale})"
    return _quantized(node, y, scale, zero, a) if scale else y


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    node: OpNode,
    a: Symbol,
    a_scale: Symbol,
    a_zero: Symbol | None,
    b: Symbol,
    b_scale: Symbol,
    b_zero: Symbol | None,
    scale: Symbol,
    zero: Symbol | None = None,
) -> str:
    sign = "+" if node.op_type == "QLinearAdd" else "*"
    y = f"{_real(node, a, a_scale, a_zero)} {sign} {_real(node, b, b_scale, b_zero)}"
    return _quantized(node, y, scale, zero, a)


@operator(
    "QLinearSigmoid",
    "QLinearLeakyRelu",
    "QLinearSoftmax",
    "QLinearAveragePool",
    "QLinearGlobalAveragePool",
    domain=MICROSOFT,
)
def qlinear_unary(
    node: OpNode,
    codes: Symbol,
    x_scale: Symbol,
    x_zero: Symbol | None,
    scale: Symbol,
    zero: Symbol | None = None,
) -> str:
    x, axis = _real(node, codes, x_scale, x_zero), int(node.get("axis", -1))
    if node.get("channels_last"):
        x = node.let(f"{x}.movedim(-1, 1)")
    match node.op_type:
        case "QLinearSigmoid":
            y = f"{x}.sigmoid()"
        case "QLinearLeakyRelu":
            y = node.call("F.leaky_relu", x, node.get("alpha", 0.01))
        case "QLinearSoftmax" if node["opset"] < 13:
            y = f"{x}.flatten({axis}).softmax(-1).reshape_as({x})"
        case "QLinearSoftmax":
            y = f"{x}.softmax({axis})"
        case "QLinearAveragePool":
            y = average_pool(node, x)
        case _:
            y = f"{x}.mean(tuple(range(2, {x}.ndim)), keepdim=True)"
    y += ".movedim(1, -1)" * bool(node.get("channels_last"))
    return _quantized(node, y, scale, zero, codes)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(node: OpNode, scale: Symbol, zero: Symbol, *triples: Symbol) -> str:
    parts = [_real(node, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _quantized(node, node.call("torch.cat", parts, node["axis"]), scale, zero, zero)


def _real(node: OpNode, codes: Symbol, scale: Symbol, zero: Symbol | None) -> Symbol:
    centered = f"({codes}.float() - {zero})" if zero else codes
    return node.let(f"{centered} * {scale}", "real")


def _quantized(node: OpNode, y: str, scale: Symbol, zero: Symbol | None, model: Symbol) -> str:
    origin = zero or Code(f"{model}.new_zeros(())")
    return node.call(round_to_integers, Code(f"{node.let(y)} / {scale}"), origin)
