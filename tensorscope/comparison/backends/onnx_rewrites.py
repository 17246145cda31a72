"""Rewrites a quantised or fused graph so that each layer takes and returns floats, as it once did.

A comparison tells a layer's own error from its input's by giving it the reference's values. An
int8 input cannot hold those, and a product whose bias has moved on has no counterpart to take them
from. The rewritten graph computes what the file does. The file itself is still run whole.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.reader.weights import to_numpy

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"

# Where each operand's codes are, with its scale and zero point next; and the result's scale.
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_OPERANDS: dict[str, tuple[Sequence[int], int]] = {
    **{f"QLinear{op}": ((0,), 3) for op in _UNARY},
    **{f"QLinear{op}": ((0, 3), 6) for op in ("Conv", "MatMul", "Add", "Mul")},
    "QGemm": ((0, 3), 7),
    "QLinearWhere": ((1, 4), 7),
    "QLinearConcat": (range(2, 2**31, 3), 0),
}
_BIAS = {"QLinearConv": 8, "QGemm": 6}
_MOVED_BIAS = {"SkipLayerNormalization": 4, "BiasGelu": 1, "FastGelu": 1}
# These hand on elements of their first input, so their results need no more rounding.
_SELECTING = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather"}
_SELECTING |= {"MaxPool", "Identity", "Expand"}
_ON_CODES = _SELECTING | {"Pad", "Resize"}
_RANKING = ("ArgMax", "Shape")

_Grid = tuple[float, float, ir.DataType | None]  # a whole tensor's scale, zero point and type


def with_float_layers(model: ir.Model) -> ir.Model:
    """A copy in which every `QuantizeLinear` is undone at once. Most models need none."""
    if not any(x.op_type in (*_OPERANDS, QUANTISE) or _moved_bias(x) for x in model.graph):
        return model
    model = model.clone()
    for node in list(model.graph):
        if node.op_type in _OPERANDS:
            _unfuse(node, model.graph)
        elif bias := _moved_bias(node):
            _return_bias(node, bias, model.graph)
    _dequantise_at_once(model.graph)
    return model


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def stored_in(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else constant(value)


def _stored_array(value: ir.Value | None) -> np.ndarray | None:
    stored = stored_in(value)
    return None if stored is None else to_numpy(stored)


def _unfuse(node: ir.Node, graph: ir.Graph) -> None:
    """`QLinearConv` is a `Conv` between `DequantizeLinear` and `QuantizeLinear`, and so on."""
    starts, end = _OPERANDS[node.op_type]
    op, attributes = node.op_type.removeprefix("QLinear").removeprefix("Q"), dict(node.attributes)
    triples = [[operand(node, x + y) for y in range(3)] for x in starts[: len(node.inputs) // 3]]
    scale, zero = operand(node, end), operand(node, end + 1)
    scales = [x for _, y, _ in triples if (x := _stored_array(y)) is not None]
    opset = graph.opset_imports.get("", 0)
    is_old = node.attributes.get_int("opset", opset) < 13 <= opset
    if len(scales) < len(triples) or (scale and not zero) or is_old:
        return
    if node.attributes.get_int("channels_last"):
        return
    axis = 0 if op == "Conv" or node.attributes.get_int("transB") else -1
    inputs = [_dequantised(x, node, axis) for x in triples]
    if op == "Where":
        inputs.insert(0, node.inputs[0])
    if node.op_type in _BIAS and (bias := operand(node, _BIAS[node.op_type])):
        step = node.attributes.get_float("alpha", 1.0) * scales[0] * scales[1]
        stored = ir.tensor(np.asarray(step, scales[0].dtype))
        step_value = ir.Value(name=f"{bias.name}_step_{len(graph)}", const_value=stored)
        graph.register_initializer(step_value)
        inputs.append(_dequantised([bias, step_value], node, 0))
    kept = {key: x for key, x in attributes.items() if key not in ("opset", "channels_last")}
    made = [ir.node(op, inputs, kept, name=node.name, metadata_props=dict(node.metadata_props))]
    if scale:
        made.append(ir.node(QUANTISE, [made[0].outputs[0], scale, zero]))
        made[0].outputs[0].name = f"{node.outputs[0].name}_QuantizeLinear_Input"
    made[-1].outputs[0].name = node.outputs[0].name
    graph.insert_before(node, made)
    node.outputs[0].replace_all_uses_with(made[-1].outputs[0], replace_graph_outputs=True)
    graph.remove(node, safe=True)


def _dequantised(
    inputs: Sequence[ir.Value | None], before: ir.Node, axis: int = 0
) -> ir.Value | None:
    graph, scale = before.graph, _stored_array(inputs[1])
    assert graph is not None
    attributes = {"axis": axis} if scale is not None and scale.size > 1 else {}
    # The standard's operator has had a scale for each channel only since opset 13.
    domain = "com.microsoft" if attributes and graph.opset_imports.get("", 0) < 13 else ""
    if domain:
        graph.opset_imports.setdefault(domain, 1)
    graph.insert_before(before, node := ir.node(DEQUANTISE, inputs, attributes, domain=domain))
    return node.outputs[0]


def _dequantise_at_once(graph: ir.Graph) -> None:
    """Ops that only move codes get floats, and no tensor is rounded twice to one grid."""
    floats: dict[ir.Value, ir.Value] = {}  # for codes, the numbers that they stand for
    grids: dict[ir.Value, _Grid] = {}
    for node in list(graph):
        if not (node.outputs and (source := operand(node, 0))):
            continue
        result = node.outputs[0]
        if node.op_type == QUANTISE and (grid := _grid(node)) and _is_only_moved(result, grid):
            floats[result] = source
            if grids.get(source) != grid:
                undo = ir.node(DEQUANTISE, [result, *node.inputs[1:]], domain=node.domain)
                graph.insert_after(node, undo)
                floats[result], grids[undo.outputs[0]] = undo.outputs[0], grid
        elif source in floats and node.op_type == DEQUANTISE:
            _bypass(node, floats[source], graph)
        elif source in floats:
            _move_floats(node, floats, grids[floats[source]], graph)
            grids |= dict.fromkeys(node.outputs, grids[floats[source]])
        elif node.op_type == DEQUANTISE and (grid := _grid(node)):
            grids[result] = grid
        elif node.op_type in _SELECTING and source in grids:
            grids |= dict.fromkeys(node.outputs, grids[source])
    for codes in floats:
        if (maker := codes.producer()) and maker.op_type == QUANTISE and not codes.uses():
            graph.remove(maker, safe=True)


def _move_floats(
    node: ir.Node, floats: dict[ir.Value, ir.Value], grid: _Grid, graph: ir.Graph
) -> None:
    assert node.inputs[0] is not None
    node.replace_input_with(0, floats[node.inputs[0]])
    if node.op_type == "Pad" and (code := _stored_array(operand(node, 2))) is not None:
        filler = ir.tensor(np.asarray((code.astype(float) - grid[1]) * grid[0], np.float32))
        value = ir.Value(name=f"{node.outputs[0].name}_filler", const_value=filler)
        graph.register_initializer(value)
        node.replace_input_with(2, value)
    if node.op_type in _ON_CODES:
        for output in node.outputs:
            floats[output], output.type = output, None


def _bypass(node: ir.Node, same: ir.Value, graph: ir.Graph) -> None:
    result = node.outputs[0]
    if result.is_graph_output():  # it keeps its name
        node.op_type, node.domain = "Identity", ""
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, same)
    else:
        result.replace_all_uses_with(same)
        graph.remove(node, safe=True)


def _grid(node: ir.Node) -> _Grid | None:
    scale, stored = _stored_array(operand(node, 1)), stored_in(operand(node, 2))
    if scale is None or scale.size != 1 or stored is None:
        return None
    return float(scale.item()), float(to_numpy(stored).item()), stored.dtype


def _is_only_moved(codes: ir.Value, grid: _Grid) -> bool:
    """Whether nothing computes with these codes before they are dequantised."""

    def moves(node: ir.Node, position: int) -> bool:
        if position or node.graph is not codes.graph:
            return False
        if node.op_type == DEQUANTISE:
            return _grid(node) == grid
        if node.op_type == "Pad" and _stored_array(operand(node, 2)) is None:
            return False
        is_passed_on = node.op_type in _ON_CODES
        return node.op_type in _RANKING or (
            is_passed_on and all(_is_only_moved(x, grid) for x in node.outputs)
        )

    return not codes.is_graph_output() and all(moves(*use) for use in codes.uses())


def _moved_bias(node: ir.Node) -> ir.Value | None:
    is_fused = node.domain == "com.microsoft" and node.op_type in _MOVED_BIAS
    return operand(node, _MOVED_BIAS[node.op_type]) if is_fused else None


def _return_bias(node: ir.Node, bias: ir.Value, graph: ir.Graph) -> None:
    """onnxruntime's fusions take a linear layer's bias into the next op. This gives it back."""
    product = node.inputs[0]
    layer = product.producer() if product else None
    if layer is None or product is None or len(product.uses()) > 1:
        return
    name, marks = f"{layer.name}_bias", dict(layer.metadata_props)
    add = ir.node("Add", [product, bias], name=name, metadata_props=marks)
    add.outputs[0].name = f"{product.name}_bias"
    graph.insert_after(layer, add)
    node.replace_input_with(0, add.outputs[0])
    node.resize_inputs(_MOVED_BIAS[node.op_type])
    if node.op_type == "BiasGelu":
        node.op_type = "Gelu"
