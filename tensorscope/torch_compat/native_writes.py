"""`torch.save` and safetensors open their files in native code, which raises no audit event."""

import os
import sys
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import UndoStack


def audit_native_writes(undo: UndoStack) -> None:
    """Until the stack closes, they raise the event that Python's `open` would."""
    for patch in _PATCHES:
        patch.hold(undo)


def _audited(original: Callable[..., Any]) -> Callable[..., Any]:
    def write(*args: Any, **kwargs: Any) -> Any:
        for path in (x for x in args if isinstance(x, str | os.PathLike)):
            sys.audit("open", os.fspath(path), "w", os.O_WRONLY)
        return original(*args, **kwargs)

    return write


_PATCHES = (
    Patch(lambda: torch.serialization, "_open_zipfile_writer", _audited),
    Patch(lambda: safetensors.torch, "serialize_file", _audited),
)
