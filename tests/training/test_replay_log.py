"""The log takes short cuts, and a replay is still right or refused."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.watch import watch_session_of
from tensorscope.replay.random_states import RandomStates
from tensorscope.replay.state_cache import StateCache
from tensorscope.torch_compat.global_state import RngState
from tensorscope.training import replay_log

pytestmark = pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")


class Configured(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.rate, self.options, self.history = 0.5, {"a": True}, []


CHANGES = {
    "mode": lambda model: model[1].eval(),
    "attribute": lambda model: setattr(model, "rate", 0.25),
    "new attribute": lambda model: setattr(model[0], "scale", 2),
    "key": lambda model: model.options.update(b=model.options.pop("a")),
    "list": lambda model: model.history.append(1),
    "parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(2))),
    "buffer": lambda model: setattr(model[1], "running_mean", torch.ones(2)),
    "first buffer": lambda model: model[0].register_buffer("mask", torch.ones(2)),
    "child": lambda model: model.append(nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_state_is_reused_until_something_in_it_is_replaced(change):
    model, cache = Configured(), StateCache()
    first = cache.state_of(model)
    model(torch.randn(3, 2))
    assert cache.state_of(model) is first
    CHANGES[change](model)
    assert cache.state_of(model) is not first


@pytest.mark.parametrize("member", [np.zeros(2), torch.Generator(), random.Random()], ids=type)
def test_a_state_that_can_change_in_place_is_never_reused(member):
    model, cache = Configured(), StateCache()
    model.member = member
    assert cache.state_of(model) is not cache.state_of(model)


def test_the_quick_random_states_are_the_real_ones_after_every_kind_of_draw():
    states, gauss = RandomStates(), lambda: random.gauss(0, 1)
    draws = [random.random, gauss, gauss, np.random.rand, np.random.randn, np.random.randn]
    for draw in (int, *draws, lambda: torch.rand(1), lambda: np.random.seed(1), int):
        draw()
        assert states.now().same_as(RngState.now())


class Root(nn.Module):
    """Its gradient is NaN, and its loss is not."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden).sum() + (hidden * 0).sqrt().sum()


def _fused_step(model):
    model.body.weight.grad = torch.ones(2, 2)
    torch.optim.Adam([model.body.weight], fused=True).step()


def _through_numpy(weight):
    weight.detach().numpy()[:] += 1


WRITES = {
    "nothing": (lambda model: None, None),
    "fused": (_fused_step, "weights have changed|replay's loss"),
    "data": (lambda model: model.body.weight.data.add_(1), r"`add_` wrote to them \(test_"),
    "unseen, sampled": (lambda model: _through_numpy(model.head.bias), "weights were written"),
    "unseen": (lambda model: _through_numpy(model.body.bias), "The replay's loss was"),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_replay_is_refused_if_the_weights_have_changed_in_any_way(write):
    model, (change, refusal) = Root(), WRITES[write]
    with pytest.raises(FloatingPointError), ts.load(model).watch() as watch:  # noqa: PT012
        loss = model(torch.ones(2))
        change(model)
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert ("sqrt" in set(watch.trace.findings.op)) == (refusal is None)
    assert refusal is None or re.search(refusal, " ".join(watch.trace.notes))


def test_a_late_iteration_is_replayed_with_the_state_and_the_draws_that_it_had():
    class Noisy(nn.Linear):
        shift = 1.0

        def forward(self, x):
            return super().forward(x) * random.random() * np.random.randn() + self.shift

    model, outputs = Noisy(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(FloatingPointError), ts.load(model).watch() as watch:  # noqa: PT012
        for shift in (1.0, 1.0, 1.0, -50.0):
            model.shift = shift
            outputs.append(model(torch.ones(2)))
            model.shift = 0.0
            (outputs[-1] + 20).log().sum().backward()
            optimizer.step()
    assert watch.trace.output.equal(outputs[-1])


@pytest.mark.parametrize("passes", [1, 40])
def test_the_bound_on_batches_holds_within_one_backward_pass_and_over_many(monkeypatch, passes):
    monkeypatch.setattr(replay_log, "MAX_HELD", 1 << 20)
    model = nn.Linear(256, 1)
    with ts.load(model).watch() as watch:
        entries = watch_session_of(watch).watcher.log._log.entries
        for _ in range(passes):
            sum(model(torch.ones(128, 256)).sum() for _ in range(40 // passes)).backward()
            assert sum(x.size for x in entries) <= 1 << 20
        assert sum(x.size for x in entries) > 1 << 19 or passes == 1
