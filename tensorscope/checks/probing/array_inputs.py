"""Lets the experiments, which change tensors, change a NumPy input."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorscope.torch_compat.nesting import Arguments, mapped


@dataclass(frozen=True, eq=False)
class ArrayInput:
    """Stands for an array among the arguments. The model gets `values`, laid out as `array` is."""

    array: np.ndarray[Any, Any]
    values: torch.Tensor


def with_arrays(arguments: Arguments) -> Arguments:
    """The arguments as the model takes them."""

    @functools.cache  # one array passed twice must stay one
    def array(given: ArrayInput) -> np.ndarray[Any, Any]:
        made = np.empty_like(given.array, shape=tuple(given.values.shape))
        np.copyto(made, given.values.numpy())
        return made

    result: Arguments = mapped(arguments, ArrayInput, array)
    return result
