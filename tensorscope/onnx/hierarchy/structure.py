"""The graph of an ONNX model, from the file alone: nothing runs and no weight is read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tensorscope.codegen.names import graph_names
from tensorscope.errors import LoadError
from tensorscope.onnx.graph_walk import constant, subgraphs
from tensorscope.onnx.hierarchy.parameters import Place, places
from tensorscope.onnx.hierarchy.scopes import Calls, origins, root_class, shared
from tensorscope.onnx.reader.text import text
from tensorscope.onnx.reader.weights import byte_count, dtype_name, to_numpy
from tensorscope.record.graph import Attachment, Attribute, Cluster, Node, Port, Shape, Structure

# Each call of a function has its own copy of the body, until the copies hold this many nodes.
# Later calls name the first, so a small file cannot ask for a huge graph.
MAX_COPIED = 20_000

_MAX_VALUES = 16  # of a constant that is shown
_UNKNOWN_SIZE = re.compile(r"unk__\d+")  # what shape inference calls a size that it cannot tell
_SHOWN_ELSEWHERE = "pkg.torch.onnx."

_Bound = Mapping[str, ir.Attr]


def structure_of(model: ir.Model) -> Structure:
    """Takes a model from `read_model`. Operators need not be known, let alone supported."""
    opsets = (f"{text(name) or 'ai.onnx'} {v}" for name, v in model.opset_imports.items())
    metadata = {
        **model.metadata_props,
        "producer": f"{text(model.producer_name or '')} {text(model.producer_version or '')}",
        "ir_version": str(model.ir_version),
        "opsets": ", ".join(opsets),
        "class": root_class(model),
        "description": model.doc_string or "",
    }
    return _StructureBuilder(model).graph(model.graph, model.graph.name or "", (), {}, metadata)


def is_attached(value: ir.Value, place: Place) -> bool:
    """A weight is shown on the nodes that read it, also if it has a Constant node of its own."""
    return value.producer() is None or place.category != "constant"


class _StructureBuilder:
    """Builds a structure. It recurses once per level of nesting, which `read_model` has limited."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._origins = origins(model)
        stored = places(model, self._origins)
        self._stored = {
            value: _attachment(tensor, place.path, place.category)
            for value, place in stored.items()
            if is_attached(value, place) and (tensor := constant(value)) is not None
        }
        self._node_names, self._port_names, self._cluster_names = (graph_names() for _ in range(3))
        self._ports: dict[ir.Value, Port] = {}  # in a function, those of the call being built
        self._first_calls: dict[ir.OperatorIdentifier, str] = {}
        self._copied = 0

    def graph(
        self,
        graph: ir.Graph,
        name: str,
        around: Calls,
        bound: _Bound,
        metadata: Mapping[str, str],
        given: Sequence[ir.Value | None] = (),
    ) -> Structure:
        inputs = [value for value in graph.inputs if value not in self._stored]
        arguments = dict(zip(inputs, given, strict=False))
        returned = [value for value in dict.fromkeys(graph.outputs) if value in self._stored]
        shown = [node for node in graph if self._stored.keys().isdisjoint(node.outputs)]
        held = [value for node in graph for value in node.outputs if value in self._stored]
        # All are named before any subgraph is, so the main graph's values keep their names.
        for value in (*inputs, *returned, *(out for node in shown for out in node.outputs)):
            if value.name:
                port = self._port_names.claim(value.name)
                self._ports[value] = _port(port, arguments.get(value) or value)
        clusters: dict[Cluster, Cluster] = {}
        nodes = [self._node(node, self._cluster(node, around, clusters), bound) for node in shown]
        for value in returned:
            port_name, stored = self._node_names.claim(value.name or ""), self._stored[value]
            nodes.append(Node(port_name, "Constant", "", (), (self._ports[value],), {}, (stored,)))
        return Structure(
            text(name),
            tuple(nodes),
            tuple(clusters.values()),
            tuple(self._ports[value] for value in inputs),
            tuple(self._ports[value].name for value in graph.outputs),
            tuple(self._stored[value] for value in (*graph.initializers.values(), *held)),
            _texts({**graph.metadata_props, **metadata}),
        )

    def _cluster(self, node: ir.Node, around: Calls, clusters: dict[Cluster, Cluster]) -> str:
        """A subgraph leaves out the clusters that its holder is already in."""
        calls, parent = self._origins[node].calls, ""
        for call in calls[len(shared([calls, around])) if around else 0 :]:
            if call not in clusters:
                name = call.name if self._cluster_names.is_free(call.name) else call.module
                name = self._cluster_names.claim(name)
                clusters[call] = Cluster(name, call.module, call.kind, parent)
            parent = clusters[call].name
        return parent

    def _node(self, node: ir.Node, cluster: str, bound: _Bound) -> Node:
        name, origin = self._node_names.claim(node.name or ""), self._origins[node]
        attributes = _resolved(node, bound)
        props = node.metadata_props.items()
        metadata = {key: v for key, v in props if not text(key).startswith(_SHOWN_ELSEWHERE)}
        metadata |= {"domain": node.domain, "description": node.doc_string or ""}
        metadata |= {"file": origin.file, "line": str(origin.line or "")}
        inner = {
            text(role): self.graph(graph, graph.name or role, origin.calls, bound, {})
            for role, graph in subgraphs(node)
        }
        if (function := self._functions.get(node.op_identifier())) is not None:
            first = self._first_calls.setdefault(node.op_identifier(), name)
            if first == name or self._copied < MAX_COPIED:
                self._copied += 0 if first == name else 1 + sum(1 for _ in function.all_nodes())
                inner["function"] = self._call(function, node, attributes)
            else:
                metadata["function shown at"] = first
        reads = [value for value in node.inputs if value is not None]
        return Node(
            name,
            node.op_type,
            cluster,
            tuple(self._ports[value].name for value in reads if value not in self._stored),
            tuple(self._ports[value] for value in node.outputs if value.name),
            {
                text(key): _attribute(attribute.value, text(key))
                for key, attribute in attributes.items()
                if attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
            },
            tuple(self._stored[value] for value in reads if value in self._stored),
            inner,
            _texts(metadata),
        )

    def _call(self, function: ir.Function, node: ir.Node, attributes: _Bound) -> Structure:
        defaults = {key: a for key, a in function.attributes.items() if a.value is not None}
        about = {"domain": function.domain, "description": function.doc_string or ""}
        around, bound = self._origins[node].calls, {**defaults, **attributes}
        return self.graph(function.graph, function.name, around, bound, about, node.inputs)


def _resolved(node: ir.Node, bound: _Bound) -> _Bound:
    """The node's attributes, with a function's references replaced by what its caller gave."""
    return {
        key: given
        for key, own in node.attributes.items()
        if (given := bound.get(own.ref_attr_name) if own.ref_attr_name else own) is not None
    }


def _port(name: str, value: ir.Value) -> Port:
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return Port(name, None, type_text(value.type))
    return Port(name, shape_of(value.shape), type_text(value.type))


def type_text(kind: ir.TypeProtocol | None) -> str:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        word = "sequence" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{word}[{type_text(kind.elem_type)}]"
    return dtype_name(kind.dtype) if kind is not None and kind.dtype else ""


def shape_of(shape: ir.Shape | None) -> Shape:
    return None if shape is None else tuple(map(_size, shape))


def _size(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size if size >= 0 else None
    name = text(size.value or "")
    return None if not name or _UNKNOWN_SIZE.fullmatch(name) else name


def _attachment(tensor: ir.TensorProtocol, name: str, category: str) -> Attachment:
    location = str(tensor.location) if isinstance(tensor, ir.ExternalTensor) else "inline"
    shape, dtype = tuple(tensor.shape.numpy()), dtype_name(tensor.dtype)
    values = "" if category == "parameter" else _values(tensor)
    return Attachment(name, category, shape, dtype, byte_count(tensor), location, values=values)


def _values(tensor: ir.TensorProtocol) -> str:
    """Those of a small tensor of numbers that the file itself holds."""
    is_elsewhere = isinstance(tensor, ir.ExternalTensor | ir.LazyTensor)
    if is_elsewhere or tensor.dtype == ir.DataType.STRING or not 0 < tensor.size <= _MAX_VALUES:
        return ""
    try:
        return _nested_text(to_numpy(tensor).tolist())
    except LoadError:  # a file with damaged data still has a graph
        return ""


def _nested_text(item: object) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_nested_text, item))}]"
    return f"{item:.6g}" if isinstance(item, float) else str(item)


def _attribute(value: Any, name: str) -> Attribute:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str | bytes):
        return text(value)
    if isinstance(value, ir.TypeAndShape):
        return type_text(value.type)
    if isinstance(value, Sequence):
        return tuple(_attribute(item, name) for item in value)
    return _attachment(value, text(value.name or name), "constant")


def _texts(metadata: Mapping[str, str]) -> dict[str, str]:
    return {text(key): text(value).strip() for key, value in metadata.items() if value.strip()}
