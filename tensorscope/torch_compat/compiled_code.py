"""Tells which code belongs to a `torch.compile` call."""

import os
from types import FrameType

WRAPPED = "_orig_mod"  # the only child of what `torch.compile` makes of a module
MARK = "_is_torch_compile"  # the attribute that it sets on that child

_DYNAMO = os.path.join("torch", "_dynamo", "eval_frame.py")
# These call `torch.compile` for their own sake, on code that the user has not compiled.
_TORCHS_OWN = (os.path.join("torch", "_higher_order_ops"), os.path.join("torch", "nn", "attention"))


def is_in_compiled_code(frame: FrameType | None, since: FrameType | None = None) -> bool:
    """Whether it was reached through a compiled function or module, even one run eagerly.

    With `since`, only the calls inside that frame count.
    """
    while frame is not None and frame is not since:
        code, frame = frame.f_code, frame.f_back
        if code.co_name == "compile_wrapper" and code.co_filename.endswith(_DYNAMO):
            caller = frame.f_code.co_filename if frame else ""
            if not any(folder in caller for folder in _TORCHS_OWN):
                return True
    return False
