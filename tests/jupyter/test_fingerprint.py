"""What counts as a change of a model, and what does not."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tensorscope.jupyter.fingerprint import fingerprint

SETTINGS = "attributes, hooks or code"
OFFSETS = {"first": 1}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.act = nn.Linear(64, 64), nn.BatchNorm1d(64), torch.relu
        self.axis, self.unset, self.table = -1, float("nan"), np.zeros(3)
        self.generator = torch.Generator()
        self.register_buffer("mask", torch.ones(64))

    def forward(self, x):
        noise = torch.rand(1, generator=self.generator)
        return (
            self.act(self.norm(self.fc(x))).softmax(self.axis) * self.mask
            + OFFSETS["first"]
            + noise
        )


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda net: net.fc.weight.data[30, 40].add_(1), "weights"),
        (lambda net: net.fc.requires_grad_(False), "weights"),
        (lambda net: net.half(), "weights"),
        (lambda net: net.norm.eval(), "modes"),
        (lambda net: setattr(net, "norm", nn.BatchNorm1d(64)), "layers"),
        (lambda net: net.mask.data[3].zero_(), "buffers"),
        (lambda net: setattr(net, "axis", -2), SETTINGS),
        (lambda net: setattr(net, "act", torch.tanh), SETTINGS),
        (lambda net: net.table.fill(1), SETTINGS),
        (lambda net: net.fc.register_forward_hook(lambda *_: None), SETTINGS),
        (lambda net: OFFSETS.update(first=OFFSETS["first"] + 1), SETTINGS),
    ],
)
@pytest.mark.parametrize("in_a_function", [False, True])
def test_each_change_shows_in_its_part(change, part, in_a_function):
    net = Net()
    model = (lambda x: net(x)) if in_a_function else net
    before = fingerprint(model).parts
    change(net)
    assert next(key for key, x in fingerprint(model).parts.items() if x != before[key]) == part


def test_a_call_is_no_change_and_nothing_is_kept_alive():
    net = Net()
    before = fingerprint(net)
    net(torch.randn(4, 64)).sum().backward()
    net.unset = float("nan")
    assert before.parts
    assert fingerprint(net) == before
    alive = weakref.ref(net.fc.weight)
    del net
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(2),
        lambda: nn.Linear(2, 2, device="meta"),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, 2, dtype=torch.complex64),
        lambda: {"ids": torch.ones(2, 3).long().T, "text": ["a"], "array": np.array([None])},
    ],
)
def test_unusual_models_and_inputs_can_be_read(make):
    thing = make()
    assert fingerprint(thing).parts == fingerprint(thing).parts != {}
