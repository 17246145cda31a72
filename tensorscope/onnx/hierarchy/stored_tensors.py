"""Finds a stored tensor by the name that the graph gives it."""

from collections.abc import Callable

import onnx_ir as ir
import torch

from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.hierarchy.parameters import places
from tensorscope.onnx.hierarchy.scopes import origins
from tensorscope.onnx.reader.weights import to_torch


def tensor_reader(model: ir.Model) -> Callable[[str], torch.Tensor | None]:
    """A function that reads one weight by its path, or a Constant node's by that of its output."""
    placed = places(model, origins(model))
    values = {x.name: x for x in placed} | {place.path: x for x, place in placed.items()}

    def read(name: str) -> torch.Tensor | None:
        stored = constant(values[name]) if name in values else None
        return None if stored is None else to_torch(stored)

    return read
