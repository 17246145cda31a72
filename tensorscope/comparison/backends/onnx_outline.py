"""The outline of an ONNX file's run."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch

from tensorscope.comparison.backends.onnx_layers import Layers, original_name
from tensorscope.comparison.outline import (
    Activation,
    Operation,
    OutlineCall,
    RunOutline,
    UsedWeight,
)
from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.hierarchy.parameters import Place, places
from tensorscope.onnx.hierarchy.scopes import origins
from tensorscope.onnx.hierarchy.structure import is_attached, structure_of
from tensorscope.onnx.reader.weights import to_torch, torch_dtype
from tensorscope.record.steps import Site


def onnx_outline(
    name: str, model: ir.Model, ran: Sequence[ir.Node], seen: dict[ir.Value, Activation]
) -> RunOutline:
    """`seen` has the inputs and results of the nodes that `ran`, as far as they are tensors."""
    structure, origin_of = structure_of(model), origins(model)
    run = RunOutline(name, structure, is_onnx=True)
    stored = places(model, origin_of)
    holders = {value.producer() for value, place in stored.items() if is_attached(value, place)}
    nodes = dict(zip((x for x in model.graph if x not in holders), structure.nodes, strict=False))
    weights = {x: y for x, place in stored.items() if (y := _weight(x, place))}
    layers = Layers(ran, seen, stored, weights)
    calls = {"": run.root}
    for cluster in structure.clusters:
        calls[cluster.name] = OutlineCall(cluster.module, cluster.kind, calls[cluster.parent])
    for index, node in enumerate(ran):
        if node in layers.hidden:
            continue
        site = Site(origin_of[node].file, origin_of[node].line or 0)
        inputs, used = layers.inputs(node), layers.weights(node)
        shown = replace(nodes[node], op=layers.op(node))
        operation = Operation(index, shown, calls[shown.cluster], site, inputs, used)
        operation.roundings = layers.roundings(node)
        entered = [x for x in operation.call.with_parents() if x.parent and not x.operations]
        run.calls += reversed(entered)
        run.add(operation)
        for value in layers.results(node):
            operation.outputs.append(seen.setdefault(value, Activation((), torch.bool, None)))
            seen[value].producer, seen[value].name = operation, original_name(seen[value].name)
    run.root.outputs = {output_label(x.name): seen[x] for x in model.graph.outputs if x in seen}
    results = set(run.root.outputs.values())
    for call in run.calls:
        _find_boundary(call, results)
    return run


def output_label(name: str | None) -> str:
    return f"[{name!r}]"


def _find_boundary(call: OutlineCall, results: set[Activation]) -> None:
    """A scope has no arguments or results but what crosses its edge."""
    inside = set(call.operations)
    for operation in call.operations:
        call.inputs |= {x.name: x for x in operation.inputs if x.producer not in inside}
        leaving = (x for x in operation.outputs if x in results or not inside >= {*x.consumers})
        call.outputs |= {x.name: x for x in leaving}


def _weight(value: ir.Value, place: Place) -> UsedWeight | None:
    stored = constant(value)
    if stored is None or place.category == "constant" or stored.dtype == ir.DataType.STRING:
        return None
    shape = tuple(stored.shape.numpy())[:: -1 if place.transposed else 1]
    read = functools.partial(_read, stored, place.transposed)
    return UsedWeight(place.path, shape, torch_dtype(stored.dtype), read)


def _read(stored: ir.TensorProtocol, transposed: bool) -> torch.Tensor:
    return to_torch(stored).T if transposed else to_torch(stored)
