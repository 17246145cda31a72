"""The stored tensors under the original's names, listed without reading them."""

from dataclasses import dataclass

import onnx_ir as ir

from tensorscope.onnx.graph_walk import constant
from tensorscope.onnx.hierarchy.parameters import places
from tensorscope.onnx.hierarchy.scopes import origins
from tensorscope.onnx.reader.weights import byte_count, dtype_name


@dataclass(frozen=True, slots=True)
class WeightRow:
    """One row of `scope.weights`."""

    path: str
    owner: str
    kind: str  # "float" (complex too), "int", "bool" or "string"
    dtype: str
    shape: tuple[int, ...]
    bytes: int  # as stored: two int4 values are one byte
    name: str  # in the file


def weight_rows(model: ir.Model) -> list[WeightRow]:
    """Reads no external data and converts no inline data."""
    rows = []
    for value, place in places(model, origins(model)).items():
        if (tensor := constant(value)) is not None:
            dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape.numpy())
            kind = "int" if "int" in dtype else dtype if dtype in ("bool", "string") else "float"
            size = byte_count(tensor)
            rows.append(
                WeightRow(place.path, place.owner, kind, dtype, shape, size, value.name or "")
            )
    return rows
