"""The weights of torch's quantised modules, which are no tensors, and of torchao's."""

from typing import Any

import torch

from tensorscope.torch_compat.internals import is_wrapper_tensor
from tensorscope.torch_compat.wrappers import inner_tensors


def is_packed(argument: Any) -> bool:
    """Whether it holds the weights of a quantised linear, convolution, embedding or RNN."""
    if not isinstance(argument, torch.ScriptObject):
        return False
    name: str = argument._type().qualified_name()
    return name.endswith(("PackedParamsBase", "CellParamsBase"))


def unpacked(packed: Any) -> list[torch.Tensor]:
    """The weight and the bias. An RNN gives neither out."""
    parts = packed.unpack() if "unpack" in packed._method_names() else ()
    return [parts] if isinstance(parts, torch.Tensor) else [x for x in parts if x is not None]


def stored_codes(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a subclass keeps of its elements, if it stands for floats and holds something less."""
    if not (is_wrapper_tensor(tensor) and tensor.is_floating_point()):
        return None
    codes = tensor
    while inner := inner_tensors(codes):
        codes = max(inner, key=torch.Tensor.numel)
    is_less = codes.dtype.itemsize == 1 or not codes.is_floating_point()
    return codes if is_less and codes.dtype != tensor.dtype else None
