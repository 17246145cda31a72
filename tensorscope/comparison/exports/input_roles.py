"""Tells from an input's values what it is, and so which other values are valid for it."""

import re

import torch

from tensorscope.record.masks import may_be_mask

_LENGTH = re.compile(r"len(gth)?s?(?![a-z])|size|^n(um)?_", re.IGNORECASE)


def is_integer(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def is_mask(name: str, tensor: torch.Tensor) -> bool:
    """Booleans, zeros and ones, or zeros and a very low number, unless the name says else."""
    if not tensor.numel() or not tensor.ndim:
        return False
    if tensor.dtype == torch.bool:
        return True
    is_named = "mask" in name.lower()
    if tensor.is_floating_point() and ((tensor == 0) | may_be_mask(tensor)).all():
        return is_named or bool(tensor.any())
    is_binary = bool(((tensor == 0) | (tensor == 1)).all())
    is_ids = re.search(r"ids|type|token|label", name.lower())
    return is_binary and (is_named or (is_integer(tensor) and tensor.ndim > 1 and not is_ids))


def is_continuous(name: str, tensor: torch.Tensor) -> bool:
    """Whether it holds measurements, as a picture does, which may take any value nearby."""
    return tensor.is_floating_point() and tensor.numel() > 0 and not is_mask(name, tensor)


def are_positions(name: str, tensor: torch.Tensor, axis: int) -> bool:
    """Whether it goes up in ones along this axis: from 0, or under a name that says so."""
    if not is_integer(tensor) or not tensor.numel() or not (tensor.diff(dim=axis) == 1).all():
        return False
    is_last = axis % tensor.ndim == tensor.ndim - 1
    if "pos" in name.lower():
        return is_last or tensor.shape[axis] > 1
    return tensor.shape[axis] > 1 and not tensor.min()


def may_be_lengths(tensor: torch.Tensor, size: int) -> bool:
    """Whether it could say how much of an axis of this size each sample fills."""
    if not is_integer(tensor) or not tensor.numel() or tensor.squeeze().ndim > 1:
        return False
    return tensor.shape[1:].numel() == 1 and 1 <= tensor.min().item() <= tensor.max().item() <= size


def is_named_as_length(name: str) -> bool:
    return bool(_LENGTH.search(name))


def is_triangular(tensor: torch.Tensor) -> bool:
    """Whether it has one value up to the diagonal and another above it, as a causal mask does."""
    if tensor.ndim < 2 or tensor.shape[-1] != tensor.shape[-2] or tensor.shape[-1] < 2:
        return False
    is_mixed = bool((tensor[..., 0, 0] != tensor[..., 0, -1]).all())
    return is_mixed and torch.equal(tensor, triangular_like(tensor, tensor.shape[-1]))


def triangular_like(tensor: torch.Tensor, size: int) -> torch.Tensor:
    seen = torch.ones(size, size, dtype=torch.bool, device=tensor.device).tril()
    return torch.where(seen, tensor[..., :1, :1], tensor[..., :1, -1:])
