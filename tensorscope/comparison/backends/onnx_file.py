"""Runs an ONNX file for a comparison. Its values are onnxruntime's, never our translation's."""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from tqdm.auto import tqdm

from tensorscope.comparison.backends import onnx_node_runner
from tensorscope.comparison.backends.onnx_inputs import feeds
from tensorscope.comparison.backends.onnx_node_runner import (
    NodeRunner,
    as_tensor,
    as_value,
    constant,
    reads,
)
from tensorscope.comparison.outline import (
    Activation,
    Crash,
    Operation,
    OutlineCall,
    RunOutline,
    UsedWeight,
    Visit,
)
from tensorscope.errors import TensorscopeError
from tensorscope.onnx.hierarchy.parameters import Place, places, stored_tensor
from tensorscope.onnx.hierarchy.scopes import Calls, origins
from tensorscope.onnx.hierarchy.structure import structure_of
from tensorscope.onnx.reader.model_reader import check_external_data
from tensorscope.onnx.reader.weights import to_torch, torch_dtype
from tensorscope.record.graph import Cluster, Structure
from tensorscope.record.notation import listed
from tensorscope.record.steps import Site
from tensorscope.tracing.statistics import statistics

_Kind = ir.AttributeType
_PLAIN = (_Kind.INT, _Kind.FLOAT, _Kind.STRING, _Kind.INTS, _Kind.FLOATS)

_See = Callable[[ir.Value, torch.Tensor], bool]  # true if it may have written to the tensor


class OnnxBackend:
    def __init__(self, path: Path, model: ir.Model, arguments: Sequence[tuple[str, Any]]) -> None:
        check_external_data(model)
        self._path, self._model = path, model
        self._feeds, self._unused = feeds(model.graph, arguments)
        self._runner = NodeRunner(model, path.parent)
        self._nodes = [x for x in model.graph if not x.outputs or constant(x.outputs[0]) is None]
        self._activations: dict[ir.Value, Activation] = {}

    def survey(self) -> RunOutline:
        def see(value: ir.Value, tensor: torch.Tensor) -> bool:
            facts = tuple(tensor.shape), tensor.dtype, statistics(tensor)
            self._activations[value] = Activation(*facts, name=value.name or "", writable=True)
            return False

        self._activations = {}
        done, error = self._execute(see, self._path.name)
        run = _Outline(self._path.name, self._model, self._activations).of(self._nodes[: done + 1])
        if error is not None:
            failed = run.operations[done]
            run.crash = Crash(error, failed.call.path, failed.name, done, failed.site)
            for call in failed.call.with_parents():
                call.outputs.clear()
        if self._unused:
            run.notes.append(f"The file has no input for {listed(f'`{x}`' for x in self._unused)}.")
        return run

    def visit(self, activations: Collection[Activation], visit: Visit) -> None:
        """Run again and show each point as it is made. What `visit` writes to it goes on."""

        def see(value: ir.Value, tensor: torch.Tensor) -> bool:
            activation = self._activations.get(value)
            if (
                activation is None
                or activation not in activations
                or activation.shape != tensor.shape
            ):
                return False
            visit(activation, tensor)
            return True

        self._execute(see)

    def optimised_outputs(self) -> dict[str, torch.Tensor] | Crash:
        """From one session with onnxruntime's own settings, which is what gets deployed."""
        try:
            session = onnx_node_runner.session(self._path, self._path.parent, optimised=True)
            given = {name: as_value(x) for name, x in self._feeds.items()}
            results = map(as_tensor, session.run_with_ort_values(None, given))
        except Exception as error:
            return Crash(error.with_traceback(None), op="optimised run")
        pairs = zip(session.get_outputs(), results, strict=True)
        return {f"[{x.name!r}]": tensor.clone() for x, tensor in pairs if tensor is not None}

    def structure(self) -> Structure:
        return structure_of(self._model)

    def _execute(self, see: _See, title: str = "") -> tuple[int, Exception | None]:
        """How many nodes ran, and the error of the next."""
        graph, live = self._model.graph, {}
        last_read = {value: node for node in self._nodes for value in reads(node)}
        for value in graph.inputs:
            if value.name in self._feeds:
                see(value, tensor := self._feeds[value.name].clone())
                live[value] = as_value(tensor)
        for value in graph.outputs:
            if (stored := constant(value)) is not None:
                see(value, to_torch(stored))
        nodes = tqdm(self._nodes, title, unit=" nodes", delay=2, leave=False, disable=not title)
        for number, node in enumerate(nodes):
            try:
                made = self._runner.run(node, live)
            except TensorscopeError:
                raise
            except Exception as error:
                return number, error.with_traceback(None)
            for value, result in made.items():
                shown = as_tensor(result)
                live[value] = as_value(shown) if shown is not None and see(value, shown) else result
            for value in (*reads(node), *made):
                if last_read.get(value, node) is node:
                    live.pop(value, None)
        return len(self._nodes), None


class _Outline:
    def __init__(self, name: str, model: ir.Model, activations: dict[ir.Value, Activation]) -> None:
        self._run, self._graph, self._activations = (
            RunOutline(name, is_onnx=True),
            model.graph,
            activations,
        )
        self._origins = origins(model)
        stored = places(model, self._origins).items()
        self._weights = {value: x for value, place in stored if (x := _weight(value, place))}
        self._calls: dict[Cluster, OutlineCall] = {}

    def of(self, nodes: Sequence[ir.Node]) -> RunOutline:
        run = self._run
        for node in nodes:
            run.add(self._operation(node))
        outputs = (
            (x.name, self._activations[x]) for x in self._graph.outputs if x in self._activations
        )
        run.root.outputs = {f"[{name!r}]": activation for name, activation in outputs}
        results = set(run.root.outputs.values())
        for call in run.calls:
            inside = set(call.operations)
            for operation in call.operations:
                call.inputs |= {x.name: x for x in operation.inputs if x.producer not in inside}
                for activation in operation.outputs:
                    if activation in results or not inside.issuperset(activation.consumers):
                        call.outputs[activation.name] = activation
        return run

    def _operation(self, node: ir.Node) -> Operation:
        origin = self._origins[node]
        attributes = {
            name: tuple(x.value) if isinstance(x.value, list) else x.value
            for name, x in node.attributes.items()
            if x.type in _PLAIN
        }
        place = self._call(origin.calls), Site(origin.file, origin.line or 0)
        operation = Operation(len(self._run.operations), node.op_type, *place, attributes)
        operation.node = node.name or ""
        operation.inputs = [self._activations[x] for x in reads(node) if x in self._activations]
        operation.weights = [self._weights[x] for x in reads(node) if x in self._weights]
        for value in node.outputs:
            activation = self._activations.setdefault(value, Activation((), torch.bool, None))
            activation.producer = operation
            operation.outputs.append(activation)
        return operation

    def _call(self, clusters: Calls) -> OutlineCall:
        call = self._run.root
        for cluster in clusters:
            if cluster not in self._calls:
                self._calls[cluster] = OutlineCall(cluster.module, cluster.kind, call)
                self._run.calls.append(self._calls[cluster])
            call = self._calls[cluster]
        return call


def _weight(value: ir.Value, place: Place) -> UsedWeight | None:
    stored = stored_tensor(value)
    if stored is None or place.category == "constant" or stored.dtype == ir.DataType.STRING:
        return None
    shape = tuple(stored.shape.numpy())[:: -1 if place.transposed else 1]
    read = functools.partial(_read, stored, place.transposed)
    return UsedWeight(place.path, shape, torch_dtype(stored.dtype), read)


def _read(stored: ir.TensorProtocol, transposed: bool) -> torch.Tensor:
    return to_torch(stored).T if transposed else to_torch(stored)
