"""The former home of `model_file`."""

from tensorscope.onnx.model_file import check_external_data, read_model

__all__ = ["check_external_data", "read_model"]
