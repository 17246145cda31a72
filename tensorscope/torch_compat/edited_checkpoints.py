"""A checkpoint recomputes its part in the backward pass, where no hook replaces a value again."""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.autograd.function import FunctionCtx

from tensorscope.errors import HookError
from tensorscope.torch_compat.internals import saved_tensor_hooks
from tensorscope.torch_compat.undo import UndoStack


def end_recomputation(frame: FrameType, point: str) -> None:
    """Keep the checkpoints round this frame from giving gradients without a replacement.

    A non-reentrant one saves the tensors of the rest of its part, and recomputes only what came
    before. A reentrant one has no graph to save them in, so its backward refuses.
    """
    save_from_here_on()

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise HookError(
            f"The value at {point!r} was replaced inside a reentrant checkpoint, whose backward "
            "would recompute without it and give wrong gradients. Pass use_reentrant=False."
        )

    for context in reentrant_checkpoints(frame):
        context.run_function = refuse


def may_be_recomputed(frame: FrameType) -> bool:
    """Whether a checkpoint is round this frame. Other saved-tensor hooks may hide one."""
    return saved_tensor_hooks() is not None or any(reentrant_checkpoints(frame))


def leave_checkpointing(undo: UndoStack) -> None:
    """Checkpointing counts the tensors that are saved, and would not see a callback's again."""
    if saved_tensor_hooks():
        plain = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)
        plain.__enter__()
        undo.callback_once(plain.__exit__)


def save_from_here_on() -> None:
    """Puts plain hooks in the place of each checkpoint's, which pops them as it would its own."""
    if (hooks := saved_tensor_hooks()) is None:
        return
    try:
        torch._C._autograd._pop_saved_tensors_default_hooks()
        save_from_here_on()
        if getattr(hooks[1], "__qualname__", "").startswith("_checkpoint_hook."):
            inspect.getclosurevars(hooks[1]).nonlocals["frame"].early_stop = True
            hooks = torch.detach, lambda tensor: tensor
    finally:
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def reentrant_checkpoints(frame: FrameType) -> Iterator[Any]:
    """The autograd context of each one whose first pass is round this frame."""
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code.co_name == "forward" and outer.f_code.co_varnames[:1] == ("ctx",):
            context = outer.f_locals["ctx"]
            if isinstance(context, FunctionCtx) and hasattr(context, "run_function"):
                yield context
