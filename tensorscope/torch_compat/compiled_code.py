"""Tells which code belongs to a `torch.compile` call, and whether it really ran compiled."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

import torch

_DYNAMO = os.path.join("torch", "_dynamo", "eval_frame.py")
# These call `torch.compile` for their own sake, on code that the user has not compiled.
_TORCHS_OWN = (os.path.join("torch", "_higher_order_ops"), os.path.join("torch", "nn", "attention"))


def is_in_compiled_code(frame: FrameType | None) -> bool:
    """Whether it was reached through a compiled function or module, even one run eagerly."""
    while frame is not None:
        code, frame = frame.f_code, frame.f_back
        if code.co_name == "compile_wrapper" and code.co_filename.endswith(_DYNAMO):
            caller = frame.f_code.co_filename if frame else ""
            if not any(folder in caller for folder in _TORCHS_OWN):
                return True
    return False


@contextmanager
def compiled_frames() -> Iterator[list[CodeType]]:
    """Collects the code that dynamo runs compiled in this block.

    The recompile limits are lifted meanwhile: reaching one turns the compiler off for good for
    that function, which a call that the user did not make must never do.
    """
    hooks, ran = torch._C._dynamo.eval_frame, list[CodeType]()
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    previous = hooks.get_bytecode_debugger_callback()
    try:
        hooks.set_bytecode_debugger_callback(ran.append)
        with torch._dynamo.config.patch(limits):
            yield ran
    finally:
        hooks.set_bytecode_debugger_callback(previous)
