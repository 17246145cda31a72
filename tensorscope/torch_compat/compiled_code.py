"""Tells from the stack whether code belongs to a `torch.compile` call, even if it runs eagerly."""

import os
from types import FrameType

_DYNAMO = os.path.join("torch", "_dynamo", "eval_frame.py")
# These call `torch.compile` for their own sake, on code that the user has not compiled.
_TORCHS_OWN = (os.path.join("torch", "_higher_order_ops"), os.path.join("torch", "nn", "attention"))


def is_in_compiled_code(frame: FrameType | None) -> bool:
    """Whether this frame was reached through a compiled function, module or method."""
    while frame is not None:
        code, frame = frame.f_code, frame.f_back
        if code.co_name == "compile_wrapper" and code.co_filename.endswith(_DYNAMO):
            caller = frame.f_code.co_filename if frame else ""
            if not any(folder in caller for folder in _TORCHS_OWN):
                return True
    return False
