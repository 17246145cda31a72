"""The state outside a model that decides what a call computes: modes and random generators."""

import random
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from tensorscope.torch_compat import devices
from tensorscope.torch_compat.cudnn_rnn import set_state_midway
from tensorscope.torch_compat.internals import enter_inference_mode, no_torch_function
from tensorscope.torch_compat.undo import ExitThrough, UndoStack


@dataclass(frozen=True, slots=True)
class Modes:
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def now(cls) -> Self:
        autocast = tuple(
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in devices.AUTOCAST_KINDS
        )
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @property
    def is_autocast(self) -> bool:
        return any(enabled for _, enabled, _ in self.autocast)

    def enter(self, undo: UndoStack) -> None:
        """Put this thread in these modes until the stack closes."""
        before = Modes.now()
        if self.is_autocast and not before.is_autocast:
            undo.callback(torch.clear_autocast_cache)  # the casts of the weights
        undo.callback(before.set_flags)
        if self.inference != before.inference:
            enter_inference_mode(self.inference, undo)
        self.set_flags()

    def entered(self) -> "_InModes":
        """For a `with` statement."""
        return _InModes(self)

    def set_flags(self) -> None:
        with no_torch_function():
            torch.set_grad_enabled(self.grad)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


class _InModes:
    def __init__(self, modes: Modes) -> None:
        self._modes, self._undo = modes, UndoStack()

    def __enter__(self) -> None:
        self._modes.enter(self._undo)

    __exit__ = ExitThrough(lambda self: self._undo)


def grad_mode(enabled: bool) -> _InModes:
    """As `torch.set_grad_enabled`, whose `__exit__` an interrupt can skip."""
    now = Modes.now()
    return _InModes(Modes(enabled, now.inference, now.autocast))


def inference_mode(enabled: bool) -> _InModes:
    """Likewise, as `torch.inference_mode`."""
    return _InModes(Modes(not enabled, enabled, Modes.now().autocast))


@dataclass(frozen=True, slots=True)
class RngState:
    """The global generators of torch, Python and NumPy."""

    cpu: torch.Tensor
    on_devices: list[torch.Tensor]
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def now(cls, previous: Self | None = None) -> Self:
        """Python's state is 20 kB, so it is shared with `previous` if it has not moved."""
        python = random.getstate()
        if previous is not None and previous.python == python:
            python = previous.python
        with no_torch_function():
            states = [x.get_state() for x in devices.generators()]
            return cls(torch.get_rng_state(), states, python, np.random.get_state(legacy=False))

    def same_as(self, other: Self) -> bool:
        with no_torch_function():
            pairs = zip([self.cpu, *self.on_devices], [other.cpu, *other.on_devices], strict=False)
            if not all(ours.equal(theirs) for ours, theirs in pairs):
                return False
        return self.python == other.python and same_rng_state(self.numpy, other.numpy)

    def restore(self, current: Self | None = None) -> None:
        """The `current` state is for the middle of a call. A generator that is known to be right
        is then skipped, and the dropout of cuDNN's recurrent layers is not reseeded."""
        self.restore_torch(midway=current is not None)
        if current is None or self.python is not current.python:
            random.setstate(self.python)
        if current is None or not same_rng_state(self.numpy, current.numpy):
            np.random.set_state(self.numpy)

    def restore_torch(self, midway: bool = True) -> None:
        generators = devices.generators()
        with no_torch_function():
            torch.set_rng_state(self.cpu)
            for generator, state in zip(generators, self.on_devices, strict=False):
                set_state_midway(generator, state) if midway else generator.set_state(state)
        for generator in generators[len(self.on_devices) :]:  # CUDA started later, from its seeds
            generator.manual_seed(generator.initial_seed())


def same_rng_state(ours: Any, theirs: Any) -> bool:
    """For the states of any generator. NumPy's are dicts of numbers and arrays."""
    if ours is theirs:
        return True
    if isinstance(ours, torch.Tensor):
        return ours.equal(theirs)
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(
            same_rng_state(ours[x], theirs[x]) for x in ours
        )
    return bool(
        ours.tobytes() == theirs.tobytes() if isinstance(ours, np.ndarray) else ours == theirs
    )
