"""Finds the NumPy arrays among a call's inputs, and converts them."""

import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorscope.torch_compat.nesting import mapped

Array = np.ndarray[Any, Any]


def arrays_in(inputs: Any) -> list[Array]:
    """The arrays that `with_tensors` would convert. None is copied."""
    found: list[Array] = []

    def note(array: Array) -> Array:
        found.append(array)
        return array

    with_each_array(inputs, note)
    return found


def as_tensor(array: Array) -> torch.Tensor:
    """A copy, whatever the array's strides and byte order."""
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def with_tensors(inputs: Any) -> Any:
    """A copy of each numeric array as a tensor. Only the containers that hold one are copied."""
    return with_each_array(inputs, as_tensor)


def with_dtype(inputs: Any, dtype: torch.dtype | None) -> Any:
    """The inputs with their floating arrays cast, if NumPy has that dtype."""
    if dtype in (None, torch.bfloat16):
        return inputs
    name = str(dtype).removeprefix("torch.")
    return with_each_array(inputs, lambda x: x.astype(name, copy=False) if is_floating(x) else x)


def is_floating(array: Array) -> bool:
    return bool(array.dtype.kind == "f")


def with_each_array(inputs: Any, change: Callable[[Array], Any]) -> Any:
    """Apply `change` to each array that a tensor could hold. One passed twice stays one."""
    visit = functools.partial(_visit, change, {})
    return mapped(inputs, (np.ndarray, UserDict), visit, objects=False)


def _visit(change: Callable[[Array], Any], done: dict[int, Any], item: Any) -> Any:
    if isinstance(item, UserDict):
        # An object's own arrays stay, but a tokenizer's batch is a container in all but type.
        return mapped(item, np.ndarray, functools.partial(_visit, change, done))
    if id(item) not in done:
        is_numeric = item.dtype.kind in "biufc" and item.dtype.char not in "gG"  # no long doubles
        done[id(item)] = change(item) if is_numeric else item
    return done[id(item)]
