"""An extracted function as an ONNX model."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from tensorscope.checks.onnx_spec.exports import site_of, violation_of
from tensorscope.codegen.staging import staged
from tensorscope.errors import UsageError
from tensorscope.extraction.assembly import flattened
from tensorscope.extraction.bodies import GeneratedBody
from tensorscope.extraction.extracted import (
    ExtractedModule,
    examples_of,
    runs_module_copy,
    signature_of,
)
from tensorscope.extraction.onnx_guards import require_conditions, returning_conditions
from tensorscope.extraction.signature import Signature
from tensorscope.record.paths import file_to_write
from tensorscope.torch_compat.export_errors import export_failure
from tensorscope.torch_compat.onnx_translations import TRANSLATIONS
from tensorscope.tracing.source import place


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
    body = function.body
    if runs_module_copy(function):
        # The exporter cannot follow a module that reads values, even if those are only sizes.
        with contextlib.suppress(UsageError):
            return _export(function, body, opset)
        body = flattened(body, examples_of(function).inputs, function.name)
    return _export(function, body, opset)


def _export(function: ExtractedModule, body: nn.Module, opset: int | None) -> Any:
    signature, examples = signature_of(function), examples_of(function).inputs
    try:
        with _quietly(), returning_conditions(body) as conditions:
            program: Any = torch.onnx.export(
                body,
                tuple(x.detach() for x in examples),
                opset_version=opset,
                dynamo=True,
                verbose=False,
                custom_translation_table=TRANSLATIONS,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = _explained(error, function, body)
        raise UsageError(f"torch cannot export {signature.name} to ONNX. {reason}") from error
    if all(port.dtype != torch.float64 for port in signature.outputs):
        _compute_erf_in_float32(program.model.graph)
    require_conditions(program.model.graph, [line for _, line in conditions])
    _name_ports(program.model.graph, signature)
    return program


def _explained(error: Exception, function: ExtractedModule, body: nn.Module) -> str:
    """Where the traced model has the op that failed, and why it did."""
    failure = export_failure(error)
    assert failure is not None
    traced = body.traced_at(failure.frames) if isinstance(body, GeneratedBody) else None
    module, line = traced or (failure.module, place(site_of(failure)))
    if runs_module_copy(function):  # whose paths start at the copy
        module = ".".join(filter(None, [function.attributes["module"], *module.split(".")[1:]]))
    where = " ".join(filter(None, [module and f"in `{module}`", line and f"at {line}"]))
    violation = violation_of(failure)
    return " ".join(
        filter(None, [where and f"It fails {where}.", violation.details, violation.hint])
    )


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
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[index] = copy.outputs[0]
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
    names = [port.name for port in (*signature.inputs, *signature.outputs)]
    made = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.initializers.values(), *made):
        if value.name in names:
            value.name = f"{value.name}/inner"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
