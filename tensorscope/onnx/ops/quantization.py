"""To and from quantized numbers."""

import onnx_ir as ir
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.casts import cast_to


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    node: OpNode, x: Symbol, scale: Symbol, zero: Symbol | None = None
) -> str | Symbol:
    target = zero.onnx_dtype if zero else ir.DataType(node.get("output_dtype") or ir.DataType.UINT8)
    if target is None:
        node.refuse("with a zero point of unknown type")
    ratio = f"{x} / {_spread(node, scale, x)}"
    if node.get("precision") or x.dtype != scale.dtype:
        asked = node.get("precision")
        dtype = node.dtype(asked) if asked else scale.dtype
        if dtype in (None, torch.int32, torch.float8_e8m0fnu):
            dtype = torch.float32
        ratio = f"{x}.to({dtype}) / {_spread(node, scale, x)}.to({dtype})"
    if target.is_floating_point():
        shifted = f"{ratio} + {_spread(node, zero, x)}.float()" if zero else ratio
        return cast_to(node, node.let(shifted), target)
    origin = _spread(node, zero, x) if zero else f"{x}.new_zeros((), dtype={node.dtype(target)})"
    bits = [target.bitwidth] if target.bitwidth < 8 else []
    return node.call(round_to_integers, Code(ratio), Code(origin), *bits)


def round_to_integers(x: torch.Tensor, zero: torch.Tensor, bits: int | None = None) -> torch.Tensor:
    """Round, add the zero point, and saturate to its dtype, or to fewer `bits`."""
    count = 2 ** (bits or 8 * zero.element_size())
    low = -count // 2 if zero.is_signed() else 0
    return (x.float().round() + zero.float()).clamp(low, low + count - 1).to(zero.dtype)


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(node: OpNode, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> str:
    asked = node.get("output_dtype")
    dtype = node.dtype(asked) if asked else scale.dtype
    y = f"{x}.float()"
    if zero and zero.const != 0:
        y = f"({y} - {_spread(node, zero, x)}.float())"
    if dtype == scale.dtype == torch.float32:
        return f"{y} * {_spread(node, scale, x)}"
    return f"({y} * {_spread(node, scale, x)}.float()).to({dtype or f'{scale}.dtype'})"


def _spread(node: OpNode, parameter: Symbol, x: Symbol) -> Code:
    """A scale or a zero point in a shape that broadcasts against `x`."""
    if parameter.rank == 0:
        return literal(parameter)
    block = [node["block_size"]] if node.get("block_size") else []
    return node.call(along_axis, parameter, x, node.get("axis", 1), *block)


def along_axis(values: torch.Tensor, x: torch.Tensor, axis: int, block: int = 0) -> torch.Tensor:
    """Line up a value per tensor, per slice or per block of `axis` with the elements of `x`."""
    if values.numel() == 1:
        return values.reshape(())
    if block:
        return values.index_select(axis, torch.arange(x.shape[axis], device=x.device) // block)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(node: OpNode, x: Symbol) -> tuple[Symbol, ...]:
    return node.unpack(node.call(quantize_dynamically, x), 3)


def quantize_dynamically(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`x` as uint8 over its own range, which takes in 0, with the scale and the zero point."""
    low, high = (x.amin(), x.amax()) if x.numel() else x.new_zeros(2)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).round().clamp(0, 255)
    return ((x / scale).round() + zero).clamp(0, 255).byte(), scale, zero.byte()
