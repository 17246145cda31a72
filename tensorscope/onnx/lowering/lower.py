"""From an ONNX graph to a `Program`: each node by its function, or by its definition."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from onnx.defs import OpSchema

from tensorscope.errors import LoadError, UnsupportedError
from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.hierarchy.constant_weights import constant_weights
from tensorscope.onnx.hierarchy.scopes import Calls, Origin, origins
from tensorscope.onnx.lowering import schemas
from tensorscope.onnx.lowering.node import OpNode, RefusalError, refusing_malformed
from tensorscope.onnx.lowering.program import Program, SourceNode
from tensorscope.onnx.lowering.program_builder import ProgramBuilder
from tensorscope.onnx.lowering.registry import (
    Operator,
    canonical,
    find_operator,
    find_schema,
    is_standard,
    opset_of,
    registered,
)
from tensorscope.onnx.lowering.schemas import Attributes, Inputs
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.reader.limits import MAX_NESTED, MAX_NODES

_Results = Sequence[str | Symbol | None]


@dataclass(frozen=True)
class Frame:
    """The main graph, or one call of a function."""

    opsets: Mapping[str, int]
    values: dict[ir.Value, Symbol | None] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)
    caller: SourceNode | None = None
    standard: bool = False
    """The body is the standard's, so to the user its nodes are all the caller."""
    depth: int = 0


def lower(model: ir.Model) -> Program:
    """The model as a program. Raises one `UnsupportedError` for all that cannot be written."""
    weights = [constant(value) for value in constant_weights(model)]
    return Lowering(model, ProgramBuilder(weights), origins(model)).program()


class Lowering:
    """Writes one model into a builder. `produce` is where a subclass can write a node otherwise."""

    def __init__(
        self, model: ir.Model, builder: ProgramBuilder, found: Mapping[ir.Node, Origin]
    ) -> None:
        self.builder = builder
        self.refused: dict[str, dict[str, None]] = {}
        self._graph, self._functions = model.graph, model.functions
        self._scopes = {node: place.calls for node, place in found.items()}
        self._count = 0

    def program(self) -> Program:
        """Write the main graph."""
        builder, graph = self.builder, self._graph
        inputs = {
            value.name or "": builder.add(Symbol(value.name or "", "variable", *_type(value)))
            for value in graph.inputs
            if value.name not in graph.initializers
        }
        outputs = self.subgraph(graph, list(inputs.values()), Frame(graph.opset_imports))
        if self.refused:
            raise UnsupportedError({variant: [*names] for variant, names in self.refused.items()})
        return Program(inputs, builder.body, outputs, builder.values, tuple(builder.functions))

    def inline(self, graph: ir.Graph, inputs: Inputs, frame: Frame) -> list[Symbol | None]:
        """Write a graph's nodes here, and return its outputs."""
        if frame.depth > MAX_NESTED:
            raise LoadError(f"Subgraphs and functions are nested more than {MAX_NESTED} deep.")
        formals = [value for value in graph.inputs if value.name not in graph.initializers]
        if len(inputs) > len(formals):
            raise RefusalError(f"with {len(inputs)} inputs for a body that takes {len(formals)}")
        frame.values.update(dict.fromkeys(formals) | dict(zip(formals, inputs, strict=False)))
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            frame.values[value] = self.builder.weight(name, value.const_value, trainable=True)
        for node in graph:
            self._node(node, frame)
        return [_lookup(value, frame) for value in graph.outputs]

    def subgraph(self, graph: ir.Graph, inputs: list[Symbol], frame: Frame) -> list[Symbol]:
        """The same for a graph that, unlike a function, must make every output."""
        outputs = self.inline(graph, inputs, frame)
        if None in outputs:
            raise LoadError(f"The graph {graph.name!r} has an output that nothing makes.")
        return list(filter(None, outputs))

    def _node(self, node: ir.Node, frame: Frame) -> None:
        self._count += 1
        if self._count > MAX_NODES:
            raise LoadError(f"With its functions expanded the model has over {MAX_NODES:,} nodes.")
        origin, attributes = _describe(node, self._scopes.get(node, ()), frame)
        schema = find_schema(origin.domain, origin.op_type, origin.opset)
        types = [ir.TypeAndShape(*_type(value)) for value in node.outputs]
        # What a function's body says about types need not hold for this call.
        if frame.caller:
            types = [ir.TypeAndShape(None, None)] * len(types)
        has_body = any(a.type == ir.AttributeType.GRAPH for a in attributes.values())
        if schema and origin.inputs and not has_body and not all(t.type for t in types):
            types = schemas.infer(schema, node, attributes, origin.inputs, origin.opset)
        outputs = [
            Symbol(_hint(value, origin), "variable", known.type, known.shape)
            for value, known in zip(node.outputs, types, strict=True)
        ]
        try:
            _require_dtypes([*origin.inputs, *outputs])
            if schema:
                _require_attributes(attributes, schema)
            with refusing_malformed():
                outputs = self.produce(node, origin, attributes, frame, outputs)
            _require_dtypes(outputs)
        except RefusalError as refusal:
            variant = f"{origin.domain}{'.' * bool(origin.domain)}{node.op_type} {refusal}".strip()
            if frame.standard and frame.caller:
                variant = f"{frame.caller.op_type}, which needs {variant}"
            self.refused.setdefault(variant, {})[origin.name] = None
        for value, output in zip(node.outputs, outputs, strict=True):
            frame.values[value] = self.builder.add(output) if value.name else None

    def produce(
        self,
        node: ir.Node,
        origin: SourceNode,
        attributes: Attributes,
        frame: Frame,
        unassigned: list[Symbol],
    ) -> list[Symbol]:
        """Write a node, and return its outputs: `unassigned` that it assigned, or other values."""
        results, outputs = self._write(node, origin, attributes, frame), list(unassigned)
        for index, value in enumerate(node.outputs):
            if value.name:
                if index >= len(results) or (result := results[index]) is None:
                    raise RefusalError(f"with {index + 1} outputs")
                outputs[index] = self._keep(result, unassigned[index], origin)
        if is_standard(origin.domain, origin.op_type, origin.opset):
            self.builder.note_maker(outputs, origin)
        return outputs

    def _write(
        self, node: ir.Node, origin: SourceNode, attributes: Attributes, frame: Frame
    ) -> _Results:
        domain, op_type, opset = origin.domain, origin.op_type, origin.opset
        schema = find_schema(domain, op_type, opset)
        local = self._functions.get(node.op_identifier())
        if local is not None and not schema:
            return self._call(local, origin, attributes, frame, standard=False)
        is_known = (domain, op_type) in registered()
        if not domain and not schema and not is_known:
            raise RefusalError(f"at opset {opset}, where the standard does not define it")
        if operator := find_operator(domain, op_type, opset):
            return self._apply(operator, node, origin, frame)
        body = schema and schemas.function_body(schema, node, attributes, origin.inputs, opset)
        if body:
            return self._call(body, origin, attributes, frame, standard=True)
        raise RefusalError(f"at opset {opset}" if is_known else "")

    def _apply(
        self, operator: Operator, node: ir.Node, origin: SourceNode, frame: Frame
    ) -> _Results:
        def inline(graph: ir.Graph, inputs: list[Symbol]) -> list[Symbol]:
            return self.subgraph(graph, inputs, replace(frame, depth=frame.depth + 1))

        view = OpNode(origin, _named(node), self.builder, inline)
        try:
            inspect.signature(operator.write).bind(view, *origin.inputs)
        except TypeError:
            raise RefusalError(f"with {len(origin.inputs)} inputs") from None
        results = operator.write(view, *origin.inputs)
        return results if isinstance(results, tuple | list) else [results]

    def _call(
        self,
        body: ir.Function,
        call: SourceNode,
        given: Attributes,
        frame: Frame,
        *,
        standard: bool,
    ) -> _Results:
        defaults = {name: a for name, a in body.attributes.items() if a.value is not None}
        if frame.standard and frame.caller:
            call = replace(call, op_type=frame.caller.op_type)
        opsets = {**frame.opsets, **body.opset_imports}
        inner = Frame(opsets, {}, {**defaults, **given}, call, standard, frame.depth + 1)
        return self.inline(body.graph, call.inputs, inner)

    def _keep(self, result: str | Symbol, output: Symbol, origin: SourceNode) -> Symbol:
        if not isinstance(result, Symbol):
            self.builder.assign((output,), result, origin)
            return output
        if result.number > output.number:  # made for this node, so it is free to be the output
            result.hint = output.hint
            if result.tensor is None and output.type:
                result.type, result.dims = output.type, output.dims
        return result


def _describe(node: ir.Node, scope: Calls, frame: Frame) -> tuple[SourceNode, Attributes]:
    domain = canonical(node.domain)
    opset = opset_of(domain, frame.opsets)
    schema = find_schema(domain, node.op_type, opset)
    attributes = dict(schemas.defaults(schema)) if schema else {}
    for name, attribute in node.attributes.items():
        if attribute.ref_attr_name is None:
            attributes[name] = attribute
        elif (given := frame.attributes.get(attribute.ref_attr_name)) is not None:
            attributes[name] = ir.Attr(name, given.type, given.value)
    inputs = [None if value is None else _lookup(value, frame) for value in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    name = node.name or next((value.name for value in node.outputs if value.name), node.op_type)
    if caller := frame.caller:
        name = caller.name if frame.standard else f"{caller.name}/{name}"
        scope = caller.scope
    plain = {key: schemas.plain(attribute) for key, attribute in attributes.items()}
    origin = SourceNode(name, scope, domain, node.op_type, opset, tuple(inputs), plain)
    return origin, attributes


def _lookup(value: ir.Value, frame: Frame) -> Symbol | None:
    if value.name and value not in frame.values:
        raise LoadError(f"The value {value.name!r} is read, but nothing before that makes it.")
    return frame.values.get(value)


def _type(value: ir.Value) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    return value.type, value.shape


def _named(node: ir.Node) -> int:
    return max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=0)


def _hint(value: ir.Value, origin: SourceNode) -> str:
    """The name in the file if a person might have chosen it, else the operator's."""
    name = value.name or ""
    chosen = name.isascii() and name.isidentifier() and len(name) <= 24
    return name if chosen and not name.startswith("val_") else origin.op_type.lower()


def _require_attributes(attributes: Attributes, schema: OpSchema) -> None:
    for name, attribute in attributes.items():
        if name not in schema.attributes:
            raise RefusalError(f"with the unknown attribute {name!r}")
        expected = ir.AttributeType(int(schema.attributes[name].type))  # type: ignore[call-overload]
        if attribute.type != expected:
            mismatch = f"{attribute.type.name}, not {expected.name}".lower()
            raise RefusalError(f"with the attribute {name!r} as {mismatch}")


def _require_dtypes(values: Inputs) -> None:
    for value in values:
        if value and value.onnx_dtype and value.dtype is None:
            raise RefusalError(f"on {value.onnx_dtype.name.lower()}, which torch lacks")
