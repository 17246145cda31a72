"""Shape inference, on a copy of the model that leaves the weights out."""

import math
from typing import Any

import onnx
from google.protobuf.message import Message

from tensorscope.onnx.graph_walk import Body, proto_bodies

_SMALL = 256  # elements; shapes, axes and scales, whose values inference needs, have fewer
_HEAVY = ("TENSOR", "GRAPH", "SPARSE_TENSOR")  # and their plurals


def infer_shapes(model: onnx.ModelProto) -> None:
    """Adds what can be inferred. If nothing can, the shapes in the file stand."""
    for body in proto_bodies(model):
        _redeclare_stored(body)
    for propagate in (True, False):
        try:
            light = onnx.ModelProto()
            _copy_without_weights(model, light)
            inferred = onnx.shape_inference.infer_shapes(light, data_prop=propagate)
        except Exception:  # of many types, from C++; a model that cannot be typed may still run
            continue
        for body, known in zip(proto_bodies(model), proto_bodies(inferred), strict=True):
            if isinstance(body, onnx.GraphProto):
                for field in ("value_info", "input", "output"):
                    body.ClearField(field)
                    getattr(body, field).extend(getattr(known, field))
        return


def placeholder_tensor(name: str, data_type: int, dims: Any) -> onnx.TensorProto:
    """A tensor whose elements inference knows to be out of reach."""
    return onnx.TensorProto(
        name=name, data_type=data_type, dims=dims, data_location=onnx.TensorProto.EXTERNAL
    )


def _redeclare_stored(body: Body) -> None:
    """As in onnxruntime, a stored tensor's own dtype wins over a stale declaration."""
    stored = {
        name: attribute.t.data_type
        for node in body.node
        if node.op_type == "Constant"
        for name, attribute in zip(node.output, node.attribute, strict=False)
    }
    if isinstance(body, onnx.GraphProto):
        stored |= {tensor.name: tensor.data_type for tensor in body.initializer}
    for value in body.value_info:
        if dtype := stored.get(value.name):
            value.type.tensor_type.elem_type = dtype


def _copy_without_weights(source: Any, target: Any) -> None:
    if isinstance(source, onnx.TensorProto) and math.prod(source.dims) > _SMALL:
        target.CopyFrom(placeholder_tensor(source.name, source.data_type, source.dims))
    elif not _may_hold_weights(source):
        target.CopyFrom(source)
    else:
        target.SetInParent()
        for field, value in source.ListFields():
            if field.name in ("doc_string", "metadata_props", "training_info"):
                continue
            if isinstance(value, Message):
                _copy_without_weights(value, getattr(target, field.name))
            elif isinstance(value, str | bytes | int | float):
                setattr(target, field.name, value)
            elif field.message_type is None:
                getattr(target, field.name).extend(value)
            else:
                for item in value:
                    _copy_without_weights(item, getattr(target, field.name).add())


def _may_hold_weights(message: Message) -> bool:
    if isinstance(message, onnx.NodeProto):
        return any(map(_may_hold_weights, message.attribute))
    if isinstance(message, onnx.AttributeProto):
        return onnx.AttributeProto.AttributeType.Name(message.type).startswith(_HEAVY)
    holders = (onnx.ModelProto, onnx.GraphProto, onnx.FunctionProto, onnx.SparseTensorProto)
    return isinstance(message, holders)
