"""The global generators' states at each call of a loop."""

import ctypes
import random
from typing import Any

import numpy as np
import torch

from tensorscope.torch_compat import devices
from tensorscope.torch_compat.global_state import RngState

STATE_BYTES = 32 << 10  # at most, and mostly as Python's 625 integers
_MT19937_BYTES = 4 * 625  # its key and its position

_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
# What the C class beneath `random.Random` adds to an object.
_START, _STOP = (
    id(_PYTHON) + object.__basicsize__,
    id(_PYTHON) + random.Random.__mro__[1].__basicsize__,
)
_PYTHONS_MEMORY = (ctypes.c_char * (_STOP - _START)).from_address(_START)


class RandomStates:
    """As `RngState.now`, but it asks Python and NumPy only once their generators have moved.

    Each builds its answer number by number, which takes longer than all the rest of a snapshot.
    Comparing the generators' memory takes no time.
    """

    def __init__(self) -> None:
        self._python: Any = None
        self._numpy: Any = None
        self._pythons_mark: object = None
        self._numpys_mark: object = None

    def now(self) -> RngState:
        """Call it with torch functions off."""
        # Both hand out a normal deviate that was made ahead without moving the generator.
        if (mark := (_PYTHONS_MEMORY.raw, _PYTHON.gauss_next)) != self._pythons_mark:
            self._python, self._pythons_mark = random.getstate(), mark
        generator, memory = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
        if type(generator) is np.random.MT19937:
            memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
        if memory is None or memory != self._numpys_mark or self._numpy["has_gauss"]:
            self._numpy, self._numpys_mark = np.random.get_state(legacy=False), memory
        states = [x.get_state() for x in devices.generators()]
        return RngState(torch.default_generator.get_state(), states, self._python, self._numpy)
