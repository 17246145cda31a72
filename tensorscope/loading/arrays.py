"""Whether a call's NumPy arrays reach the model as they are, or as tensors.

A call that works with its arrays keeps them. Only one that fails is tried with tensors.
"""

import re
from collections import UserDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorscope.errors import ReplayError
from tensorscope.record.exceptions import message_of
from tensorscope.replay.isolation import isolated_run
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.nesting import Arguments, mapped

Array = np.ndarray[Any, Any]


class Attempt(NamedTuple):
    """How one try at a call ended, and after how many steps."""

    error: BaseException | None
    steps: int

    @property
    def may_need_tensors(self) -> bool:
        """Whether an array may be why it failed. An op's own `RuntimeError` would mention it."""
        if isinstance(self.error, RuntimeError):
            return bool(re.search("numpy|ndarray", message_of(self.error), re.IGNORECASE))
        return isinstance(self.error, Exception)

    def is_better_than(self, other: "Attempt") -> bool:
        """Of two failures, the one to show is the one that is not about an argument's type."""
        if self.error is None or other.error is None:
            return other.error is not None
        own, others = (isinstance(x.error, TypeError | AttributeError) for x in (self, other))
        if own != others:
            return others
        return self.steps > other.steps and message_of(self.error) != message_of(other.error)


def has_arrays(inputs: Any) -> bool:
    """Whether `with_tensors` would change anything. No array is copied."""
    found: list[Array] = []

    def note(array: Array) -> Array:
        found.append(array)
        return array

    _with_each_array(inputs, note)
    return bool(found)


def with_tensors(inputs: Any) -> Any:
    """A copy of each numeric array as a tensor. Only the containers that hold one are copied."""
    done: dict[int, torch.Tensor] = {}  # one array passed twice must stay one

    def convert(array: Array) -> torch.Tensor:
        if id(array) not in done:
            native = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
            done[id(array)] = torch.from_numpy(native)
        return done[id(array)]

    return _with_each_array(inputs, convert)


def isolated_attempt(model: Callable[..., Any], arguments: Arguments) -> Attempt:
    """Try a call, and leave everything as it was. One that may not be tried counts as working."""
    error = None
    try:
        with isolated_run(names=model, purpose="replay") as run:
            try:
                run.call(CallSnapshot.take(model, *arguments))
            except Exception as raised:
                error = raised
    except ReplayError:
        return Attempt(None, 0)
    return Attempt(error, len(run.record.steps))


def _with_each_array(inputs: Any, change: Callable[[Array], Any]) -> Any:
    def visit(item: Any) -> Any:
        # An object's own arrays stay, but a tokenizer's batch is a container in all but type.
        if isinstance(item, UserDict):
            return mapped(item, np.ndarray, visit)
        is_numeric = item.dtype.kind in "biufc" and item.dtype.char not in "gG"  # no long doubles
        return change(item) if is_numeric else item

    return mapped(inputs, (np.ndarray, UserDict), visit, objects=False)
