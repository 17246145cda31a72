"""Gives an ONNX file the arguments that were written for the PyTorch model."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.errors import UsageError
from tensorscope.onnx.reader.weights import torch_dtype
from tensorscope.onnx.runtime.signature import Input, fitted, inputs_of
from tensorscope.record.notation import listed
from tensorscope.torch_compat.nesting import tensors_in


def feeds(
    graph: ir.Graph, arguments: Sequence[tuple[str, Any]]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The file's inputs, and the names of the tensors that it has no use for.

    An argument goes to the input of its name. The rest go in order, flattened as exporters do.
    """
    declared = inputs_of(graph)
    given: dict[str, Any] = {}
    loose: list[tuple[str, Any]] = []
    for name, argument in arguments:
        members = argument.items() if isinstance(argument, Mapping) else [(name, argument)]
        for key, member in members:
            if key in declared and not isinstance(member, list | tuple | None):
                given[key] = member
            else:
                is_number = isinstance(member, int | float)
                loose += [(key, member)] if is_number else tensors_in(member, str(key))
    waiting = [x for x in declared.values() if not x.has_default and x.name not in given]
    if len(loose) > len(waiting):  # an exporter bakes numbers and flags in
        loose = [(name, x) for name, x in loose if isinstance(x, torch.Tensor)]
    if missing := waiting[len(loose) :]:
        raise UsageError(f"Too few inputs for the file: nothing is left for {listed(missing)}.")
    given |= {x.name: argument for x, (_, argument) in zip(waiting, loose, strict=False)}
    unused = [name for name, _ in loose[len(waiting) :]]
    return {name: _fitted(declared[name], x) for name, x in given.items()}, unused


def _fitted(declared: Input, argument: Any) -> torch.Tensor:
    kind = declared.type
    if not isinstance(kind, ir.TensorType) or kind.dtype == ir.DataType.BFLOAT16:
        raise UsageError(f"A comparison cannot give onnxruntime the input {declared}.")
    dtype = torch_dtype(kind.dtype)
    if isinstance(argument, torch.Tensor):
        argument = argument.detach().cpu()
        cast = argument.to(dtype)
        if (dtype.is_floating_point and argument.is_floating_point()) or cast.eq(argument).all():
            argument = cast
    tensor: torch.Tensor = fitted(declared, argument, None)
    return tensor
