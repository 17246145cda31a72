"""Convolutions, pools and norms."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tensorscope.errors import UnsupportedError
from tests.onnx.ops.draws import seeded, window
from tests.onnx.ops.forms import agree, agree_with_reference, gives, ints, written
from tests.onnx.oracle import floats


@seeded(24)
def test_conv(draw):
    (sizes, attributes), groups = window(draw), draw(1, 2)
    kernel = draw(attributes.get, attributes.pop)("kernel_shape")
    inputs = draw.floats(2, 4, *sizes), draw.floats(6, 4 // groups, *kernel)
    bias = draw(None, draw.floats(6))
    draw.agree(
        "Conv", *inputs, bias, group=groups, opset=draw(7, 11, 22), ranked=True, **attributes
    )


@seeded(24)
def test_conv_transpose(draw):
    (sizes, attributes), groups = window(draw), draw(1, 2)
    kernel = attributes["kernel_shape"]
    strides = np.array(attributes.get("strides", [1] * len(sizes)))
    attributes |= draw.some(output_padding=draw.ints(0, strides - 1, len(sizes)))
    if draw(0, 0, 1):
        full = (np.array(sizes) - 1) * strides + kernel
        attributes["output_shape"] = (full - draw.ints(0, 3, len(sizes))).tolist()
    inputs = draw.floats(2, 4, *sizes), draw.floats(4, 3, *kernel)
    bias = draw(None, draw.floats(3 * groups))
    draw.agree("ConvTranspose", *inputs, bias, group=groups, opset=draw(7, 11, 22), **attributes)


@seeded(6)
def test_deform_conv(draw):
    groups, shared, stride = draw(1, 2), draw(1, 2), draw(1, 2)
    x, weight = draw.floats(2, 4, 6, 7), draw.floats(6, 4 // groups, 2, 3)
    outputs = 5 // stride + 1, 5 // stride + 1
    offset, mask = draw.floats(2, shared * 12, *outputs), draw.floats(2, shared * 6, *outputs)
    attributes = {"strides": [stride] * 2, "pads": [2, 0, 0, 1], "dilations": [2, 1]}
    inputs = x, weight, offset, draw(None, draw.floats(6)), draw(None, mask)
    draw.agree("DeformConv", *inputs, group=groups, offset_group=shared, **attributes)


@seeded(8)
def test_col2im(draw):
    sizes, attributes = window(draw, auto=False)
    kernel, rank = np.array(attributes.pop("kernel_shape")), len(sizes)
    padded = sizes + np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank)).sum(0)
    blocks = (padded - (kernel - 1) * attributes.get("dilations", 1) - 1) // attributes.get(
        "strides", 1
    ) + 1
    attributes.setdefault("strides", [1] * rank)
    x = draw.floats(2, 3 * kernel.prod(), blocks.prod())
    draw.agree("Col2Im", x, ints(*sizes), kernel, reference=True, **attributes)


def pool_window(draw, **options):
    sizes, attributes = window(draw, **options)
    if "auto_pad" in attributes:  # onnxruntime fails where the stride passes the kernel
        attributes["strides"] = np.minimum(attributes["kernel_shape"], draw(1, 2, 3)).tolist()
    return sizes, attributes


@seeded(30)
def test_max_pool(draw):
    sizes, attributes = pool_window(draw)
    x = draw(
        draw.floats(2, 2, *sizes), draw.floats(2, 2, *sizes), draw.codes(np.int8, 2, 2, *sizes)
    )
    attributes |= draw.some(ceil_mode=1, storage_order=1)
    draw.agree("MaxPool", x, outputs=draw(1, 1, 2), opset=draw(12, 22), **attributes)


@seeded(30)
def test_average_and_lp_pools(draw):
    op_type, opset = draw(("AveragePool", 11), ("AveragePool", 19), ("LpPool", 18))
    sizes, attributes = pool_window(draw, dilates=opset > 11)
    attributes |= draw.some(ceil_mode=1)
    if op_type == "LpPool":
        attributes["p"] = draw(1, 2, 3)
    elif not {"ceil_mode", "dilations"} <= attributes.keys():
        attributes |= draw.some(count_include_pad=1)
    draw.agree(op_type, draw.floats(2, 2, *sizes), opset=opset, **attributes)


def test_an_average_on_which_the_standard_and_onnxruntime_differ_is_refused():
    attributes = {"kernel_shape": [2], "strides": [2], "dilations": [2]}
    with pytest.raises(UnsupportedError, match="AveragePool with dilations, ceil_mode and count"):
        written("AveragePool", floats(1, 1, 6), ceil_mode=1, count_include_pad=1, **attributes)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op_type):
    agree(op_type, floats(2, 3, 4, 5))


def test_unpool():
    x, places = floats(2, 2, 3), np.arange(12).reshape(2, 2, 3) * 4 // 3
    agree("MaxUnpool", x, places, kernel_shape=[3], strides=[2], pads=[1, 1])
    agree("MaxUnpool", x, places, ints(2, 2, 7), kernel_shape=[2], strides=[2])


@seeded(8)
def test_batch_and_instance_norms(draw):
    x, (scale, bias, mean) = draw.floats(2, 3, *draw.ints(2, 4, draw(1, 2, 3))), draw.floats(3, 3)
    eps = draw.some(epsilon=0.1)
    draw.agree(
        "BatchNormalization", x, scale, bias, mean, draw.scales(3), opset=draw(7, 9, 15), **eps
    )
    draw.agree("InstanceNormalization", x, scale, bias, **eps)


def test_batch_norm_with_statistics_for_each_element():
    weights = floats(3, 3, 4)
    agree("BatchNormalization", floats(2, 3, 4), *weights, weights[0] ** 2, spatial=0, opset=7)


@seeded(16)
def test_layer_norms(draw):
    x, axis = draw.floats(2, 3, 4), draw(-1, -1, 2, 1, -2, 0)
    scale, bias = draw.floats(2, *draw(x.shape[axis:], x.shape[axis:], (4,), (1,)))
    options = {"axis": axis} | draw.some(epsilon=0.1)
    draw.agree("LayerNormalization", x, scale, *draw([], [bias]), outputs=draw(1, 3), **options)
    draw.agree("RMSNormalization", x, scale, opset=23, **options)


def test_other_norms():
    x = floats(2, 6, 3, 4)
    agree("LayerNormalization", x, floats(4), floats(4), opset=12)
    agree("SimplifiedLayerNormalization", x, floats(4), opset=14)
    agree("GroupNormalization", x, floats(6), floats(6), num_groups=3)
    by_group = floats(2, 3)
    expected = F.group_norm(torch.tensor(x), 3, *torch.tensor(by_group.repeat(2, 1))).numpy()
    gives([expected], "GroupNormalization", x, *by_group, num_groups=3, opset=18)
    agree("LpNormalization", x * (x > 0), p=1, axis=2)
    agree("LRN", x, size=3, alpha=0.5)
    agree_with_reference("LRN", floats(6, 6, 2, 2), size=4, alpha=0.5)


def test_plain_attributes_give_plain_code():
    x, square = floats(1, 2, 8, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    assert ", stride=2, padding=1)" in written("Conv", x, floats(4, 2, 3, 3), **square)
    assert ", padding=1)" in written("Conv", x, floats(4, 2, 3, 3), auto_pad="SAME_UPPER")
    assert "F.max_pool2d(x0, 3, stride=2, padding=1)" in written("MaxPool", x, **square)
    assert "F.layer_norm(x0, (8,), self.x1)" in written("LayerNormalization", x, floats(8))
