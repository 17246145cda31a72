"""Keeps a few elements for after the run, without making a device wait."""

import torch

from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.internals import is_wrapper_tensor
from tensorscope.tracing.statistics import is_readable


def is_ordinary(tensor: object) -> bool:
    """Whether this is a dense tensor of real numbers that plain ops can read."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
        and not (is_wrapper_tensor(tensor) or (tensor.is_cuda and cuda.is_capturing()))
        and torch.func.debug_unwrap(tensor) is tensor
        and is_readable(tensor)
    )


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU. From CUDA it has arrived once the run's statistics have been fetched."""
    return tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
