"""Reads what a call of `backward` or of `torch.autograd.grad` differentiates."""

from collections.abc import Callable
from typing import Any

import torch

from tensorscope.torch_compat.nesting import Arguments

Seeds = list[tuple[Any, Any]]  # each loss, with its cotangent or None


def seeds_of(func: Callable[..., Any], arguments: Arguments) -> Seeds:
    """Empty if torch is about to refuse the call."""
    args, kwargs = arguments
    given = kwargs.get("gradient" if func is torch.Tensor.backward else "grad_tensors")
    return _paired(args[0], given)


def functional_inputs(arguments: Arguments) -> tuple[list[torch.Tensor], Seeds]:
    """The inputs of `torch.autograd.grad`, and its seeds if it may be a training step's own: from
    one loss to parameters, with no graph of its own."""
    (outputs, inputs, *_), kwargs = arguments
    inputs = [x for x in _listed(inputs) if isinstance(x, torch.Tensor)]
    is_plain = not kwargs.get("create_graph") and kwargs.get("grad_outputs") is None
    to_weights = bool(inputs) and all(isinstance(x, torch.nn.Parameter) for x in inputs)
    return inputs, _paired(outputs, None) if is_plain and to_weights else []


def _paired(outputs: Any, given: Any) -> Seeds:
    losses = _listed(outputs)
    cotangents = list(given) if isinstance(given, tuple | list) else [given] * len(losses)
    seeds = list(zip(losses, cotangents, strict=False))
    for loss, cotangent in seeds:
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad):
            return []
        if cotangent is None and loss.numel() != 1:
            return []
    return seeds


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [given]
