"""Runs an ONNX graph in onnxruntime one node at a time.

Asking one session for every intermediate would hold them all at once, and could not put another
value in the place of one. Here weights are inputs, so nodes that look alike share a session.
"""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from tensorscope.onnx.graph_walk import constant, subgraphs
from tensorscope.onnx.reader.sources import OnnxSource
from tensorscope.onnx.reader.weights import to_numpy, to_torch

_T = ir.DataType
_IN_NUMPY = {_T.BOOL, _T.FLOAT16, _T.FLOAT, _T.DOUBLE, _T.INT8, _T.INT16, _T.INT32, _T.INT64}
_IN_NUMPY |= {_T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64}
_SMALL = 4096  # elements


def session(
    model: OnnxSource, optimised: bool, unsaturated: bool = False, folder: Path | None = None
) -> ort.InferenceSession:
    """`folder` has the external data of a model that is given as bytes."""
    options = ort.SessionOptions()
    options.log_severity_level = 4  # its errors also come as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False  # an arena per session would keep every peak
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.x64quantprecision", str(int(unsaturated)))
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")  # it copies weights
    if folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def as_value(tensor: torch.Tensor) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(tensor.contiguous().numpy(force=True))


def as_tensor(value: ort.OrtValue) -> torch.Tensor | None:
    """None for a sequence, a string or a type that NumPy lacks."""
    if not (value.has_value() and value.is_tensor() and value.element_type() in _IN_NUMPY):
        return None
    return torch.from_numpy(value.numpy())


def run_session(
    whole: ort.InferenceSession, feeds: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Runs a session. A ZipMap's dicts become the rows of a matrix, in the order of the labels."""
    given, outputs = {name: as_value(x) for name, x in feeds.items()}, whole.get_outputs()
    results = zip(outputs, map(as_tensor, whole.run_with_ort_values(None, given)), strict=True)
    found = {x.name: y.clone() for x, y in results if y is not None}
    maps = [x.name for x in outputs if x.type.startswith("seq(map")]
    for name, rows in zip(maps, whole.run(maps, given) if maps else (), strict=True):
        found[name] = torch.tensor([[row[x] for x in sorted(row)] for row in rows]).float()
    return found


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from the enclosing graph."""
    inner = [x for _, body in subgraphs(node) for x in body.all_nodes()]
    captured = [x for y in inner for x in y.inputs if x is not None and x.graph is node.graph]
    return list(dict.fromkeys([*(x for x in node.inputs if x is not None), *captured]))


class NodeRunner:
    """Runs single nodes of one model, and keeps their sessions."""

    def __init__(self, model: ir.Model, folder: Path | None) -> None:
        self._model, self._folder = model, folder
        self._functions = [ir.serde.serialize_function(x) for x in model.functions.values()]
        self._sessions: dict[bytes, ort.InferenceSession] = {}
        self._prepared: dict[Hashable, tuple[ort.InferenceSession, dict[ir.Value, str]]] = {}
        self._small: dict[ir.Value, ort.OrtValue | None] = {}

    def run(
        self, node: ir.Node, known: Mapping[ir.Value, ort.OrtValue]
    ) -> dict[ir.Value, ort.OrtValue]:
        values, outputs = reads(node), [x for x in node.outputs if x.name]
        fed = {
            x: y for x in values if (y := known[x] if x in known else self._stored(x)) is not None
        }
        if node.op_type == "ZipMap" and (scores := _by_label(node, *fed.values())) is not None:
            return {outputs[0]: scores}
        key = node, *values, *(x.data_type() for x in fed.values())
        made, names = self._prepared.get(key) or self._prepare(node, outputs, fed)
        if len(fed) == len(values):  # else the session holds a weight
            self._prepared[key] = made, names
        results = made.run_with_ort_values(None, {names[x]: y for x, y in fed.items()})
        return dict(zip(outputs, results, strict=True))

    def _stored(self, value: ir.Value) -> ort.OrtValue | None:
        """None if NumPy lacks its type. A large one is not kept, as that would copy the model."""
        if value in self._small:
            return self._small[value]
        stored = constant(value)
        if stored is None:
            raise KeyError(value.name)
        fed = _fed(stored) if stored.dtype in _IN_NUMPY else None
        if stored.size <= _SMALL:
            self._small[value] = fed
        return fed

    def _prepare(
        self, node: ir.Node, outputs: Sequence[ir.Value], fed: Mapping[ir.Value, ort.OrtValue]
    ) -> tuple[ort.InferenceSession, dict[ir.Value, str]]:
        proto, graph = ir.serde.serialize_node(node), onnx.GraphProto(name="node")
        names = _rename(proto, node, outputs)
        for value in reads(node):
            if value in fed:
                graph.input.add(name=names[value], type=_type(fed[value].data_type()))
            elif (stored := constant(value)) is not None:
                graph.initializer.append(onnx.numpy_helper.from_array(to_numpy(stored)))
                graph.initializer[-1].name = names[value]
        graph.node.append(proto)
        graph.output.extend(onnx.ValueInfoProto(name=names[x]) for x in outputs)
        return self._session(graph, node), names

    def _session(self, graph: onnx.GraphProto, node: ir.Node) -> ort.InferenceSession:
        key = graph.SerializeToString()
        if key in self._sessions:
            return self._sessions[key]
        model = onnx.ModelProto(ir_version=max(self._model.ir_version, 4), graph=graph)
        for domain, version in self._model.opset_imports.items():
            model.opset_import.add(domain=domain, version=version)
        if node.domain or any(subgraphs(node)):
            model.functions.extend(self._functions)
        made = session(model.SerializeToString(), optimised=False, folder=self._folder)
        if not graph.initializer:
            self._sessions[key] = made
        return made


def _by_label(zip_map: ir.Node, given: ort.OrtValue) -> ort.OrtValue | None:
    """Its dicts as `run_session` has them. None for scores that onnxruntime is to refuse."""
    labels = [x for attribute in zip_map.attributes.values() for x in attribute.value]
    scores = as_tensor(given)
    if scores is None or scores.dtype != torch.float32 or scores.shape[-1:] != (len(labels),):
        return None
    return as_value(scores.reshape(-1, len(labels))[:, np.argsort(labels)])


def _rename(
    proto: onnx.NodeProto, node: ir.Node, outputs: Sequence[ir.Value]
) -> dict[ir.Value, str]:
    """Makes the node equal to others of its kind. A subgraph needs the names as they are."""
    values = [*reads(node), *outputs]
    if any(subgraphs(node)):
        return {value: value.name or "" for value in values}
    names = {value: f"value_{number}" for number, value in enumerate(values)}
    proto.input[:] = [names[x] if x is not None else "" for x in node.inputs]
    proto.output[:] = [names.get(x, "") for x in node.outputs]
    for field in ("name", "doc_string", "metadata_props"):
        proto.ClearField(field)
    return names


def _fed(stored: ir.TensorProtocol) -> ort.OrtValue:
    if isinstance(stored, ir.ExternalTensor):
        return as_value(to_torch(stored))  # which maps the file
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(to_numpy(stored), order="C"))


def _type(text: str) -> onnx.TypeProto:
    """From onnxruntime's spelling, such as `seq(tensor(float))`."""
    outer, _, inner = text.removesuffix(")").partition("(")
    if outer == "seq":
        return onnx.helper.make_sequence_type_proto(_type(inner))
    if outer == "optional":
        return onnx.helper.make_optional_type_proto(_type(inner))
    return onnx.helper.make_tensor_type_proto(ir.DataType[inner.upper()], None)
