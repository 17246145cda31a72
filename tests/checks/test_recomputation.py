"""A checkpoint that computes something else the second time is named at the first op that does."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import tensorscope as ts
from tests.checks.sketches import Net, noise, verdicts
from tests.tracing.custom_functions import Cube, Twice

X = noise(8, 4)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.fc, self.norm = body, nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.cache, self.calls, self.table = [], 0, None
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        return self.body(self, self.fc(x))


def grows_a_cache(m, y):
    m.cache.append(y)
    return torch.cat(m.cache).tanh().exp()


def outgrows_its_input(m, y):
    m.cache.append(y)
    return (torch.cat(m.cache) + y).tanh()


def fills_a_table_once(m, y):
    if m.table is None:
        m.table = torch.arange(4.0).cos()
    return (y * m.table).tanh()


def logs_a_sample(m, y):
    m.table = y.detach() * random.random()
    return y.tanh()


RAISING = {
    "cache": (grows_a_cache, "cat"),
    "an op fails": (outgrows_its_input, "cat"),
    "dtype": (lambda m, y: y.to([0, torch.double, torch.float][m.calls]).sin(), "to"),
    "branch": (lambda m, y: y.sin().cos() if m.calls == 1 else y + 1, "sin"),
}
SILENT = {
    "own generator": (lambda m, y: (y * torch.rand(4, generator=m.generator)).tanh(), "rand"),
    "a mask that keeps as many": (
        lambda m, y: (y * (torch.rand(8, 4, generator=m.generator).argsort() > 1)).tanh(),
        "rand",
    ),
    "Python's generator": (lambda m, y: (y * random.random()).tanh(), "mul"),
    "counter": (lambda m, y: (y + m.calls).sin() * 2, "add"),
    "branch": (lambda m, y: y.sin() if m.calls == 1 else y.cos(), "sin"),
}
HEALTHY = {
    "dropout": lambda m, y: F.dropout(y.tanh()),
    "batch norm": lambda m, y: m.norm(y).relu_(),
    "lazy table": fills_a_table_once,
    "logging": logs_a_sample,
    "custom functions": lambda m, y: Cube.apply(Twice.apply(y)),
    "nested": lambda m, y: checkpoint(F.dropout, y.sin(), use_reentrant=False).exp(),
}


def checkpointed(body, reentrant=False, **options):
    def forward(m, x):
        return checkpoint(m.block, m.fc(x), use_reentrant=reentrant, **options).square().mean()

    return Net(forward, fc=nn.Linear(4, 4), block=Block(body))


def recorded(model):
    with ts.load(model).record() as trace:
        model(X).backward()
    return trace


@pytest.mark.parametrize(("body", "op"), RAISING.values(), ids=RAISING)
def test_torchs_error_is_placed_at_the_first_op_that_differs(body, op):
    trace = ts.trace(checkpointed(body), X).backward()
    assert verdicts(trace) == [f"backward-error {op}"]
    assert trace.findings.module[0] == "block"

    scope = ts.load(model := checkpointed(body))
    with pytest.raises((CheckpointError, RuntimeError)), scope.record() as own:
        model(X).backward()
    assert own.findings.details.equals(trace.findings.details)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("body", "op"), SILENT.values(), ids=SILENT)
def test_other_values_that_torch_lets_pass(body, op, reentrant):
    model = checkpointed(body, reentrant)
    assert verdicts(ts.trace(model, X).backward()) == [f"recomputation-differs {op}"]
    assert model.block.calls == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_last_dropout_without_its_random_state(reentrant):
    model = checkpointed(HEALTHY["dropout"], reentrant, preserve_rng_state=False)
    assert verdicts(ts.trace(model, X).backward()) == ["recomputation-differs dropout"]


def test_a_function_made_in_a_loop_recomputes_the_last_layer():
    def forward(m, x):
        for layer in m.layers:
            x = checkpoint(lambda y: layer(y).tanh(), x, use_reentrant=False)  # noqa: B023
        return x

    model = Net(forward, layers=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]))
    (found,) = ts.trace(model, X).backward().findings.itertuples()
    assert (found.module, found.op) == ("layers.0", "linear")
    assert "it ran in `layers.1`" in found.cause


def test_a_mode_that_changes_before_the_backward_pass():
    def forward(m, x):
        y = checkpoint(m.layers.eval(), x, use_reentrant=False)
        m.layers.train()
        return y

    model = Net(forward, layers=nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)))
    trace = ts.trace(model, X).backward()
    assert verdicts(trace) == ["backward-error dropout"]
    assert "train mode" in trace.findings.cause[0]


def test_the_users_own_backward_is_checked_and_not_changed():
    model = checkpointed(HEALTHY["dropout"], preserve_rng_state=False)
    twin, seed = copy.deepcopy(model), torch.get_rng_state()
    trace, after = recorded(model), torch.get_rng_state()
    assert verdicts(trace) == verdicts(trace.backward()) == ["recomputation-differs dropout"]
    torch.set_rng_state(seed)
    twin(X).backward()
    assert torch.get_rng_state().equal(after)
    assert model.fc.weight.grad.equal(twin.fc.weight.grad)


@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_a_difference_that_does_no_harm_is_no_finding(body):
    assert verdicts(recorded(checkpointed(body))) == []
    for reentrant in (False, True):
        assert verdicts(ts.trace(checkpointed(body, reentrant), X).backward()) == []
