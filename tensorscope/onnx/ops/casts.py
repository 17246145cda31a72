"""Changes of dtype. A type under 8 bits is held in a wider one, which has each of its values."""

import onnx_ir as ir
import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol

_T = ir.DataType
_SMALL_FLOATS = {  # the bits after the point, the least normal exponent and the largest value
    _T.FLOAT4E2M1: (1, 0, 6.0),
    _T.FLOAT6E2M3: (3, 0, 7.5),
    _T.FLOAT6E3M2: (2, -2, 28.0),
}


@operator("Cast")
def cast(node: OpNode, x: Symbol) -> str | Symbol:
    node.dtype(node["to"])
    return cast_to(node, x, _T(node["to"]))


@operator("CastLike")
def cast_like(node: OpNode, x: Symbol, like: Symbol) -> str | Symbol:
    return cast_to(node, x, like.onnx_dtype) if like.onnx_dtype else f"{x}.to({like}.dtype)"


def cast_to(node: OpNode, x: Symbol, target: ir.DataType) -> str | Symbol:
    """The cast that `node` describes by its `saturate` and `round_mode` attributes."""
    dtype, saturate = node.dtype(target), bool(node.get("saturate", 1))
    if x.onnx_dtype == target:
        return x
    if target in _SMALL_FLOATS:
        return node.call(to_small_float, x, *_SMALL_FLOATS[target])
    if target.bitwidth < 8 and not dtype.is_floating_point:
        return node.call(to_small_int, x, target.bitwidth, dtype)
    if target == _T.FLOAT8E8M0:
        if (rounding := node.get("round_mode", "up")) not in ("up", "nearest", "down"):
            node.refuse(f"with round_mode {rounding!r}")
        return node.call(to_power_of_two, x, rounding, saturate=saturate)
    if dtype.is_floating_point and dtype.itemsize == 1:
        if node.opset < 24 and target.name.endswith("FNUZ"):  # infinities did not saturate yet
            x = node.let(f"{x}.float().nan_to_num(math.nan, math.nan, math.nan)", "finite")
        return node.call(to_float8, x, dtype, saturate=saturate)
    return f"{x}.to({dtype})"


def to_float8(x: torch.Tensor, dtype: torch.dtype, saturate: bool) -> torch.Tensor:
    """Round to 8 bits. What is too large becomes the largest value, or else inf or NaN."""
    x, largest = x.float(), torch.finfo(dtype).max
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    if dtype == torch.float8_e4m3fn:  # torch saturates this one; 464 still rounds down to 448
        x = x.masked_fill(x.abs() > 464, torch.nan)
    return x.to(dtype)


def to_small_float(x: torch.Tensor, bits: int, least_exponent: int, largest: float) -> torch.Tensor:
    """Round to a float that has `bits` after the point and neither inf nor NaN."""
    x = x.float().nan_to_num(0.0).clamp(-largest, largest)
    spacing = torch.exp2((x.detach().frexp().exponent - 1).clamp(min=least_exponent) - bits)
    return (x / spacing).round() * spacing


def to_small_int(x: torch.Tensor, bits: int, dtype: torch.dtype) -> torch.Tensor:
    """Keep an integer's lowest `bits`. A float that does not fit becomes 0."""
    whole = x.long()
    small = (whole << (8 - bits)).to(dtype) >> (8 - bits)
    return torch.where(small == whole, small, 0) if x.is_floating_point() else small


def to_power_of_two(x: torch.Tensor, rounding: str, saturate: bool) -> torch.Tensor:
    """Round to float8_e8m0. What is out of its range becomes the nearest end, or else NaN."""
    size = x.double().abs()
    inside = size.clamp(2.0**-127, 2.0**127)
    fraction, exponent = inside.frexp()
    if rounding != "down":
        exponent = exponent + (fraction > 0.5 if rounding == "up" else fraction >= 0.75)
    is_nan = size.isnan() if saturate else size != inside
    return torch.where(is_nan, 255, exponent + 126).to(torch.uint8).view(torch.float8_e8m0fnu)


@operator("BitCast")
def bit_cast(node: OpNode, x: Symbol) -> str:
    dtype, target, source = node.dtype(node["to"]), _T(node["to"]), x.onnx_dtype
    if source and source.bitwidth != target.bitwidth:
        node.refuse("between types of different widths")
    if target.bitwidth >= 8:
        return f"{x}.view({dtype})"
    if x.is_floating or dtype.is_floating_point:
        node.refuse("on a float of under 8 bits")
    return node.call(to_small_int, x, target.bitwidth, dtype)
