"""A module's time is the model's own. The clock here moves only when the test moves it."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.tracing import handover, tracer


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    for module in (handover, tracer):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def model_spending(spend):
    class Slow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            spend(2 * (func is torch.tanh))
            return super().__torch_function__(func, types, args, kwargs)

    class Inner(nn.Module):
        def forward(self, x):
            spend(1)
            return ts.tap("middle", torch.tanh(x))

    return nn.Sequential(Inner(), Inner()), torch.ones(2).as_subclass(Slow)


def test_a_module_has_its_ops_and_its_own_code_but_not_the_hooks(spend):
    model, x = model_spending(spend)
    scope = ts.load(model, stats=False)
    for pattern in ("*", "*:tanh", "*:middle"):
        for side in ("input", "output"):
            scope.hook(pattern, lambda *_: spend(100), on=side)
    trace = scope.run(x)
    assert list(trace.steps.seconds) == [2, 2]
    assert "2 steps in 6" in repr(trace)
    assert list(trace.modules.seconds) == pytest.approx([6, 3, 3], abs=1e-3)


def test_a_pause_does_not_count(spend):
    model, x = model_spending(spend)
    with ts.load(model, stats=False).debug(x) as debugger:
        while not debugger.done:
            spend(100)
            debugger.step()
        assert list(debugger.trace.modules.seconds) == pytest.approx([6, 3, 3], abs=1e-3)


def test_handing_many_ops_over_to_the_tracer_does_not_count(spend):
    class Many(nn.Module):
        def forward(self, x):
            for _ in range(50):
                spend(handover.HANDOVER / 2)
                x = x + 1
            return x

    assert list(ts.load(Many()).run(torch.ones(2)).modules.seconds) == [0]
