"""Runs an ONNX file for a comparison. Its values are onnxruntime's, never our translation's."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from tqdm.auto import tqdm

from tensorscope.comparison.backends import onnx_node_runner
from tensorscope.comparison.backends.onnx_branches import inline_branch, is_if
from tensorscope.comparison.backends.onnx_errors import readable_error
from tensorscope.comparison.backends.onnx_inputs import feeds
from tensorscope.comparison.backends.onnx_node_runner import as_tensor, as_value, reads
from tensorscope.comparison.backends.onnx_outline import onnx_outline, output_label
from tensorscope.comparison.backends.onnx_rewrites import with_float_layers
from tensorscope.comparison.backends.onnx_settings import settings_of
from tensorscope.comparison.backends.protocol import UntracedOutputs, Visit
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.errors import TensorscopeError
from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.model_file import check_external_data
from tensorscope.onnx.reader.sources import OnnxSource, folder_of, name_of
from tensorscope.onnx.reader.weights import to_torch
from tensorscope.record.notation import listed
from tensorscope.tracing.statistics import statistics

_See = Callable[[ir.Value, torch.Tensor], bool]  # true if it may have written to the tensor


class OnnxBackend:
    """The `Backend` for an ONNX file. `arguments` has each with its name, if it has one."""

    def __init__(
        self, source: OnnxSource, model: ir.Model, arguments: Sequence[tuple[str, Any]]
    ) -> None:
        check_external_data(model)
        model = with_float_layers(model)
        self._source, self._name = source, name_of(source)
        self._model = model.clone() if any(map(is_if, model.graph)) else model  # branches go in
        self._feeds, self._unused = feeds(model.graph, arguments)
        self._runner = onnx_node_runner.NodeRunner(model, folder_of(source))
        self._nodes = _running_nodes(self._model.graph)
        self._activations: dict[ir.Value, Activation] = {}

    def outline(self) -> RunOutline:
        def see(value: ir.Value, tensor: torch.Tensor) -> bool:
            facts = tuple(tensor.shape), tensor.dtype, statistics(tensor)
            self._activations[value] = Activation(*facts, name=value.name or "", writable=True)
            return False

        self._activations = {}
        done, error = self._execute(see, self._name)
        run = onnx_outline(self._name, self._model, self._nodes[: done + 1], self._activations)
        nodes, opsets = self._nodes, self._model.opset_imports
        run.settings = lambda operation: settings_of(nodes[operation.index], opsets)
        if error is not None:
            failed = run.operations[-1]
            run.crash = Crash(error, failed.call.path, failed.name, done, failed.site)
            for call in failed.call.with_parents():
                call.outputs.clear()
        if self._unused:
            run.notes.append(f"The file has no input for {listed(f'`{x}`' for x in self._unused)}.")
        return run

    def visit(self, activations: Collection[Activation], visit: Visit) -> None:
        def see(value: ir.Value, tensor: torch.Tensor) -> bool:
            known = self._activations.get(value)
            if known is None or known not in activations or known.shape != tensor.shape:
                return False
            visit(known, tensor)
            return True

        self._execute(see)

    def run_untraced(self, in_callers_modes: bool) -> UntracedOutputs | Crash:
        def unsaturated() -> UntracedOutputs | Crash:
            return self._run_whole(self._feeds, unsaturated=True)

        result = self._run_whole(self._feeds)
        return result if isinstance(result, Crash) else replace(result, unsaturated=unsaturated)

    def run_on(self, arguments: Sequence[tuple[str, Any]]) -> UntracedOutputs | Crash:
        """As `run_untraced`, on other arguments. Raises `UsageError` if they do not fit."""
        return self._run_whole(feeds(self._model.graph, arguments)[0])

    def _run_whole(
        self, inputs: Mapping[str, torch.Tensor], unsaturated: bool = False
    ) -> UntracedOutputs | Crash:
        try:
            whole = (
                onnx_node_runner.session(self._source, optimised=True, unsaturated=True)
                if unsaturated
                else self._whole
            )
            results = onnx_node_runner.run_session(whole, inputs)
        except Exception as error:
            return Crash(readable_error(error))
        return UntracedOutputs({output_label(name): x for name, x in results.items()})

    @functools.cached_property
    def _whole(self) -> ort.InferenceSession:
        """One session with onnxruntime's own settings, which is what gets deployed."""
        return onnx_node_runner.session(self._source, optimised=True)

    def _execute(self, see: _See, title: str = "") -> tuple[int, Exception | None]:
        """How many nodes ran, and the error of the next. An `If` gives way to its branch."""
        graph, live = self._model.graph, {}
        for value in graph.inputs:
            if value.name in self._feeds:
                see(value, tensor := self._feeds[value.name].clone())
                live[value] = as_value(tensor)
        for value in graph.outputs:
            if (stored := constant(value)) is not None:
                see(value, to_torch(stored))
        last_read, number = _last_reads(self._nodes), 0
        hidden = None if title else True  # None hides it from a redirected log
        total = len(self._nodes)
        with tqdm(None, title, total, unit=" nodes", delay=2, leave=False, disable=hidden) as bar:
            while number < len(self._nodes):
                node = self._nodes[number]
                if is_if(node) and (condition := _condition(node, live)) is not None:
                    inline_branch(node, condition)
                    self._nodes = _running_nodes(graph)
                    last_read, bar.total = _last_reads(self._nodes), len(self._nodes)
                    continue
                try:
                    made = self._runner.run(node, live)
                except TensorscopeError:
                    raise
                except Exception as error:
                    return number, readable_error(error, node.name or "")
                for value, result in made.items():
                    shown = as_tensor(result)
                    live[value] = result
                    if shown is not None and see(value, shown):
                        live[value] = as_value(shown)
                for value in (*reads(node), *made):
                    if last_read.get(value, node) is node:
                        live.pop(value, None)
                number += 1
                bar.update()
        return number, None


def _running_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [x for x in graph if not x.outputs or constant(x.outputs[0]) is None]


def _last_reads(nodes: Sequence[ir.Node]) -> dict[ir.Value, ir.Node]:
    return {value: node for node in nodes for value in reads(node)}


def _condition(node: ir.Node, live: Mapping[ir.Value, ort.OrtValue]) -> bool | None:
    """None if it is no single boolean, which is for onnxruntime to refuse."""
    (value,) = node.inputs
    assert value is not None
    stored = constant(value)
    tensor = as_tensor(live[value]) if stored is None or value in live else to_torch(stored)
    is_valid = tensor is not None and tensor.numel() == 1 and tensor.dtype == torch.bool
    return bool(tensor) if is_valid else None
