"""Walks over the graphs, subgraphs and functions of a model, as protobuf and as IR.

Both walks go in one order, so they can be zipped. They recurse once per level of nesting.
"""

from collections.abc import Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def proto_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            continue
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def proto_bodies(model: onnx.ModelProto) -> Iterator[Body]:
    def within(body: Body) -> Iterator[Body]:
        yield body
        for node in body.node:
            for subgraph in proto_subgraphs(node):
                yield from within(subgraph)

    yield from within(model.graph)
    for function in model.functions:
        yield from within(function)


def subgraphs(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """Each graph among the node's attributes, with its role."""
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            yield name, attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from ((f"{name}[{i}]", graph) for i, graph in enumerate(attribute.value))


def graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph and each function's, every one followed by those inside it."""

    def within(graph: ir.Graph) -> Iterator[ir.Graph]:
        yield graph
        for node in graph:
            for _, subgraph in subgraphs(node):
                yield from within(subgraph)

    yield from within(model.graph)
    for function in model.functions.values():
        yield from within(function.graph)


def constant(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or of a Constant node."""
    node = value.producer()
    if node is None:
        return value.const_value
    attribute = node.attributes.get("value") if node.op_type == "Constant" else None
    if attribute is None or attribute.is_ref() or attribute.type != ir.AttributeType.TENSOR:
        return None
    return None if node.domain not in ("", "ai.onnx") else attribute.as_tensor()


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every stored tensor, whether an initializer or an attribute."""
    attributes = [a for function in model.functions.values() for a in function.attributes.values()]
    for graph in graphs(model):
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        attributes += (attribute for node in graph for attribute in node.attributes.values())
    for attribute in attributes:
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            yield attribute.value
        elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
            yield from attribute.value
