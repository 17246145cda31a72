"""Products and convolutions of quantized numbers."""

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.convolutions import convolve
from tensorscope.onnx.ops.quantization import round_to_integers
from tensorscope.onnx.ops.sliding import read_window


@operator("MatMulInteger", since=10)
def matmul_integer(
    node: OpNode, a: Symbol, b: Symbol, a_zero: Symbol | None = None, b_zero: Symbol | None = None
) -> str:
    return f"{node.call(integer_matmul, a, b, a_zero, b_zero)}.long().int()"


def integer_matmul(
    a: torch.Tensor, b: torch.Tensor, a_zero: torch.Tensor | None, b_zero: torch.Tensor | None
) -> torch.Tensor:
    """(a - a_zero) @ (b - b_zero) in float64, where it is exact and every device has a kernel."""
    a, b = a.double(), b.double()
    if a_zero is not None:
        a = a - by_row(a_zero).double()
    return a @ (b if b_zero is None else b - b_zero.double())


def by_row(values: torch.Tensor) -> torch.Tensor:
    """A scale or zero point of a product's left operand, of which a vector goes by row."""
    if values.numel() == 1:
        return values.reshape(())
    return values[:, None] if values.ndim == 1 else values


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    node: OpNode,
    a: Symbol,
    a_scale: Symbol,
    a_zero: Symbol,
    b: Symbol,
    b_scale: Symbol,
    b_zero: Symbol,
    scale: Symbol,
    zero: Symbol,
) -> str:
    if zero.dtype and zero.dtype.is_floating_point:
        node.refuse("to float8")
    sums = node.let(node.call(integer_matmul, a, b, a_zero, b_zero), "sums")
    factor = f"{node.call(by_row, a_scale)}.float() * {b_scale}.float() / {scale}.float()"
    return node.call(round_to_integers, Code(f"{sums}.float() * ({factor})"), zero)


@operator("ConvInteger", since=10)
def conv_integer(
    node: OpNode, x: Symbol, w: Symbol, x_zero: Symbol | None = None, w_zero: Symbol | None = None
) -> str:
    return f"{_integer_conv(node, x, w, x_zero, w_zero, None)}.long().int()"


@operator("QLinearConv", since=10)
def qlinear_conv(
    node: OpNode,
    x: Symbol,
    x_scale: Symbol,
    x_zero: Symbol,
    w: Symbol,
    w_scale: Symbol,
    w_zero: Symbol,
    scale: Symbol,
    zero: Symbol,
    bias: Symbol | None = None,
) -> str:
    sums = node.let(_integer_conv(node, x, w, x_zero, w_zero, bias), "sums")
    ones = [1] * read_window(node, x, w).rank
    factor = node.call(f"({x_scale} * {w_scale} / {scale}).reshape", -1, *ones)
    return node.call(round_to_integers, Code(f"{sums}.float() * {factor}"), zero)


def _integer_conv(
    node: OpNode,
    x: Symbol,
    w: Symbol,
    x_zero: Symbol | None,
    w_zero: Symbol | None,
    bias: Symbol | None,
) -> str:
    """In float64, like `integer_matmul`. Rounded, since a device may convolve by FFT."""
    window = read_window(node, x, w)
    image = f"{x}.double() - {x_zero}" if x_zero else f"{x}.double()"
    kernel = f"{w}.double()"
    if w_zero:
        kernel += f" - {node.call(f'{w_zero}.reshape', -1, *[1] * (window.rank + 1))}"
    offset = Code(f"{bias}.double()") if bias else None
    return f"{convolve(node, window, Code(image), Code(kernel), offset)}.round()"
