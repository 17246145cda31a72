"""Runs an ONNX file for a comparison. Its values are onnxruntime's, never our translation's."""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from tqdm.auto import tqdm

from tensorscope.comparison.backends import onnx_node_runner
from tensorscope.comparison.backends.onnx_inputs import feeds
from tensorscope.comparison.backends.onnx_node_runner import as_tensor, as_value, reads
from tensorscope.comparison.backends.onnx_outline import onnx_outline, output_label
from tensorscope.comparison.backends.protocol import UntracedOutputs, Visit
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.errors import TensorscopeError
from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.model_file import check_external_data
from tensorscope.onnx.reader.weights import to_torch
from tensorscope.record.notation import listed
from tensorscope.tracing.statistics import statistics

_See = Callable[[ir.Value, torch.Tensor], bool]  # true if it may have written to the tensor


class OnnxBackend:
    """The `Backend` for an ONNX file. `arguments` has each with its name, if it has one."""

    def __init__(self, path: Path, model: ir.Model, arguments: Sequence[tuple[str, Any]]) -> None:
        check_external_data(model)
        self._path, self._model = path, model
        self._feeds, self._unused = feeds(model.graph, arguments)
        self._runner = onnx_node_runner.NodeRunner(model, path.parent)
        self._nodes = [x for x in model.graph if not x.outputs or constant(x.outputs[0]) is None]
        self._activations: dict[ir.Value, Activation] = {}

    def outline(self) -> RunOutline:
        def see(value: ir.Value, tensor: torch.Tensor) -> bool:
            facts = tuple(tensor.shape), tensor.dtype, statistics(tensor)
            self._activations[value] = Activation(*facts, name=value.name or "", writable=True)
            return False

        self._activations = {}
        done, error = self._execute(see, self._path.name)
        run = onnx_outline(self._path.name, self._model, self._nodes[: done + 1], self._activations)
        if error is not None:
            failed = run.operations[done]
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
        try:
            given = {name: as_value(x) for name, x in self._feeds.items()}
            results = map(as_tensor, self._whole.run_with_ort_values(None, given))
        except Exception as error:
            return Crash(error.with_traceback(None))
        pairs = zip(self._whole.get_outputs(), results, strict=True)
        return UntracedOutputs({output_label(x.name): y.clone() for x, y in pairs if y is not None})

    @functools.cached_property
    def _whole(self) -> ort.InferenceSession:
        """One session with onnxruntime's own settings, which is what gets deployed."""
        return onnx_node_runner.session(self._path, self._path.parent, optimised=True)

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
        hidden = None if title else True  # None hides it from a redirected log
        nodes = tqdm(self._nodes, title, unit=" nodes", delay=2, leave=False, disable=hidden)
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
