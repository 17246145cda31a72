"""The tensors in which a sparse, nested or wrapper tensor keeps its elements."""

from typing import Any

import torch

_functorch: Any = torch._C._functorch


def inner_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """The tensors that hold this one's data, or None if it holds its own. Nothing is read."""
    if _functorch.is_functorch_wrapped_tensor(tensor):  # under vmap, grad or functionalize
        return [_functorch.get_unwrapped(tensor)]
    if hasattr(type(tensor), "__tensor_flatten__"):  # DTensor, jagged and quantized subclasses
        members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [x for x in members if isinstance(x, torch.Tensor)]
    if tensor.layout is torch.strided:
        return [tensor.values()] if tensor.is_nested else None
    if tensor.is_sparse:  # the public accessors refuse an uncoalesced tensor
        return [tensor._indices(), tensor._values()]
    return [] if tensor.is_mkldnn else [tensor.values()]
