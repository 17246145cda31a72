"""Quantized operators, the standard's and onnxruntime's."""

import numpy as np
import pytest

from tests.onnx.ops.draws import MICROSOFT, layer, seeded, window
from tests.onnx.ops.forms import agree, agree_with_reference, gives, ints
from tests.onnx.oracle import floats

GGUF = {
    "q4_0": 18,
    "q4_1": 20,
    "q5_0": 22,
    "q5_1": 24,
    "q8_0": 34,
    "q8_1": 36,
    "iq4_nl": 18,
    "mxfp4": 17,
}


def quantized(draw, *shape, dtype=np.uint8, each=()):
    return draw.codes(dtype, *shape), draw.scales(*each), draw.codes(dtype, *each)


@seeded(12)
def test_there_and_back(draw):
    dtype = draw(np.uint8, np.int8, np.int16, np.uint16)
    each, options = draw(
        ((), {}), ((1,), {}), ((5,), {}), ((4,), {"axis": -1}), ((2, 3, 4), {"block_size": 2})
    )
    codes, scale, zero = quantized(draw, 2, 5, 4, dtype=dtype, each=each)
    draw.agree("QuantizeLinear", draw.floats(2, 5, 4) * 3, scale, draw(None, zero), **options)
    draw.agree("DequantizeLinear", codes, scale, draw(None, zero), **options)


@pytest.mark.parametrize("x", [floats(50), floats(50) ** 2, -(floats(50) ** 2), floats(3) * 0])
def test_dynamic_quantization(x):
    agree("DynamicQuantizeLinear", x, outputs=3)


def test_integer_products_are_exact_beyond_float32():
    a = np.full((1, 2001), 255, np.uint8)
    gives([np.int32([[2001 * 255 * 255]])], "MatMulInteger", a, a.T)
    gives([np.int32([[[2001 * 255 * 255]]])], "ConvInteger", a[None], a[None], kernel_shape=[2001])


@seeded(8)
def test_products(draw):
    a, a_scale, a_zero = quantized(draw, 2, 3, 8)
    b, b_scale, b_zero = quantized(draw, 8, 5, dtype=draw(np.uint8, np.int8), each=draw((), (5,)))
    result, bias = (np.float32(0.07), np.uint8(120)), draw(None, draw.floats(5))
    draw.agree("MatMulInteger", a, b, a_zero, b_zero)
    draw.agree("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, *result)
    draw.agree("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, bias, **MICROSOFT)
    draw.agree("DynamicQuantizeMatMul", draw.floats(2, 3, 8), b, b_scale, b_zero, bias, **MICROSOFT)
    inputs = (
        a[0],
        a_scale,
        a_zero,
        b.T,
        b_scale,
        b_zero,
        draw(None, np.int32(draw.ints(-99, 99, 5))),
    )
    draw.agree("QGemm", *inputs, *draw((), result), transB=1, alpha=0.5, **MICROSOFT)


@seeded(10)
def test_convolutions(draw):
    sizes, attributes = window(draw)
    x, x_scale, x_zero = quantized(draw, 2, 4, *sizes)
    w, _, w_zero = quantized(draw, 6, 2, *attributes["kernel_shape"])
    draw.agree("ConvInteger", x, w, x_zero, w_zero, group=2, **attributes)
    inputs = x, x_scale, x_zero, w, draw.scales(*draw((), (6,))), w_zero
    bias = draw(None, np.int32(draw.ints(-999, 999, 6)))
    draw.agree("QLinearConv", *inputs, np.float32(0.17), np.uint8(9), bias, group=2, **attributes)


@seeded(4)
def test_operators_between_a_dequantization_and_a_quantization(draw):
    dtype, last = draw(np.uint8, np.int8), {"channels_last": draw(0, 1)}
    x, other = (quantized(draw, 2, 3, 4, 5, dtype=dtype) for _ in range(2))
    result = draw.scales(), draw.codes(dtype)
    for op_type in "QLinearAdd", "QLinearMul":
        draw.agree(op_type, *x, *other, *result, **MICROSOFT)
    for op_type, attributes in {
        "QLinearSigmoid": {},
        "QLinearLeakyRelu": {"alpha": 0.2},
        "QLinearGlobalAveragePool": last,
        "QLinearAveragePool": {"kernel_shape": [2, 3], "pads": [0, 1, 1, 1]} | last,
    }.items():
        draw.agree(op_type, *x, *result, **attributes, **MICROSOFT)
    draw.agree("QLinearConcat", *result, *x, *other, axis=1, **MICROSOFT)


@seeded(4)
def test_dynamically_quantized_lstm(draw):
    (x, w, r, *others), attributes = layer(draw, "LSTM")
    each = draw((len(w),), (len(w), 12))
    w, r = (draw.codes(np.int8, *weight.swapaxes(1, 2).shape) for weight in (w, r))
    parameters = [draw.scales(*each), np.zeros(each, np.int8)] * 2
    inputs = x, w, r, *others, None, *parameters
    draw.agree("DynamicQuantizeLSTM", *inputs, atol=1e-4, **attributes, **MICROSOFT)


@seeded(8)
def test_weights_in_blocks(draw):
    bits, blocks = draw(4, 4, 8), 3
    codes, scales = draw.codes(np.uint8, 5, blocks, 2 * bits) * 2 + 1, draw.scales(5, blocks)
    zeros = draw(None, draw.codes(np.uint8, 5, -(-blocks * bits // 8)))
    options = {"bits": bits, "block_size": 16} | MICROSOFT
    inputs = draw.floats(2, 40), codes, scales, zeros, None, draw(None, draw.floats(5))
    draw.agree("MatMulNBits", *inputs, K=40, N=5, atol=1e-4, **options)
    inputs = codes.reshape(5, -1), ints(4, 0, -2, 1).reshape(2, 2), scales, zeros
    draw.agree("GatherBlockQuantized", *inputs, ranked=True, **options)


@pytest.mark.parametrize(("name", "size"), GGUF.items())
def test_gguf_blocks(name, size):
    blocks = np.random.default_rng(size).integers(0, 256, (4, size), np.uint8)
    blocks[:, :4] &= 0b10111111  # finite scales
    agree_with_reference(
        "DequantizePacked", blocks.ravel(), format=f"gguf:{name}", shape=[2, 64], opset=29
    )
