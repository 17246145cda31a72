"""From protobuf to the IR, with what its reader refuses: sparse tensors, binary text, maps."""

import math
from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from tensorscope.errors import LoadError
from tensorscope.onnx.graph_walk import Body, graphs, proto_bodies, tensors
from tensorscope.onnx.reader.shape_inference import infer_shapes, placeholder_tensor
from tensorscope.onnx.reader.text import text
from tensorscope.onnx.reader.weights import to_numpy

_Kind = onnx.AttributeProto


class SparseTensor(ir.LazyTensor):
    """A sparse tensor that is made dense at each use. Its `parts` are its values and indices."""

    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        self.parts = [ir.serde.deserialize_tensor(part) for part in (proto.values, proto.indices)]
        super().__init__(
            self._dense, self.parts[0].dtype, ir.Shape(proto.dims), name=proto.values.name
        )

    def _dense(self) -> ir.TensorProtocol:
        values, shape = to_numpy(self.parts[0]), self.shape.numpy()
        dense = np.zeros(math.prod(shape), values.dtype)
        if values.size:
            places = to_numpy(self.parts[1])
            flat = np.ravel_multi_index(tuple(places.T), shape) if places.ndim == 2 else places
            dense[flat] = values
        return ir.Tensor(dense.reshape(shape), self.dtype, name=self.name)


def stored_parts(model: ir.Model) -> Iterable[ir.TensorProtocol]:
    """Every tensor that has bytes of its own in a file."""
    for tensor in tensors(model):
        yield from tensor.parts if isinstance(tensor, SparseTensor) else [tensor]


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """Infers shapes on the way. The model's inline tensors stay in `proto`, which is changed."""
    sparse = [_replace_sparse(body) for body in proto_bodies(proto)]
    infer_shapes(proto)
    unreadable_by_node = [_take_unreadable(body) for body in proto_bodies(proto)]
    model = ir.serde.deserialize_model(proto)
    for graph, weights, attributes in zip(graphs(model), sparse, unreadable_by_node, strict=True):
        for name, weight in weights.items():
            graph.initializers[name].const_value = weight
        for node in graph if attributes else ():
            node.attributes.update((a.name, a) for a in attributes.get(node.name or "", ()))
    for tensor in tensors(model):
        if tensor.dtype == ir.DataType.UNDEFINED or min(tensor.shape.numpy(), default=0) < 0:
            raise LoadError(f"{tensor.name!r} has no type or a negative size. Export it again.")
    return model


def _replace_sparse(body: Body) -> dict[str, SparseTensor]:
    if isinstance(body, onnx.FunctionProto):
        return {}
    weights = {sparse.values.name: SparseTensor(sparse) for sparse in body.sparse_initializer}
    body.initializer.extend(
        placeholder_tensor(name, w.dtype, w.shape.numpy()) for name, w in weights.items()
    )
    body.ClearField("sparse_initializer")
    return weights


def _take_unreadable(body: Body) -> dict[str, list[ir.Attr]]:
    """Takes out what the IR cannot read, and returns the attributes to put back, by node."""
    values = list(body.value_info)
    if isinstance(body, onnx.GraphProto):
        values += [*body.input, *body.output]
    for value in values:
        if not is_readable(value.type):
            value.ClearField("type")
    unreadable_by_node: dict[str, list[ir.Attr]] = {}
    for node in body.node:
        for index in reversed(range(len(node.attribute))):
            if (attribute := _unreadable(node.attribute[index], node)) is not None:
                unreadable_by_node.setdefault(node.name, []).append(attribute)
                del node.attribute[index]
    return unreadable_by_node


def is_readable(kind: onnx.TypeProto) -> bool:
    """The IR has no type for a map, such as the probabilities that a ZipMap gives."""
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return field in ("tensor_type", "sparse_tensor_type")


def _unreadable(attribute: onnx.AttributeProto, node: onnx.NodeProto) -> ir.Attr | None:
    name, kind = attribute.name, attribute.type
    if attribute.ref_attr_name:
        return None
    if kind == _Kind.SPARSE_TENSOR:
        name = "value" if node.op_type == "Constant" else name
        return ir.AttrTensor(name, SparseTensor(attribute.sparse_tensor))
    if kind == _Kind.SPARSE_TENSORS:
        return ir.AttrTensors(name, [SparseTensor(each) for each in attribute.sparse_tensors])
    if kind == _Kind.STRING and _is_binary(attribute.s):
        return ir.Attr(name, ir.AttributeType.STRING, attribute.s)
    if kind == _Kind.STRINGS and any(map(_is_binary, attribute.strings)):
        return ir.Attr(name, ir.AttributeType.STRINGS, list(attribute.strings))
    return None


def _is_binary(contents: bytes) -> bool:
    return text(contents).encode() != contents
