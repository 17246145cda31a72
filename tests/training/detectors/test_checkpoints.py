import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD

from tests.training.detectors.watching import assert_silent, each, fit, mlp, only_finding


def net(**parts):
    parts = parts or {"encoder": mlp(), "head": nn.Linear(3, 3)}
    model = nn.Sequential()
    for name, part in parts.items():
        model.add_module(name, part)
    return model


def renamed(old, new):
    return {key.replace(old, new): x for key, x in net().state_dict().items()}


def loading(*states):
    def loop(model):
        for state in states:
            model.load_state_dict(state, strict=False)  # culprit
        fit(model, SGD(model.parameters(), 0.1), 1)

    return loop


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (lambda: net(module=net()).state_dict(), "Remove the prefix `module.`"),
        (lambda: mlp().state_dict(), "into the submodule `encoder`"),
        (lambda: renamed("encoder.2.", "encoder.2.base_layer."), "2 weights were not"),
        (lambda: renamed("encoder.", "backbone."), "`backbone.0.weight` where the model has"),
        (lambda: renamed("0.bias", "0.beta"), "1 weight was not"),
        (lambda: {"epoch": 3, "model": net().state_dict()}, "checkpoint['model']"),
        (dict, "None of the weights"),
    ],
)
def test_keys_that_do_not_match(state, words):
    assert words in only_finding(loading(state()), net(), "weights-not-loaded").text


def test_a_best_state_that_was_never_copied():
    def loop(model):
        best = model.state_dict()
        fit(model, SGD(model.parameters(), 0.1), 2)
        model.load_state_dict(best)  # culprit

    assert "deepcopy" in only_finding(loop, net(), "weights-not-loaded").hint


@pytest.mark.parametrize(
    "states",
    [
        lambda: [renamed("head.", "old_head.")],
        lambda: [net(module=net()).state_dict(), net().state_dict()],
        lambda: [{key: x} for key, x in net().state_dict().items()],
    ],
    ids=["a new head", "a second try", "shards"],
)
def test_partial_loads_that_are_meant_are_no_faults(states):
    assert_silent(loading(*states()), net())


def copied_best_state(model):
    best = copy.deepcopy(model.state_dict())
    fit(model, SGD(model.parameters(), 0.1), 2)
    model.load_state_dict(state_dict=best)


def edited_in_place(model):
    state = model.state_dict()
    state["head.bias"].copy_(torch.ones(3))
    model.load_state_dict(state)
    fit(model, SGD(model.parameters(), 0.1), 2)


@pytest.mark.parametrize("loop", each(copied_best_state, edited_in_place))
def test_states_of_the_model_itself_can_be_loaded(loop):
    assert_silent(loop, net())
