"""The former home of `symbols`."""

from tensorscope.onnx.lowering.symbols import Value, dtype_in_torch

__all__ = ["Value", "dtype_in_torch"]
