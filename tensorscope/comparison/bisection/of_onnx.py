"""Bisects a quantised or half-precision ONNX file against the float file that it was made from."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from tensorscope.comparison.backends.onnx_file import OnnxBackend
from tensorscope.comparison.backends.onnx_inputs import feeds
from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.bisection.onnx_layers import ChangedLayers, Layer
from tensorscope.comparison.bisection.onnx_splice import Splice
from tensorscope.comparison.bisection.output_error import OutputError, returned
from tensorscope.comparison.bisection.plan import Change, Part, Plan
from tensorscope.comparison.bisection.search import Choice, fewest, nearest, plan_rows, within_reach
from tensorscope.comparison.bisection.trials import trials
from tensorscope.comparison.outline import Crash
from tensorscope.errors import UsageError
from tensorscope.onnx.hierarchy.scopes import origins
from tensorscope.onnx.reader.proto_parser import parse
from tensorscope.onnx.reader.sources import OnnxSource, name_of
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened

_UNNAMED = (
    "Some of these nodes have no name in the reference, so no tool can be told of them. Name the "
    "nodes, convert the file again, and bisect that."
)
_ELSEWHERE = (
    "The rest of the error stays with every layer in float. It may come from the dtype of the "
    "file's inputs and outputs, from a Constant node, from inside a subgraph, or from a change "
    "other than of precision. `ts.compare` finds it."
)
_CASTS = (
    "onnxruntime's `convert_float_to_float16` casts to float16 and back even between two blocked "
    "nodes. `OnnxModel.convert_float_to_float16` and onnxconverter-common drop those casts, and "
    "without them the error is {:.3g} with `node_block_list={}`."
)


@dataclass(frozen=True)
class OnnxSide:
    """A file, and its inputs, each with its name if it has one."""

    source: OnnxSource
    model: ir.Model
    arguments: Sequence[tuple[str, Any]]

    @property
    def name(self) -> str:
        return name_of(self.source)

    def run(self) -> UntracedOutputs | Crash:
        return OnnxBackend(self.source, self.model, self.arguments).run_untraced(False)


def bisect_files(reference: OnnxSide, candidate: OnnxSide, target: float) -> Plan:
    expected = returned(reference.run(), "reference")
    outputs = returned(as_shipped := candidate.run(), "candidate")
    output_error = OutputError(expected, outputs)
    output_error.require_shapes(outputs)
    inputs, _ = feeds(candidate.model.graph, candidate.arguments)
    changed = ChangedLayers(reference.model.graph, candidate.model.graph)
    layers, splice = _parts(reference, changed), Splice(reference.model, candidate.model, changed)

    is_half = all(x.is_half for x in changed.layers)
    has_casts, notes = is_half and changed.keeps_casts, list(output_error.notes)

    @functools.cache
    def spliced_error(with_casts: bool, kept: frozenset[Part]) -> float:
        try:
            chosen = [layers[x] for x in kept]
            outcome = splice.run(chosen, inputs, with_casts) if kept else as_shipped
        except Exception as error:
            raise UsageError(
                f"The layers of {reference.name} do not fit into {candidate.name}. Is it "
                f"the very file that was converted? {shortened(message_of(error), 300)}"
            ) from None
        return output_error.of(outcome)

    with trials(functools.partial(spliced_error, False)) as error:
        original, choice = error(frozenset()), Choice()
        if original > target and not layers:
            raise UsageError(
                f"No layer of {reference.name} was found quantised or in half precision in "
                f"{candidate.name}. Pass the very file that was converted, as its tensors' "
                "names tie the two together. `ts.compare` finds other differences."
            )
        if original > target and (least := error(frozenset(layers))) < math.inf:
            choice = fewest(list(layers), error, within_reach(target, least))
        best, nodes = error(frozenset(choice.kept)), [y for x in choice.kept for y in x.nodes]
    # With the casts, more float layers can make more error, so those runs cannot rank them.
    with trials(functools.partial(spliced_error, has_casts)) as error:
        choice = nearest(choice, error, target) if has_casts else choice
        rows, reached = plan_rows(choice, error), error(frozenset(choice.kept))
    if reached > target:
        notes.append(_ELSEWHERE if best > target else _CASTS.format(best, json.dumps(nodes)))
    change: Change = "half file" if is_half else "quantised file"
    notes += [_UNNAMED] * any(not x.nodes for x in choice.kept)
    names = reference.name, candidate.name
    return Plan(*names, change, target, original, reached, rows, tuple(notes))


def _parts(reference: OnnxSide, changed: ChangedLayers) -> dict[Part, Layer]:
    origin_of = origins(reference.model)
    # Reading a file names the nodes that have no name, and no other tool knows those names.
    written = parse(reference.source).graph.node
    names = {output: node.name for node in written for output in node.output}
    parts = {}
    for layer in (x for x in changed.layers if x.follows is None):
        first = layer.named[0]
        nodes = (_as_told(x, names.get(x.outputs[0].name or "", ""), layer) for x in layer.named)
        told = tuple(filter(None, nodes))
        name = told[0] if told else first.name or ""
        part = Part(name, origin_of[first].module, first.op_type, told)
        parts[part] = layer
    return parts


def _as_told(node: ir.Node, name: str, layer: Layer) -> str:
    """`quantize_dynamic` turns a Gemm into a MatMul before it looks in `nodes_to_exclude`."""
    is_split = node.op_type == "Gemm" and any(
        x.op_type == "MatMulInteger" for x in layer.replacement
    )
    return f"{name}_MatMul" if name and is_split else name
