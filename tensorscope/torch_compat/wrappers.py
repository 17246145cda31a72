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
    if tensor.is_nested:
        return list(tensor.detach().unbind())
    if torch._C._has_storage(tensor):
        return None
    if tensor.is_sparse:  # the public accessors refuse an uncoalesced tensor
        return [tensor._indices(), tensor._values()]
    is_opaque = tensor.layout is torch.strided or tensor.is_mkldnn  # its backend has the data
    return [] if is_opaque else [tensor.detach().values()]


def jagged_parts(tensor: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A jagged tensor's buffer with its ragged axis first, and each sample's start and stop on it.

    The public `values()` adds an autograd node, and nothing public tells which axis is ragged.
    """
    offsets, lengths = tensor._offsets, tensor._lengths
    stops = offsets[1:] if lengths is None else offsets[:-1] + lengths
    return tensor._values.detach().movedim(tensor._ragged_idx - 1, 0), offsets[:-1], stops


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """Under `vmap` or `torch.func.grad`, the tensor of all samples. Else the tensor itself."""
    while _functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


# Inside it, ops on such a tensor give ordinary tensors.
no_transforms: Any = torch._C._DisableFuncTorch
