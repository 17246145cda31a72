"""Generated code and its weights in another floating dtype than the file's."""

import ast

import torch

from tensorscope.record.notation import dtype_text

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NAMES = {dtype_text(dtype) for dtype in _FLOATS}
_METHODS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}
_LARGEST = torch.finfo(torch.float32).max


def recast_code(forward: ast.FunctionDef, dtype: torch.dtype) -> None:
    """Casts go to `dtype`. `.float()` and `.double()` stay: operators widen with those."""
    for node in ast.walk(forward):
        match node:
            case ast.Attribute(ast.Name("torch"), name) if name in _NAMES:
                node.attr = dtype_text(dtype)
            case ast.Attribute(_, "half"):
                node.attr = _METHODS.get(dtype, "double")
            case ast.Constant(float(number)) if number == _LARGEST:
                node.value = min(number, torch.finfo(dtype).max)


def recast_weight(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask of float32's lowest number gets the dtype's own, as it would in the original."""
    if tensor.dtype == torch.float32 and dtype.itemsize == 2:
        lowest = tensor.sign() * torch.finfo(dtype).max
        tensor = torch.where(tensor.abs() == _LARGEST, lowest, tensor)
    return tensor.to(dtype) if tensor.dtype in _FLOATS else tensor
