"""Facts about a call that last exactly as long as an error's traceback holds its frame.

The model may catch an error and go on, and then nothing may keep the failed call's tensors alive.
"""

import sys
import weakref
from types import FrameType
from typing import Generic, TypeVar

T = TypeVar("T")


class _Pin(Generic[T]):
    def __init__(self, note: T) -> None:
        self.note = note


class FrameNotes(Generic[T]):
    """Notes by frame, which the frames themselves keep alive."""

    def __init__(self) -> None:
        self._pins: weakref.WeakValueDictionary[int, _Pin[T]] = weakref.WeakValueDictionary()

    def pin(self, note: T) -> object:
        """Attach a note to the caller's frame, which has to keep the result in a variable."""
        pin = self._pins[id(sys._getframe(1))] = _Pin(note)
        return pin

    def at(self, frame: FrameType) -> T | None:
        pin = self._pins.get(id(frame))
        return None if pin is None else pin.note
