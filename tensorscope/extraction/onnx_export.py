"""An extracted function as an ONNX model."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from tensorscope.codegen.staging import staged
from tensorscope.errors import UsageError, warn
from tensorscope.extraction.assembly import flattened
from tensorscope.extraction.extracted import (
    ExtractedModule,
    examples_of,
    runs_module_copy,
    signature_of,
)
from tensorscope.extraction.signature import Signature
from tensorscope.record.exceptions import exception_chain, message_of
from tensorscope.record.notation import shortened
from tensorscope.record.paths import file_to_write

_TRAINING_NORM = "batch_norm_legit_functional"


def write_onnx(function: ExtractedModule, path: str | os.PathLike[str]) -> Path:
    """Past 2 GB, the weights are a second file beside it."""
    target = file_to_write(path, f"{function.name}.onnx")
    if os.path.isdir(target):
        raise UsageError(f"{target} is a folder. Name a file, such as {function.name}.onnx.")
    program, file = export(function, None), Path(os.path.realpath(target))
    with staged(file.parent, file.name) as staging:
        program.save(staging / file.name)
    return target


def export(function: ExtractedModule, opset: int | None) -> Any:
    """The exporter's program."""
    body, signature, examples = function.body, signature_of(function), examples_of(function).inputs
    if runs_module_copy(function):
        # The exporter cannot follow a module that reads values, even if those are only sizes.
        with contextlib.suppress(UsageError):
            return _export(body, signature, examples, opset)
        body = flattened(body, examples, function.name)
    return _export(body, signature, examples, opset)


def _export(
    body: nn.Module, signature: Signature, examples: Sequence[torch.Tensor], opset: int | None
) -> Any:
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
        reason = shortened(message_of(exception_chain(error, explicit=True)[-1]), 300)
        raise UsageError(f"torch cannot export {signature.name} to ONNX: {reason}") from error
    if any(_TRAINING_NORM in str(node.target) for node in program.exported_program.graph.nodes):
        warn(
            f"{signature.name} has a batch norm in train mode, which torch exports as in eval "
            "mode. The ONNX model gives other numbers."
        )
    if all(port.dtype != torch.float64 for port in signature.outputs):
        _compute_erf_in_float32(program.model.graph)
    _name_ports(program.model.graph, signature)
    return program


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the exporter's progress, and its warning about a train mode that is intended."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _compute_erf_in_float32(graph: ir.Graph) -> None:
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
