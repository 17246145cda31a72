"""What a run asks of CUDA itself. None of it starts CUDA, or touches a GPU that is not in use."""

from contextlib import suppress

import torch

from tensorscope.torch_compat.internals import unobserved
from tensorscope.torch_compat.undo import UndoStack


def current_stream() -> torch.cuda.Stream | None:
    """This thread's stream, which also names its current device."""
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def use_stream(stream: torch.cuda.Stream | None, undo: UndoStack) -> None:
    """Make a stream and its device current. Its work overlaps no other's at either end."""
    if stream is None or stream == (before := torch.cuda.current_stream()):
        return
    # `set_stream` would start a context on that device, which is GPU 0 in any new thread.
    undo.callback(torch.cuda._maybe_exchange_device, before.device_index)
    undo.callback(torch.cuda.set_stream, torch.cuda.current_stream(stream.device))
    undo.callback(wait)
    torch.cuda.set_stream(stream)
    wait()


def wait() -> None:
    """Let every stream finish, so that any other can read what it made."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        # A failed kernel makes every later call raise, and the model's own error says that.
        with suppress(RuntimeError):
            if _is_in_use(index) and not is_capturing():
                torch.cuda.synchronize(index)


def _is_in_use(index: int) -> bool:
    """Whether this process has a context there. A copy may outlive the last of its tensors."""
    return bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


def may_be_in_transit(tensor: torch.Tensor) -> bool:
    """Whether a `non_blocking` copy from a GPU may still be on its way into this tensor.

    Only one into pinned memory returns early, and `to` pins its result for that reason.
    """
    if not (torch.cuda.is_initialized() and tensor.is_cpu and tensor.layout is torch.strided):
        return False
    try:
        with unobserved():
            return tensor.is_pinned()
    except RuntimeError:  # it has no storage of its own, as under vmap
        return False


def allocated(index: int) -> int | None:
    """The bytes in tensors on one GPU. The allocator counts on the host, so nothing waits."""
    try:
        # `memory_allocated` flattens and sorts all the counters to return this one.
        counters = torch.cuda.memory_stats_as_nested_dict(index)
    except RuntimeError:  # a plugged-in allocator keeps none
        return None
    return int(counters["allocated_bytes"]["all"]["current"])


def is_capturing() -> bool:
    """While a CUDA graph is being captured, kernels do not run and reading a result is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
