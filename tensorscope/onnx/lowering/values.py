"""The former home of `symbols`."""

from tensorscope.onnx.lowering.symbols import Symbol as Value
from tensorscope.onnx.lowering.symbols import dtype_in_torch

__all__ = ["Value", "dtype_in_torch"]
