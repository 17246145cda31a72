"""An engine that behaves as DeepSpeed's does under ZeRO-1 and 2, in one process."""

import math
import sys
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import tensorscope as ts

LIMIT = 0.25  # of the gradient's norm


class Zero:
    """Takes the gradients away, skips on overflow, and steps a flat copy of each group."""

    def __init__(self, optimizer, scale, checks_overflow):
        self.optimizer, self.cur_scale, self.checks_overflow = optimizer, scale, checks_overflow
        self.groups = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = [parameters_to_vector(group["params"]).detach().requires_grad_()]
        self.sums, self.norms = [0] * len(self.groups), []

    def take_gradients(self):
        for number, group in enumerate(self.groups):
            self.sums[number] += parameters_to_vector(x.grad for x in group)
            for weight in group:
                weight.grad = None

    def step(self):
        flat, self.sums = [x / self.cur_scale for x in self.sums], [0] * len(self.groups)
        norm = self._global_grad_norm = float(torch.cat(flat).norm())
        self.norms.append(norm)
        if self.checks_overflow and not math.isfinite(norm):
            self.cur_scale = max(self.cur_scale / 2**60, 1)
            return
        groups = self.optimizer.param_groups
        for group, weights, gradient in zip(groups, self.groups, flat, strict=True):
            (master,), self.optimizer.param_groups = group["params"], [group]
            master.grad = gradient * min(LIMIT / norm, 1)
            self.optimizer.step()
            master.grad, self.optimizer.param_groups = None, groups
            for x, new in zip(weights, master.split([x.numel() for x in weights]), strict=True):
                x.data.copy_(new.view_as(x))


class DeepSpeedEngine(nn.Module):
    def __init__(self, scale=1.0, passes=1, checks_overflow=True):
        super().__init__()
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        weights = list(self.module.parameters())
        inner = torch.optim.AdamW([{"params": weights[::2]}, {"params": weights[1::2]}], 0.01)
        self.optimizer, self.passes, self.made = Zero(inner, scale, checks_overflow), passes, 0
        self.reductions = []

    def gradient_accumulation_steps(self):
        return self.passes

    def gradient_clipping(self):
        return LIMIT

    def forward(self, x):
        output = self.module(x)
        output.register_hook(lambda _: self.reductions.append("begun"))
        return output

    def backward(self, loss):
        (loss / self.passes * self.optimizer.cur_scale).backward()
        self.optimizer.take_gradients()

    def step(self):
        self.made += 1
        if self.made % self.passes == 0:
            self._take_model_step(None)

    def _take_model_step(self, lr_kwargs):
        self.optimizer.step()


@pytest.fixture(autouse=True)
def imported(monkeypatch):
    module = ModuleType("deepspeed.runtime.engine")
    module.DeepSpeedEngine = DeepSpeedEngine
    monkeypatch.setitem(sys.modules, module.__name__, module)


def train(engine, batches, bad=(), spoil=lambda y: y + (y * 0).sqrt()):
    losses, data = [], torch.Generator().manual_seed(1)
    for number in range(batches):
        y = engine(x := torch.randn(5, 3, generator=data))
        loss = 30 * ((spoil(y) if number in bad else y) - x[:, :1] * x[:, 1:2]).square().mean()
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
    return losses


@pytest.mark.parametrize("passes", [1, 3])
def test_a_healthy_run_has_its_own_iterations_losses_and_skips(passes):
    plain, engine = (DeepSpeedEngine(2.0**126, passes) for _ in range(2))
    train(plain, 6 * passes)
    with ts.load(engine.module).watch() as watch:
        losses = train(engine, 6 * passes)
    assert all(map(torch.equal, plain.parameters(), engine.parameters()))
    assert (list(watch.findings.check), watch.trace) == ([], None)
    history = watch.history
    assert list(history.loss) == pytest.approx(torch.tensor(losses).view(6, -1).mean(1).tolist())
    assert list(history.skipped) == [True] + [False] * 5
    assert list(history.unclipped_grad_norm[1:]) == pytest.approx(engine.optimizer.norms[1:])
    assert (set(history.grad_norm[1:]), set(history.lr)) == ({LIMIT}, {0.01})
    assert "1 skipped by DeepSpeed" in repr(watch)
    assert "__wrapped__" not in vars(DeepSpeedEngine.backward)


def test_a_batch_that_it_skips_is_no_failure_but_three_in_a_row_are():
    engine = DeepSpeedEngine()
    with pytest.raises(ts.NonFiniteError, match="skipped 3 steps in a row"):  # noqa: SIM117
        with ts.load(engine.module).watch() as watch:
            train(engine, 9, bad=[1, 3, 4, 5])
    found = watch.findings.iloc[0]
    assert (found.check, found.op, found.iteration) == ("nonfinite-gradient", "sqrt", 5)
    assert len(engine.reductions) == 6  # the replay has started none


def test_a_nan_that_it_would_apply_reaches_no_group():
    plain, engine = (DeepSpeedEngine(checks_overflow=False) for _ in range(2))
    train(plain, 2)
    with pytest.raises(ts.NonFiniteError, match="Iteration 2"), ts.load(engine.module).watch():
        train(engine, 4, bad=[2])
    assert all(map(torch.equal, plain.parameters(), engine.parameters()))
    assert len(engine.optimizer.optimizer.param_groups) == 2
