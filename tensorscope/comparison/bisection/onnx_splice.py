"""Builds and runs the file that the quantiser or converter gives when told to leave some layers."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx.helper import make_node

from tensorscope.comparison.backends.onnx_node_runner import (
    reads,
    run_session,
)
from tensorscope.comparison.backends.onnx_outline import output_label
from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.bisection.onnx_layers import HALF, ChangedLayers, Layer
from tensorscope.onnx.reader.weights import to_numpy

# Before the name of a tensor as the reference's layers read it, and as one of them makes it.
_OURS, _MADE = "reference::", "made::"
_HALVED = "half::"  # before that of a float32 input or output, in half precision
_LARGE = 1024  # elements. Shape inference reads small tensors, so they have to be in the graph

_Maker = tuple[onnx.NodeProto, list[str]]  # a node, and all the tensors that it reads


class Splice:
    """The candidate's graph, with some of the reference's layers in the place of its own."""

    def __init__(self, reference: ir.Model, candidate: ir.Model, changed: ChangedLayers) -> None:
        self._changed = changed
        self._makers: dict[str, _Maker] = {}
        for node in candidate.graph:
            maker = ir.serde.serialize_node(node), [_name(x) for x in reads(node)]
            self._makers |= {_name(x): maker for x in node.outputs}
        shared = {x.name for x in changed.counterparts}
        for node in (x for layer in changed.layers for x in layer.nodes):
            proto = ir.serde.serialize_node(node)
            proto.name = _OURS + proto.name
            proto.input[:] = [x and _OURS + x for x in proto.input]
            proto.output[:] = [x and (_MADE if x in shared else _OURS) + x for x in proto.output]
            self._makers |= dict.fromkeys(proto.output, (proto, list(proto.input)))
        self._stored = {
            prefix + name: value.const_value
            for prefix, model in (("", candidate), (_OURS, reference))
            for name, value in model.graph.initializers.items()
        }
        self._weights: dict[str, tuple[onnx.TensorProto, ort.OrtValue | None]] = {}
        self._empty = _without_nodes(reference, candidate)

    def run(
        self, kept: Collection[Layer], feeds: Mapping[str, torch.Tensor], with_casts: bool
    ) -> UntracedOutputs:
        """With onnxruntime's default optimisations. It raises what onnxruntime does.

        Args:
            kept: The layers to leave in float.
            feeds: The file's inputs.
            with_casts: Whether all that those read and make passes through half precision.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        makers = self._makers | {
            x.output[0]: (x, [*x.input]) for x in self._joints(kept, with_casts)
        }
        needed, taken = [x.name for x in model.graph.output], set[str]()
        large: dict[str, ort.OrtValue] = {}
        while needed:
            if (name := needed.pop()) in taken:
                continue
            taken.add(name)
            if name in self._stored and name not in feeds:
                proto, value = self._weight(name)
                model.graph.initializer.append(proto)
                large |= {} if value is None else {name: value}
            elif name and name in makers:
                node, inputs = makers[name]
                model.graph.node.append(node)
                # One of a node's several outputs may have another maker now.
                outputs = [
                    x if not x or makers[x][0] is node else f"unused::{x}" for x in node.output
                ]
                model.graph.node[-1].output[:] = outputs
                taken.update(outputs)
                needed += inputs
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.disable_prepacking", "1")  # it runs only once
        if large:
            options.add_external_initializers(list(large), list(large.values()))
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return UntracedOutputs({output_label(x): y for x, y in run_session(session, feeds).items()})

    def _joints(self, chosen: Collection[Layer], with_casts: bool) -> Iterator[onnx.NodeProto]:
        """The nodes that lead into the reference's layers and out of them."""
        kept, counterparts = set(chosen), self._changed.counterparts
        for layer in self._changed.layers:
            kept |= {layer} if layer.follows in kept else set()
        # A tensor stays rounded as long as a quantised layer makes it or reads it.
        lowered = [x for x in self._changed.layers if x not in kept]
        rounded = {x for y in lowered for x in (*y.outputs, *(() if y.follows else y.inputs))}
        rounded = {x for x in rounded if x in counterparts and counterparts[x].rounded}
        ours = {x for layer in kept for x in layer.outputs}
        for value in {x for layer in kept for x in (*layer.inputs, *layer.outputs)}:
            if (theirs := counterparts.get(value)) is None:
                continue
            name, plain = _name(value), theirs.plain
            integers = [*map(_name, theirs.integers)]
            # onnxconverter-common gives an output in half precision once its node is blocked.
            is_cast = with_casts or (value.is_graph_output() and not self._changed.keeps_casts)
            if is_cast and plain and value.dtype == ir.DataType.FLOAT:
                yield from _through_half(name, plain, is_made=value in ours)
                continue
            if value in ours and plain:
                yield _cast(_MADE + name, _name(plain), plain.dtype)
            if value in ours and integers:
                yield make_node("QuantizeLinear", [_MADE + name, *integers[1:]], integers[:1])
            if value in rounded:
                yield _cast(_name(theirs.rounded[0]), _OURS + name, value.dtype)
                continue
            yield from (_cast(_name(plain), _name(x), None) for x in theirs.rounded)
            if value in ours:
                yield _cast(_MADE + name, _OURS + name, None)
            elif plain:
                yield _cast(_name(plain), _OURS + name, value.dtype)
            else:
                yield make_node("DequantizeLinear", integers, [_OURS + name])

    def _weight(self, name: str) -> tuple[onnx.TensorProto, ort.OrtValue | None]:
        """A large one is handed to each session as it lies in memory."""
        if name not in self._weights:
            stored = self._stored[name]
            assert stored is not None
            array = np.asarray(to_numpy(stored), order="C")
            if array.size < _LARGE or array.dtype.isbuiltin != 1:
                self._weights[name] = onnx.numpy_helper.from_array(array, name), None
            else:
                proto = onnx.TensorProto(name=name, dims=array.shape, data_type=stored.dtype)
                proto.data_location = onnx.TensorProto.EXTERNAL
                proto.external_data.add(key="location", value="memory")
                self._weights[name] = proto, ort.OrtValue.ortvalue_from_numpy(array)
        return self._weights[name]


def _without_nodes(reference: ir.Model, candidate: ir.Model) -> onnx.ModelProto:
    model, graph = onnx.ModelProto(ir_version=max(candidate.ir_version, 4)), candidate.graph
    model.graph.name = "spliced"
    model.graph.input.extend(
        ir.serde.serialize_value(x) for x in graph.inputs if not x.is_initializer()
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=x.name) for x in graph.outputs)
    for domain, version in (reference.opset_imports | candidate.opset_imports).items():
        model.opset_import.add(domain=domain, version=version)
    functions = reference.functions | candidate.functions
    model.functions.extend(map(ir.serde.serialize_function, functions.values()))
    return model


def _through_half(name: str, plain: ir.Value, is_made: bool) -> Iterator[onnx.NodeProto]:
    """The casts from where a tensor is made to both sides' readers."""
    half = _name(plain) if plain.dtype in HALF else _HALVED + name
    if is_made or plain.dtype not in HALF:
        dtype = plain.dtype if plain.dtype in HALF else ir.DataType.FLOAT16
        yield _cast(_MADE + name if is_made else _name(plain), half, dtype)
    if is_made and plain.dtype not in HALF:
        yield _cast(half, _name(plain), plain.dtype)
    yield _cast(half, _OURS + name, ir.DataType.FLOAT)


def _cast(source: str, result: str, dtype: ir.DataType | None) -> onnx.NodeProto:
    if dtype is None or not dtype.is_floating_point():
        return make_node("Identity", [source], [result])
    return make_node("Cast", [source], [result], to=int(dtype))


def _name(value: ir.Value | None) -> str:
    return (value.name if value is not None else "") or ""
