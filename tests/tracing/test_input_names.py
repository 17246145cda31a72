"""A tensor inside an argument object is an input, under the name by which its user reaches it."""

import pytest
import torch
from torch import nn

import tensorscope as ts


class Graph:
    """Like torch_geometric's `Data`, it is callable and keeps its attributes in a private store."""

    def __init__(self, **tensors):
        self._store = tensors

    def __getattr__(self, name):
        try:
            return vars(self)["_store"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __call__(self):
        return iter(self._store.items())


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("kind", [Graph, Slotted])
def test_a_tensor_in_an_object_is_named_as_an_input(kind):
    found = ts.trace(lambda data: nn.Linear(3, 2)(data[0].x), [kind(x=torch.ones(2, 4))]).findings
    assert found.cause[0] == "The 4 came unchanged from the input `data[0].x`."


def test_the_weights_of_a_module_argument_are_no_inputs():
    found = ts.trace(lambda layer: layer.weight @ layer.weight, nn.Linear(3, 2)).findings
    assert found.origin[0] != "input"
