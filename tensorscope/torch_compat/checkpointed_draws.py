"""Keeps a checkpoint's dropout the same in both passes when a callback has drawn inside it.

The recomputation has no callback, so its generator would fall behind. A non-reentrant checkpoint
saves the rest of its tensors instead. A reentrant one cannot, and has its generator moved on
wherever that reaches the state in which the callback found it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from sys import _getframe
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tensorscope.errors import HookError
from tensorscope.torch_compat import devices
from tensorscope.torch_compat.cudnn_rnn import set_state_midway
from tensorscope.torch_compat.edited_checkpoints import reentrant_checkpoints, save_from_here_on
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import function_modes, no_torch_function, set_function_modes
from tensorscope.torch_compat.undo import UndoStack


class _Draw(NamedTuple):
    """How the callback at a point moved one generator."""

    point: str
    generator: torch.Generator
    before: torch.Tensor
    after: torch.Tensor


def allow_for_draws(frame: FrameType, point: str, before: RngState) -> None:
    """Tell the checkpoints round this frame of whatever has been drawn since `before`."""
    generators = torch.default_generator, *devices.generators()
    with no_torch_function():
        for generator, state in zip(generators, (before.cpu, *before.on_devices), strict=False):
            if not state.equal(now := generator.get_state()):
                _note(frame, _Draw(point, generator, state, now))


def _note(frame: FrameType, draw: _Draw) -> None:
    save_from_here_on()
    for context in reentrant_checkpoints(frame):
        if getattr(context, "preserve_rng_state", True):
            if not isinstance(context.run_function, _Recomputation):
                context.run_function = _Recomputation(context.run_function)
            context.run_function.draws.setdefault(draw.generator, []).append(draw)


class _Recomputation:
    """Stands for the function of a reentrant checkpoint in its backward pass."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.draws: dict[torch.Generator, list[_Draw]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = _Skipping([deque(x) for x in self.draws.values()])
        starts = [generator.get_state() for generator in self.draws]
        with UndoStack() as undo:
            undo.callback(set_function_modes, modes := function_modes())
            set_function_modes([*modes, mode])
            result = self._function(*args, **kwargs)
        mode.skip()
        for missed, start in zip(mode.ahead, starts, strict=True):
            # Torch sets back only the generators of the arguments' devices.
            if missed and not start.equal(missed[0].generator.get_state()):
                raise HookError(
                    f"The callback at {missed[0].point!r} drew random numbers inside a reentrant "
                    "checkpoint, whose backward cannot draw the same after it. Draw from a "
                    "torch.Generator of your own, or pass use_reentrant=False."
                )
        return result


class _Skipping(TorchFunctionMode):
    """`ahead` has, for each generator, the draws that it has yet to reach."""

    def __init__(self, ahead: Sequence[deque[_Draw]]) -> None:
        self.ahead = ahead

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.skip()  # both before and after, since TorchScript draws unseen
        result = func(*args, **(kwargs or {}))
        self.skip()
        return result

    def skip(self) -> None:
        with no_torch_function():
            for draws in self.ahead:
                while draws and draws[0].before.equal(draws[0].generator.get_state()):
                    draw = draws.popleft()
                    set_state_midway(draw.generator, draw.after)
                    _note(_getframe(), draw)  # a checkpoint inside this one is in its first pass
