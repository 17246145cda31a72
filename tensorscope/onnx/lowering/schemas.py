"""What the ONNX standard says about a node: defaults, result types and function bodies."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tensorscope.onnx.lowering.symbols import Symbol, to_python
from tensorscope.onnx.reader.proto_to_ir import is_readable

Attributes = Mapping[str, ir.Attr]
Inputs = Sequence[Symbol | None]


@functools.lru_cache(maxsize=4096)
def defaults(schema: OpSchema) -> Attributes:
    """The attributes that have a default."""
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }


def plain(attribute: ir.Attr) -> Any:
    """An attribute as Python data: lists for sequences, tensors and graphs as they are."""
    if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        return to_python(np.asarray(attribute.value, np.float32))
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def infer(
    schema: OpSchema, node: ir.Node, attributes: Attributes, inputs: Inputs, opset: int
) -> list[ir.TypeAndShape]:
    """The types of a node's outputs, as far as they follow from its inputs."""
    proto = _proto(node, attributes, inputs)
    given = {name: value for name, value in zip(proto.input, inputs, strict=True) if value}
    found: dict[str, onnx.TypeProto] = {}
    if all(value.type for value in given.values()):
        types = {name: _type(value) for name, value in given.items()}
        data = {
            name: ir.serde.serialize_tensor(value.tensor)
            for name, value in given.items()
            if value.tensor is not None and value.const is not None
        }
        imports = [onnx.helper.make_opsetid(schema.domain, opset)]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            found = {}  # a faulty node is left to fail when it runs, where it can be debugged
    found = {name: kind for name, kind in found.items() if is_readable(kind)}
    return [
        ir.TypeAndShape(
            ir.serde.deserialize_type_proto_for_type(known),
            ir.serde.deserialize_type_proto_for_shape(known),
        )
        for known in (found.get(name, onnx.TypeProto()) for name in proto.output)
    ]


def function_body(
    schema: OpSchema, node: ir.Node, attributes: Attributes, inputs: Inputs, opset: int
) -> ir.Function | None:
    """The node in terms of other operators, where the standard defines it so."""
    untyped: Any = schema  # onnx's stubs lack these members
    body = b""
    if versions := untyped.context_dependent_function_opset_versions:
        if all(value.type for value in inputs if value):
            body = untyped.get_context_dependent_function_with_opset_version(
                _nearest(versions, opset),
                _proto(node, attributes, inputs).SerializeToString(),
                [_type(value).SerializeToString() for value in inputs],
            )
    elif versions := untyped.function_opset_versions:
        body = untyped.get_function_with_opset_version(_nearest(versions, opset))
    function = onnx.FunctionProto.FromString(body)
    # The body does not make the outputs that this node lacks. As inputs they are simply absent.
    made = {*function.input, *(name for inner in function.node for name in inner.output)}
    function.input.extend(name for name in function.output if name not in made)
    return ir.serde.deserialize_function(function) if function.node else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _proto(node: ir.Node, attributes: Attributes, inputs: Inputs) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"input_{index}" if value else "" for index, value in enumerate(inputs)],
        output=[f"output_{index}" if v.name else "" for index, v in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(attribute) for attribute in attributes.values()],
    )


def _type(value: Symbol | None) -> onnx.TypeProto:
    if value is None or value.type is None:
        return onnx.TypeProto()
    proto = ir.serde.serialize_type(value.type)
    if value.dims is not None:
        ir.serde.serialize_shape_into(proto, value.dims)
    return proto
