"""Tells an ONNX model in memory from other objects, without importing ONNX."""

import io
from typing import TYPE_CHECKING, TypeAlias, Union

if TYPE_CHECKING:
    import onnx
    import torch

OnnxObject: TypeAlias = Union[
    "onnx.ModelProto", "torch.onnx.ONNXProgram", bytes, bytearray, memoryview, io.BytesIO
]


def is_onnx_model(source: object) -> bool:
    """A `ModelProto`, or the program that `torch.onnx.export` returns."""
    return type(source).__name__ in ("ModelProto", "ONNXProgram")


def is_onnx_object(source: object) -> bool:
    """Also bytes, which no other kind of model is loaded from."""
    return is_onnx_model(source) or isinstance(source, bytes | bytearray | memoryview | io.BytesIO)
