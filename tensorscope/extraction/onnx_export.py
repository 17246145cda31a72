"""An extracted function as an ONNX model, or as a local function of one."""

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import nn

from tensorscope.errors import UsageError, warn
from tensorscope.extraction.signature import Signature
from tensorscope.record.notation import counted, listed, shortened

DOMAIN = "tensorscope"
_TRAINING_NORM = "batch_norm_legit_functional"
_FIRST_WITH_FUNCTIONS = 8  # of the IR versions


def export(
    body: nn.Module, signature: Signature, examples: Sequence[torch.Tensor], opset: int | None
) -> Any:
    """The exporter's program."""
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                body,
                tuple(x.detach() for x in examples),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason: BaseException = error
        while reason.__cause__ is not None:
            reason = reason.__cause__
        raise UsageError(
            f"torch cannot export {signature.name} to ONNX: {shortened(str(reason), 300)}"
        ) from error
    if any(_TRAINING_NORM in str(node.target) for node in program.exported_program.graph.nodes):
        warn(
            f"{signature.name} has a batch norm in train mode, which torch exports as in eval "
            "mode. The ONNX model gives other numbers."
        )
    if all(port.dtype != torch.float64 for port in signature.outputs):
        _narrow_error_functions(program.model.graph)
    _name_ports(program.model.graph, signature)
    return program


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter talks about itself, and the body's mode is the trace's, not an oversight."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _narrow_error_functions(graph: ir.Graph) -> None:
    """A loaded ONNX file computes its GELU in float64, for which onnxruntime has no Erf."""
    for node in [x for x in graph if x.op_type in ("Erf", "Gelu")]:
        wide = node.inputs[0]
        if wide is not None and wide.dtype == ir.DataType.DOUBLE:
            down = ir.node("Cast", [wide], {"to": ir.DataType.FLOAT})
            narrow = ir.node(node.op_type, down.outputs, dict(node.attributes))
            up = ir.node("Cast", narrow.outputs, {"to": ir.DataType.DOUBLE})
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], [down, narrow, up], node.outputs, up.outputs
            )


def _name_ports(graph: ir.Graph, signature: Signature) -> None:
    """Given the names, the exporter would let `add` stand for both an input and an inner value."""
    for place, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:place]:
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[place] = copy.outputs[0]
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
    names = [port.name for port in (*signature.inputs, *signature.outputs)]
    made = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.initializers.values(), *made):
        if value.name in names:
            value.name = f"{value.name}/inner"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name


def save(program: Any, path: Path) -> None:
    """Past 2 GB, the weights are a second file beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as staging:
        program.save(Path(staging, path.name))
        for file in sorted(Path(staging).iterdir(), reverse=True):
            os.replace(file, path.parent / file.name)


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), None)


def as_function(
    exported: onnx.ModelProto, name: str, known: list[onnx.FunctionProto]
) -> onnx.FunctionProto:
    """The one among `known` that does the same under this name, or else a new one, appended."""
    graph = exported.graph
    # A function has no initializers.
    nodes = [onnx.helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer]
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, which name files of this machine
    function = onnx.helper.make_function(
        DOMAIN,
        name,
        [x.name for x in graph.input],
        [x.name for x in graph.output],
        [*nodes, *graph.node],
        sorted(exported.opset_import, key=lambda x: x.domain),
    )
    taken, number = {x.name: x for x in known if x.domain == DOMAIN}, 1
    while function.name in taken:
        if taken[function.name] == function:
            return taken[function.name]
        number += 1
        function.name = f"{name}_{number}"
    known.append(function)
    return function


def call_of(name: str, signature: Signature, inputs: Sequence[torch.Tensor]) -> Any:
    """During an export, a node that calls a local function."""
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}",
        inputs,
        dtypes=[port.dtype for port in signature.outputs],
        shapes=[port.shape or () for port in signature.outputs],
        version=1,
    )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def install(
    model: onnx.ModelProto, function: onnx.FunctionProto, known: Sequence[onnx.FunctionProto]
) -> None:
    """Add the function and those among `known` that it calls, where the model lacks them."""
    if any((x.domain, x.name) == (function.domain, function.name) for x in model.functions):
        return
    called = {(node.domain, node.op_type) for node in function.node}
    for other in known:
        if (other.domain, other.name) in called:
            install(model, other, known)
    model.functions.append(function)
    model.ir_version = max(model.ir_version, _FIRST_WITH_FUNCTIONS)
    for opset in (*function.opset_import, onnx.helper.make_opsetid(function.domain, 1)):
        if all(x.domain != opset.domain for x in model.opset_import):
            model.opset_import.append(opset)


def check_wiring(
    graph: onnx.GraphProto, signature: Signature, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    for role, names, ports in (
        ("input", inputs, signature.inputs),
        ("output", outputs, signature.outputs),
    ):
        if len(names) != len(ports) or not all(isinstance(name, str) and name for name in names):
            raise UsageError(
                f"{signature.name} has {counted(len(ports), role)}, so `{role}s` needs as many "
                f"names of values; got {list(names)}."
            )
    values = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    values.update(name for node in graph.node for name in node.output)
    if unknown := [repr(name) for name in inputs if name not in values]:
        raise UsageError(f"The model has no value called {listed(unknown, 'or')}.")
    if taken := {repr(x) for x in outputs if x in values or outputs.count(x) > 1}:
        raise UsageError(f"Each output needs a new name, and {listed(sorted(taken))} is taken.")
    if any(x in inputs for at in _waiting_for(graph, outputs) for x in graph.node[at].output):
        raise UsageError("The call would make a cycle: an input is computed from an output.")


def add_call(
    graph: onnx.GraphProto, name: str, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """Nodes that were waiting for its outputs move behind it, to keep the graph in order."""
    waiting = _waiting_for(graph, outputs)
    call = onnx.helper.make_node(name, inputs, outputs, f"{name}/{outputs[0]}", domain=DOMAIN)
    graph.node.extend([call, *(graph.node[at] for at in waiting)])
    for at in reversed(waiting):
        del graph.node[at]


def _waiting_for(graph: onnx.GraphProto, values: Sequence[str]) -> list[int]:
    missing, places = set(values), []
    for at, node in enumerate(graph.node):
        if not missing.isdisjoint(_reads(node)):
            missing.update(filter(None, node.output))
            places.append(at)
    return places


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _reads(inner))
