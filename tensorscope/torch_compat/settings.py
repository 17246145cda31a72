"""Torch's process-wide settings, which a rerun of arbitrary code has to put back."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.backends import cuda, cudnn, mha, mkldnn

from tensorscope.torch_compat.undo import UndoStack

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to set it

_FLAGS = ((cudnn, "enabled"), (cudnn, "benchmark"), (cudnn, "deterministic"), (cudnn, "allow_tf32"))


def keep_settings(undo: UndoStack) -> None:
    """When the stack closes, they are as they are now."""
    for read, write in _settings():
        with suppress(RuntimeError):  # TF32's older getters refuse once the newer setters were used
            undo.callback(_restore, read, write, read())


def _restore(read: Callable[[], Any], write: Callable[[Any], object], value: object) -> None:
    with suppress(RuntimeError):
        if read() == value:
            return
    write(value)


def _settings() -> Iterator[Setting]:
    yield torch.get_default_dtype, torch.set_default_dtype
    yield (
        torch.get_default_device,
        lambda x: torch.set_default_device(None if x.type == "cpu" else x),
    )
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield torch.get_num_threads, torch.set_num_threads
    yield mha.get_fastpath_enabled, mha.set_fastpath_enabled
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        yield getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")
    for owner, name in (*_FLAGS, (mkldnn, "enabled")):
        yield functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
