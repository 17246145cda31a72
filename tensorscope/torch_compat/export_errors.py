"""Reads from an error of `torch.onnx.export` where in the model it failed.

Neither exporter puts that into its error, so it is taken from the variables of the traceback.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from tensorscope.record.exceptions import exception_chain, message_of, traceback_entries
from tensorscope.torch_compat.internals import module_call_in

_PYTHON_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_SCRIPT_FRAME = re.compile(r"^(.*)\((\d+)\): (?!<op>)", re.MULTILINE)
_INNER_FRAME = re.compile(r"^(.*)\((\d+)\): ", re.MULTILINE)
_LEFT_OVER = re.compile(r"ONNX export failed: Couldn't export (?:Python )?operator (\S+)")
_COLOUR = re.compile(r"\x1b\[\d+m")


@dataclass(frozen=True)
class ExportFailure:
    """Where an export failed, as far as its error tells.

    Attributes:
        reason: What went wrong, without the exporter's general advice.
        op: The ATen op that could not be translated, or "" if the model could not be captured.
        module: The path of the innermost module.
        frames: The files and lines that led there, outermost first.
        function: The name of the torch function that the op came from, if it is known.
        needs_value: Python asked for a tensor's value, which a capture does not have.
        is_exporters: False for an error that the exporter only let through.
    """

    reason: str
    op: str
    module: str
    frames: tuple[tuple[str, int], ...]
    function: str = ""
    needs_value: bool = False
    is_exporters: bool = True


def export_failure(error: BaseException) -> ExportFailure | None:
    """None for an error that did not come out of an export."""
    outer = [entry.tb_frame for entry in traceback_entries(error)]
    call = next((frame for frame in outer if _is_export(frame)), None)
    if call is None:
        return None
    chain, model = exception_chain(error, explicit=True), call.f_locals.get("model")
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    entries = [entry for link in chain for entry in traceback_entries(link)]
    message = _COLOUR.sub("", message_of(chain[-1])).strip()
    reason = " ".join(message.partition("\n\n")[0].split()) or type(chain[-1]).__name__
    for node in _nodes([entry.tb_frame for entry in entries]):
        if isinstance(node, torch.Node):
            frames = _SCRIPT_FRAME.findall(str(node.sourceRange()))[::-1]
            op, module = node.kind(), _script_module(node.scopeName(), list(modules))
        else:
            frames = _PYTHON_FRAME.findall(node.meta.get("stack_trace") or "")
            module, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
            op = str(node.target).removesuffix(".default")
        _, function = getattr(node, "meta", {}).get("torch_fn") or ("", "")
        lines = tuple((file, int(line)) for file, line in frames)
        return ExportFailure(reason, op, module, lines, function.rpartition(".")[2])
    paths = {id(module): path for path, module in modules.items()}
    calls = filter(None, (module_call_in(entry.tb_frame) for entry in entries))
    *_, module = ["", *(paths[id(called)] for called, *_ in calls if id(called) in paths)]
    if left := _LEFT_OVER.match(message):  # in an autograd function, whose ops have no scope
        lines = tuple((file, int(line)) for file, line in _INNER_FRAME.findall(message)[:1])
        return ExportFailure("ONNX has no operator for it", left[1], module, lines)
    inner = entries[outer.index(call) :]
    lines = tuple((entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in inner)
    needs_value = any(type(link).__name__ == "GuardOnDataDependentSymNode" for link in chain)
    is_own = isinstance(error, torch.onnx.OnnxExporterError)
    return ExportFailure(reason, "", module, lines, needs_value=needs_value, is_exporters=is_own)


def _is_export(frame: FrameType) -> bool:
    return frame.f_code.co_name == "export" and frame.f_globals.get("__name__") == "torch.onnx"


def _nodes(frames: Sequence[FrameType]) -> Iterator[Any]:
    """The nodes that were being translated or decomposed, innermost first."""
    for frame in reversed(frames):
        if str(frame.f_globals.get("__name__")).startswith(("torch.onnx.", "torch.fx.interpreter")):
            node = frame.f_locals.get("node")
            if isinstance(node, torch.Node) or getattr(node, "op", None) == "call_function":
                yield node


def _script_module(scope: str, paths: Sequence[str]) -> str:
    """The older exporter names each module by the tail of its path, after its class and `::`."""
    path = ""
    for tail in filter(None, (part.rpartition("::")[2] for part in scope.split("/"))):
        inside = (x for x in paths if x.startswith(f"{path}." if path else ""))
        path = min((x for x in inside if f".{x}".endswith(f".{tail}")), key=len, default=path)
    return path
