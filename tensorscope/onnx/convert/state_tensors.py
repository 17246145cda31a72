"""Tells the original's weights, which keep their keys, from constants, which may be folded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.hierarchy.parameters import Place
from tensorscope.onnx.lowering.program_builder import TRAINABLE, ProgramBuilder
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.reader.weights import to_torch

TINY = 16
"""A constant with at most this many elements is written into the code."""
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


@dataclass(eq=False, kw_only=True)
class StateTensor(Symbol):
    """A parameter or buffer of the original."""

    place: Place
    is_named: bool
    """Its name shows that it was part of the state, and no argument of an operator."""
    only_multiplies: bool
    """It is read only as the (in, out) matrix of products, so it may be stored transposed."""
    only_adds: bool
    """It is read only by Add nodes, so it is named as a bias."""

    @property
    def const(self) -> Any:
        # As a literal it would not train, and would make each repeated block a class of its own.
        is_state = self.is_floating or self.place.path.endswith("_zero_point")
        return None if is_state and self.is_named else super().const


class StateTensorBuilder(ProgramBuilder):
    """A builder in which a stored tensor is either a `StateTensor` or a plain buffer."""

    def __init__(self, places: Mapping[ir.Value, Place]) -> None:
        super().__init__()
        self._paths = {place.path for place in places.values()}
        self._places = {id(constant(value)): (value, place) for value, place in places.items()}

    def weight(self, name: str, tensor: ir.TensorProtocol, *, trainable: bool) -> Symbol:
        plain = super().weight(name, tensor, trainable=False)
        if id(tensor) not in self._places:
            return plain
        value, place = self._places[id(tensor)]
        category = self._category(value, place, tensor)
        if category == "constant":
            return plain
        weight = StateTensor(
            name,
            "parameter" if category == "parameter" and tensor.dtype in TRAINABLE else "buffer",
            plain.type,
            plain.dims,
            tensor,
            place=place,
            is_named=is_key(place.path) or _is_declared(value) or category == "buffer",
            only_multiplies=all(_multiplies(*use) for use in value.uses()),
            only_adds=all(node.op_type == "Add" for node in value.consumers()),
        )
        return self.add(weight)

    def _category(self, value: ir.Value, place: Place, tensor: ir.TensorProtocol) -> str:
        """As `place` has it, but for what the file states and for weights of one number."""
        if (stated := value.metadata_props.get(_KIND)) in ("PARAMETER", "BUFFER"):
            return str(stated).lower()
        if place.path.endswith("_scale") and "." in place.path:
            # A quantizer's scale is told from one that is learned by its zero point.
            has_zero = f"{place.path.removesuffix('_scale')}_zero_point" in self._paths
            return "buffer" if has_zero else "parameter"
        is_own = is_key(place.path) or _is_declared(value)
        is_learned = is_own and tensor.dtype in TRAINABLE and "running_" not in place.path
        return "parameter" if is_learned and tensor.size == 1 else place.category


def _is_declared(value: ir.Value) -> bool:
    """Whether one of torch's exporters took this initializer and its name from the model."""
    if value.metadata_props.get(_KIND) in ("PARAMETER", "BUFFER"):
        return True
    is_word = re.fullmatch("[a-z][a-z_0-9]*", value.name or "") and value.is_initializer()
    return bool(is_word) and all((node.name or "").startswith("/") for node in value.consumers())


def is_key(path: str) -> bool:
    """Whether a name looks like a key of a state dict, and not like a node's result."""
    return "." in path and "/" not in path and not path.rpartition(".")[2].isdecimal()


def is_constant(value: Symbol) -> bool:
    return value.tensor is not None and not isinstance(value, StateTensor)


def content(value: Symbol) -> torch.Tensor:
    assert value.tensor is not None
    return to_torch(value.tensor)


def _multiplies(node: ir.Node, index: int) -> bool:
    flip = node.attributes.get("transB")
    is_product = node.op_type in ("MatMul", "Gemm") and not (flip and (flip.is_ref() or flip.value))
    return (is_product and index == 1) or node.op_type == "Identity"
