"""Convolutions with a stored kernel as `nn.Conv2d` and its kin."""

from tensorscope.onnx.convert.constructors import constructor
from tensorscope.onnx.convert.patterns.context import PatternContext
from tensorscope.onnx.convert.patterns.layers import new_layer, stored_shape
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.sliding import compact, read_window


def conv(
    context: PatternContext, x: Symbol, weight: Symbol, bias: Symbol | None = None
) -> Symbol | None:
    node, shape = context.node, stored_shape(weight)
    if not 3 <= len(shape) <= 5:
        return None
    window, groups = read_window(node, x, weight), node.get("group", 1)
    channels, name, more = [shape[1] * groups, shape[0]], "Conv", {}
    if node.op_type == "ConvTranspose":
        extra = node.get("output_padding") or [0] * window.rank
        is_plain = node["auto_pad"] == "NOTSET" and not node.get("output_shape")
        if not (is_plain and window.padding and max(extra) < min(window.strides)):
            return None
        channels, name = channels[::-1], "ConvTranspose"
        more = {"output_padding": (compact(extra), 0)}
    if (bias and stored_shape(bias) != channels[1:]) or window.rank != len(shape) - 2:
        return None
    made_by = constructor(
        f"nn.{name}{window.rank}d",
        {
            "in_channels": channels[0],
            "out_channels": channels[1],
            "kernel_size": compact(shape[2:]),
        },
        stride=(compact(window.strides), 1),
        padding=(compact(window.padding or [0]), 0),
        **more,
        dilation=(compact(window.dilations), 1),
        groups=(groups, 1),
        bias=(bool(bias), True),
    )
    padded = x if window.padding else window.pad(node, x)
    parts = {"weight": weight, "bias": bias}
    return new_layer(context, "conv", made_by, padded, parts, outputs=channels[1])
