"""What differs between the kinds of accelerator. What only CUDA has is in `cuda`."""

import torch

from tensorscope.torch_compat import cuda

# Apple's GPUs. Unlike CUDA, torch does not say whether it has started to use one.
HAS_MPS = torch.backends.mps.is_available()
AUTOCAST_KINDS = ("cpu", "cuda", "mps") if HAS_MPS else ("cpu", "cuda")


def may_be_in_use() -> bool:
    return HAS_MPS or torch.cuda.is_initialized()


def wait() -> None:
    """Until every device has finished its work, copies to the CPU included."""
    cuda.wait()
    if HAS_MPS:
        torch.mps.synchronize()


def is_out_of_memory(error: Exception) -> bool:
    """MPS raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def generators() -> tuple[torch.Generator, ...]:
    """The default generator of each device that may be in use."""
    if HAS_MPS:
        return (torch.mps._get_default_mps_generator(),)
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def widest_float(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in float64, or in float32 on a device that has no wider."""
    return tensor.float() if tensor.is_mps else tensor.double()
