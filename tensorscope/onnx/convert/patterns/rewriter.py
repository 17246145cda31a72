"""Lowers a model, writing each node as part of a pattern where one fits."""

import contextlib
from collections.abc import Callable

import onnx_ir as ir
from tqdm.auto import tqdm

from tensorscope.onnx.convert.patterns import (
    activations,
    attention,
    convolutions,
    linear,
    norms,
    reshapes,
    simplifications,
    sizes,
)
from tensorscope.onnx.convert.patterns.constant_folding import folded, with_numbers
from tensorscope.onnx.convert.patterns.context import ModelFacts, PatternContext
from tensorscope.onnx.convert.state_tensors import StateTensorBuilder
from tensorscope.onnx.hierarchy.parameters import places
from tensorscope.onnx.hierarchy.scopes import origins, root_class
from tensorscope.onnx.lowering import schemas
from tensorscope.onnx.lowering.lower import Frame, Lowering
from tensorscope.onnx.lowering.node import OpNode, RefusalError
from tensorscope.onnx.lowering.program import Program, SourceNode
from tensorscope.onnx.lowering.registry import find_schema, is_standard
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.catalog import load_operators

_PATTERNS: dict[str, list[Callable[..., str | Symbol | None]]] = {
    "Add": [linear.add_bias],
    "And": [simplifications.and_true],
    "ConstantOfShape": [simplifications.fill_like],
    "Expand": [simplifications.expand],
    "Pad": [simplifications.pad],
    "Range": [simplifications.arange],
    "Resize": [simplifications.interpolate],
    "Slice": [simplifications.whole_slice],
    "BatchNormalization": [norms.batch_norm],
    "Conv": [convolutions.conv],
    "ConvTranspose": [convolutions.conv],
    "Div": [norms.bare_layer_norm],
    "Gather": [simplifications.select, linear.embedding],
    "Gemm": [linear.linear],
    "LayerNormalization": [norms.layer_norm],
    "MatMul": [linear.linear, attention.attention],
    "Mul": [norms.scale_normalized, activations.activation],
    "Reshape": [norms.group_norm, reshapes.reshape],
}
"""By the operator of their last node. Each takes the context and that node's inputs."""


def lower_with_patterns(model: ir.Model) -> tuple[Program, Symbol]:
    """The program, and the value whose `.device` in it stands for the model's device."""
    load_operators()
    with tqdm(
        total=len(model.graph), desc="Converting", unit="node", delay=2, leave=False, disable=None
    ) as bar:
        lowering = _PatternLowering(model, bar.update)
        return lowering.program(), lowering.builder.anchor


class _PatternLowering(Lowering):
    def __init__(self, model: ir.Model, advance: Callable[[bool], object]) -> None:
        found = origins(model)
        super().__init__(model, StateTensorBuilder(places(model, found)), found)
        self._facts = ModelFacts(exact_dim_names=bool(root_class(model)))
        self._advance = advance

    def produce(
        self,
        node: ir.Node,
        origin: SourceNode,
        attributes: schemas.Attributes,
        frame: Frame,
        unassigned: list[Symbol],
    ) -> list[Symbol]:
        self._advance(frame.depth == 0)
        if not _suits_patterns(origin, attributes):
            return super().produce(node, origin, attributes, frame, unassigned)
        _refine_shapes(unassigned, node, origin, attributes)
        origin = with_numbers(origin, self.builder)
        if not (outputs := self._by_pattern(node, origin, unassigned)):
            start = len(self.builder.body)
            outputs = super().produce(node, origin, attributes, frame, unassigned)
            outputs = folded(origin, self.builder.body[start:], outputs, self.builder) or outputs
        self.builder.note_maker(outputs, origin)
        return outputs

    def _by_pattern(
        self, node: ir.Node, origin: SourceNode, unassigned: list[Symbol]
    ) -> list[Symbol] | None:
        if not unassigned:
            return None
        output = unassigned[0]
        unshared = frozenset(
            ours
            for ours, theirs in zip(origin.inputs, node.inputs, strict=False)
            if ours and theirs and len(theirs.uses()) == 1 and not theirs.is_graph_output()
        )
        view = OpNode(origin, 1, self.builder, lambda graph, inputs: [])
        context = PatternContext(view, origin, output, unshared, self.builder, self._facts)
        if len(unassigned) > 1:
            return sizes.split(context, len(unassigned))
        if result := sizes.compute(context):
            return [result]
        for pattern in _PATTERNS.get(origin.op_type, ()):
            with contextlib.suppress(RefusalError):  # the operator's own function will say why
                if found := pattern(context, *origin.inputs):
                    return [found if isinstance(found, Symbol) else context.define(output, found)]
        return None


def _suits_patterns(origin: SourceNode, attributes: schemas.Attributes) -> bool:
    """Whether the node is well formed, has no body, and means what the patterns take it to."""
    schema = find_schema("", origin.op_type, origin.opset)
    return (
        schema is not None
        and is_standard(origin.domain, origin.op_type, origin.opset)
        and schema.min_input <= len(origin.inputs) <= schema.max_input
        and all(origin.inputs[: schema.min_input])
        and all(a.type != ir.AttributeType.GRAPH for a in attributes.values())
    )


def _refine_shapes(
    unassigned: list[Symbol], node: ir.Node, origin: SourceNode, attributes: schemas.Attributes
) -> None:
    """Infer shapes again, since folding tells sizes that the file's inference could not."""
    schema = find_schema("", origin.op_type, origin.opset)
    if not schema or not origin.inputs or all(x.dims and x.dims.is_static() for x in unassigned):
        return
    found = schemas.infer(schema, node, attributes, origin.inputs, origin.opset)
    for output, known in zip(unassigned, found, strict=True):
        if known.shape is not None:
            reshapes.learn_shape(output, list(known.shape))
