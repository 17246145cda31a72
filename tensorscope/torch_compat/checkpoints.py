"""Shows both passes of a non-reentrant checkpoint: its forward, and each recomputation.

Torch gives each pass a pair of saved-tensor hooks, and matches the tensors that they get by their
order. It recomputes inside the backward pass, so on CUDA on a thread that has no tracer.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.utils.checkpoint

from tensorscope.torch_compat import internals
from tensorscope.torch_compat.patches import running
from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import ExitThrough, UndoStack

Pack = Callable[[torch.Tensor], Any]

# Torch raises it at the last tensor that backward needs, to skip the rest.
StopRecomputation: type[Exception] = torch.utils.checkpoint._StopRecomputationError


class CheckpointEvents(Protocol):
    """What a traced checkpoint is told. Each method returns the pack hook to use."""

    def packing(self, pack: Pack) -> Pack: ...

    def recomputing(self, pack: Pack, is_needed: list[bool], undo: UndoStack) -> Pack:
        """`is_needed` is for each tensor of the forward. `undo` closes with the recomputation."""


_TRACED: weakref.WeakKeyDictionary[Any, CheckpointEvents] = weakref.WeakKeyDictionary()


def acquire(user: object) -> None:
    for patch in _PATCHES:
        patch.acquire(user)


def release(user: object) -> None:
    for patch in _PATCHES:
        patch.release(user)


def is_recomputed(node: Any) -> bool:
    """Whether a checkpoint will compute again what this autograd node saved."""
    return any(type(x.data) is torch.utils.checkpoint._Holder for x in internals.saved_slots(node))


def _seeing_forward(original: Any) -> Any:
    def __init__(hooks: Any, frame: Any) -> None:
        original(hooks, frame)
        tracer = running.tracer
        if tracer is not None and not tracer.paused and (events := tracer.checkpoint_starts()):
            _TRACED[frame] = events
            hooks.pack_hook = events.packing(hooks.pack_hook)

    return __init__


def _seeing_recomputation(original: Any) -> Any:
    def recomputation_hook(frame_ref: Any, *args: Any) -> Any:
        hooks, frame = original(frame_ref, *args), frame_ref()
        if (events := _TRACED.get(frame)) is None:
            return hooks
        is_needed = [holder() is not None for holder in frame.weak_holders]
        return _Recomputing(
            hooks, functools.partial(events.recomputing, hooks.pack_hook, is_needed)
        )

    return recomputation_hook


class _Recomputing:
    def __init__(self, hooks: Any, start: Callable[[UndoStack], Pack]) -> None:
        self._hooks, self._start, self._undo = hooks, start, UndoStack()

    def __enter__(self) -> None:
        self._hooks.pack_hook = self._start(self._undo)
        self._hooks.__enter__()
        self._undo.callback_once(self._hooks.__exit__)

    __exit__ = ExitThrough(lambda self: self._undo)


_PATCHES = (
    Patch(lambda: torch.utils.checkpoint._checkpoint_hook, "__init__", _seeing_forward),
    Patch(lambda: torch.utils.checkpoint, "_recomputation_hook", _seeing_recomputation),
)
