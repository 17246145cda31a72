"""A profile runs the model many times, and leaves no trace of that."""

import copy
import gc
import os
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tensorscope.torch_compat.allocator_events import is_profiler_running
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import saved_tensor_hooks
from tests.conftest import torch_state
from tests.replay.stateful import everything
from tests.tracing.test_interrupts import interrupted
from tests.zoo import Lambda


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5, 4, max_norm=0.1), nn.BatchNorm1d(4)
        self.generator, self.calls, self.seen = torch.Generator().manual_seed(1), 0, []

    def forward(self, ids, x):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        noise = torch.rand(4, generator=self.generator) + torch.rand(4)
        return self.norm(self.table(ids) + x.mul_(2) + noise)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_its_gradients_the_inputs_and_the_generators_stay(fails, profiled):
    model, x, stepped = Restless(), torch.ones(3, 4), []
    model.norm.weight.grad = gradient = torch.ones(4)
    model.norm.bias.register_post_accumulate_grad_hook(stepped.append)
    weights, own, rng = (
        copy.deepcopy(model.state_dict()),
        model.generator.get_state(),
        RngState.now(),
    )
    tracing = sys.gettrace()
    if fails:
        with pytest.raises(ZeroDivisionError):
            profiled(model, torch.arange(3), x, loss=lambda _: 1 / 0)
    else:
        assert profiled(model, torch.arange(3), x, backward=True).gaps == []
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [x.grad for x in model.parameters()] == [None, gradient, None]
    assert (gradient == 1).all()
    assert (x == 1).all()
    assert (model.calls, model.seen, stepped) == (0, [], [])
    assert rng.same_as(RngState.now())
    assert own.equal(model.generator.get_state())
    assert (gc.isenabled(), sys.gettrace()) == (True, tracing)
    model(torch.arange(3), x).sum().backward()
    assert len(stepped) == 1


def test_a_whole_training_step_is_taken_back(profiled):
    model = nn.Linear(4, 2)
    optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()

    def train(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile = profiled(train, torch.ones(3, 4))
    assert list(profile.steps.op[profile.steps.flops == 48]) == ["linear", "backward"]
    assert model.weight.equal(before)
    assert (model.weight.grad, dict(optimizer.state)) == (None, {})


def test_a_graph_of_the_users_is_not_used_up(profiled):
    leaf = torch.ones(3, requires_grad=True)
    scale, given = leaf.exp(), leaf.sin()
    profiled(lambda x: x * scale * leaf, given, backward=True)
    assert leaf.grad is None
    (scale + given).sum().backward()


def test_hooks_and_retained_gradients_in_the_users_graph_see_no_pass(profiled):
    leaf, seen = torch.ones(3, requires_grad=True), []
    deep = leaf.exp()
    scale = deep * 2
    deep.retain_grad()
    scale.register_hook(seen.append)
    scale.grad_fn.register_prehook(seen.append)
    profile = profiled(lambda x: x * scale, torch.ones(3), backward=True)
    assert (deep.grad, seen) == (None, [])
    assert "a graph from before the call" in profile.notes[0]
    scale.sum().backward()
    assert (deep.grad.tolist(), len(seen)) == ([2, 2, 2], 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_on_a_weights_accumulator_sees_no_pass(reentrant, profiled):
    model, x, steps = nn.Linear(2, 2), torch.ones(2, requires_grad=True), []
    accumulator = torch.autograd.graph.get_gradient_edge(model.weight).node
    accumulator.register_hook(lambda *_: steps.append(1))
    profiled(lambda x: checkpoint(model, x, use_reentrant=reentrant), x, backward=True)
    assert (steps, accumulator.metadata) == ([], {})
    model(x).sum().backward()
    assert steps == [1]


def test_the_models_error_is_raised_as_it_is(profiled):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        profiled(nn.Linear(4, 2), torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        profiled(lambda x: x.exp().add_(1), torch.ones(3, requires_grad=True), backward=True)


def test_what_only_the_first_call_does_is_left_out(profiled):
    def forward(m, x):
        if m.table is None:
            m.table = torch.ones(4, 4) @ torch.ones(4, 4)
        return m.lazy(x @ m.table)

    model = Lambda(forward, lazy=nn.LazyLinear(2))
    model.table = None
    profile = profiled(model, torch.ones(1, 4), backward=True)
    assert (profile.flops, profile.parameter_bytes) == (2 * 16 + 2 * 8, 40)
    assert "The first call ran 5 steps, and later ones run 2" in profile.notes[0]
    assert (model.table, type(model.lazy)) == (None, nn.LazyLinear)


def test_a_cache_that_grows_is_profiled_as_it_is_now(profiled):
    def forward(m, x):
        m.cache = torch.cat([m.cache, x])
        return m.cache @ x.T

    model = Lambda(forward)
    model.cache = torch.ones(2, 4)
    profile = profiled(model, torch.ones(1, 4))
    assert (profile.flops, profile.gaps, len(model.cache)) == (2 * 3 * 4, [], 2)


def test_a_state_that_carries_its_graph_does_not_bring_the_warm_ups(profiled):
    def forward(m, x):
        m.state = m.cell(m.state + x).tanh()
        return m.state

    model = Lambda(forward, cell=nn.Linear(4, 4))
    model.state = torch.zeros(1, 4)
    profile = profiled(model, torch.ones(1, 4), backward=True)
    assert (profile.flops, profile.backward_flops, model.state.grad_fn) == (32, 32, None)


def test_iterators_are_not_used_up(profiled):
    items = iter([torch.ones(2)])
    assert list(profiled(lambda xs: next(xs) + 1, items).steps.op) == ["add"]
    assert next(items).shape == (2,)
    with pytest.raises(ts.ReplayError, match="many times, but the generator cannot be copied"):
        profiled(lambda xs: next(xs) + 1, (x for x in [torch.ones(2)]))


def test_it_keeps_no_activation(profiled):
    profile = profiled(
        lambda x: x.repeat(7, 11).exp(), torch.ones(3).requires_grad_(), backward=True
    )
    assert profile.saved_bytes == 4 * 7 * 33
    assert not any(type(x) is torch.Tensor and x.shape == (7, 33) for x in gc.get_objects())


def test_a_trace_or_a_watch_round_it_sees_none_of_its_passes(profiled):
    model, x = nn.Linear(2, 2), torch.ones(2)
    with ts.load(model).record() as trace:
        model(x)
        assert profiled(model, x, backward=True).flops == 8
        model(x)
    assert list(trace.steps.op) == ["linear", "linear"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ts.load(model).watch() as watch:
        for _ in range(2):
            optimizer.zero_grad()
            model(x).sum().backward()
            assert profiled(model, x, backward=True).flops == 8
            optimizer.step()
    assert (len(watch.history), len(watch.findings)) == (2, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_call_leaves_nothing_behind(profiled):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(3, 2)

    def state():
        hooks = len(nn.modules.module._global_forward_pre_hooks), saved_tensor_hooks()
        process = gc.isenabled(), is_profiler_running(), os.fstat(2).st_ino
        return torch_state(), everything(model), hooks, process

    def action():
        profiled(model, x, backward=True)

    action()
    before, calls = state(), interrupted(action, 0)[0]
    for nth in range(1, calls, calls // 20):
        _, _error = interrupted(action, nth)
        assert state() == before, f"at call {nth}"
