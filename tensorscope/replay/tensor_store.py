"""Decides which of a snapshot's tensors and arrays are copied, within a limit."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.replay.saved_tensors import SMALL, Saved

COPY_LIMIT = 256 << 20  # bytes for one store; tensors beyond it are only watched for changes


@dataclass(eq=False, slots=True)
class Slot:
    """Stands for a tensor among the arguments.

    Attributes:
        source: Names the tensor of an earlier call that a replay is to pass, if there is one.
        saved: Its value, for where there is none or the replay has not made it.
    """

    source: Hashable | None
    saved: Saved | None


@dataclass(eq=False, slots=True)
class SavedArray:
    """Stands for a NumPy array among the arguments. If it is no copy, it comes back read-only."""

    array: Any
    is_copy: bool

    def restored(self) -> Any:
        if self.is_copy:
            return self.array.copy(order="K")
        view = self.array.view()
        view.flags.writeable = False
        return view


class TensorStore:
    """Decides how a snapshot holds its tensors. This one copies each once, up to a limit."""

    def __init__(self) -> None:
        self.room, self._room_for_small = COPY_LIMIT, SMALL
        self._saved: dict[Hashable, Saved] = {}

    def argument(self, tensor: torch.Tensor) -> Slot:
        return Slot(None, self.save(tensor, tensor, "An input", copy=True))

    def member(self, tensor: torch.Tensor, is_buffer: bool) -> Saved:
        """For a tensor in a module or an object."""
        return self.save(tensor, tensor, "A tensor of the model", is_buffer)

    def save(self, key: Hashable, tensor: torch.Tensor, label: str, copy: bool) -> Saved:
        """Without `copy`, only the first few small tensors are copied."""
        if (saved := self._saved.get(key)) is None:
            saved = self._saved[key] = Saved(tensor, label)
            if copy or self.reserve_small(saved):
                self.copy(saved)
        return saved

    def array(self, array: Any) -> SavedArray:
        fits = array.nbytes <= self.room
        self.room -= array.nbytes * fits
        return SavedArray(array.copy(order="K") if fits else array, fits)

    def reserve_small(self, saved: Saved) -> bool:
        """Whether to copy a tensor that is no buffer. Most are constants, or a data set; and one
        with a graph, such as a tied weight's transpose, has to keep it."""
        fits = saved.size <= self._room_for_small and saved.is_leaf
        self._room_for_small -= saved.size * fits
        return fits

    def copy(self, saved: Saved) -> None:
        if not saved.is_copy and saved.size <= self.room and saved.copy():
            self.room -= saved.size
