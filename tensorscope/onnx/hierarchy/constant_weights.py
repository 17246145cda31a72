"""Tells the Constant nodes that hold weights, as in Paddle's exports, from true constants."""

import re
from collections.abc import Iterator

import onnx_ir as ir

from tensorscope.onnx.graph_walk import constant, graphs
from tensorscope.onnx.hierarchy.weight_roles import PASS_THROUGH, role_of
from tensorscope.onnx.reader.weights import to_numpy

LARGE = 1024  # elements
PADDLE_WEIGHT = re.compile(r"[^/]+\.[wb]_\d+")
_TORCH_CONSTANT = re.compile(r".*/Constant(_\d+)?_output_0")
_RESHAPING = (*PASS_THROUGH, "Reshape", "Unsqueeze", "Transpose")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")
_SIZE_ARITHMETIC = ("Add", "Mul", "Div", "Floor", "Ceil", "Round", "Concat", "Cast")
_MAX_STEPS = 4  # from a factor to the sizes that it scales


def constant_weights(model: ir.Model) -> set[ir.Value]:
    """The results of those nodes."""
    has_initializers = any(graph.initializers for graph in graphs(model))
    if has_initializers and model.producer_name == "pytorch":  # which makes one of each weight
        return set()
    floats = {
        value: tensor
        for graph in graphs(model)
        for value, tensor in float_constants(graph)
        if not (has_initializers and _TORCH_CONSTANT.fullmatch(value.name or ""))
        and not _gives_sizes(value, _MAX_STEPS)
    }
    weights = {value for value, tensor in floats.items() if _is_weight(value, tensor)}
    # Only beside such weights is a small tensor that is added taken for a bias.
    others = (x for x, tensor in floats.items() if weights and 1 < tensor.size < LARGE)
    return weights | {x for x in others if _is_read_by(x, ("Add", "Mul"))}


def float_constants(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """The results of its Constant nodes that are floating and have axes."""
    for value in (x for node in graph if node.op_type == "Constant" for x in node.outputs):
        tensor = constant(value)
        if tensor is not None and tensor.dtype.is_floating_point() and tensor.shape.dims:
            yield value, tensor


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if PADDLE_WEIGHT.fullmatch(value.name or "") or _is_read_by(value, _PRODUCTS):
        return True
    if role := role_of(value, tensor):
        # Exporters make up the ones and zeros of an instance norm, to write a group norm with it.
        return role[0].op_type != "InstanceNormalization"
    return tensor.size >= LARGE and not _is_mask(tensor)


def _is_read_by(value: ir.Value, op_types: tuple[str, ...]) -> bool:
    passed = (x for n, i in value.uses() if n.op_type in _RESHAPING and i == 0 for x in n.outputs)
    return any(node.op_type in op_types for x in (value, *passed) for node in x.consumers())


def _gives_sizes(value: ir.Value, steps: int) -> bool:
    """Whether all that it goes into ends as integers or as the scales of a Resize."""

    def ends_so(node: ir.Node, index: int) -> bool:
        if node.op_type in ("Resize", "Upsample"):
            return index > 0
        if node.op_type not in _SIZE_ARITHMETIC or not (steps and node.outputs):
            return False
        result = node.outputs[0]
        is_integer = result.dtype in (ir.DataType.INT64, ir.DataType.INT32)
        return is_integer or _gives_sizes(result, steps - 1)

    return bool(value.uses()) and all(ends_so(*use) for use in value.uses())


def _is_mask(tensor: ir.TensorProtocol) -> bool:
    """Whether it has at most two values, as a first state of zeros has too."""
    if isinstance(tensor, ir.ExternalTensor):  # the graph needs no external data
        return False
    values = to_numpy(tensor)
    return bool(((values == values.min()) | (values == values.max())).all())
