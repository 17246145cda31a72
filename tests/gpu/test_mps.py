"""Apple's GPUs: no float64, and a generator and an autocast state of their own."""

import math
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tensorscope as ts
from tensorscope.loading.placement import with_float64
from tensorscope.torch_compat import devices
from tensorscope.torch_compat.quick_modes import ModeReader
from tensorscope.tracing import statistics
from tensorscope.tracing.moments import device_moments
from tests.tracing.test_statistics import AWKWARD
from tests.zoo import Lambda, check_statistics, noisy, same


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) is not torch.float64, func
        return result


@pytest.fixture
def generator(monkeypatch):
    """This machine claims to have such a GPU, whose generator this is."""
    generator = torch.Generator().manual_seed(3)
    monkeypatch.setattr(devices, "HAS_MPS", True)
    monkeypatch.setattr(devices, "AUTOCAST_KINDS", ("cpu", "cuda", "mps"))
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    return generator


def test_its_generator_is_replayed_and_put_back(generator):
    draw = torch.mps._get_default_mps_generator
    trace = ts.trace(lambda: torch.tensor(torch.rand(3, generator=draw()).tolist()) * 2)
    after = generator.get_state()
    same(trace.value(len(trace.steps) - 1), trace.output)
    same(generator.get_state(), after)


def test_its_autocast_is_replayed_and_watched(generator):
    reader = ModeReader()
    torch.set_autocast_enabled("mps", True)
    try:
        trace = ts.trace(lambda x: x * (1 + torch.is_autocast_enabled("mps")), torch.ones(2))
        assert reader.now().is_autocast
    finally:
        torch.set_autocast_enabled("mps", False)
    same(trace.value(0), torch.full((2,), 2.0))
    assert not torch.is_autocast_enabled("mps")


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([1.0, 3e38, math.inf, -3e38]).bfloat16(),
        torch.tensor([1e4, 1e4 + 0.01, math.nan]),
        2**31 - 1 - torch.arange(9, dtype=torch.int32),
        torch.arange(9) - 2**40,
    ],
)
def test_exact_statistics_need_no_float64(x, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with NoFloat64():
        parts = [device_moments(x)]
    check_statistics(statistics.combine(statistics.PendingStatistics(parts)), x)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_probe_needs_no_float64(leaks, monkeypatch):
    model = Lambda(lambda m, x: (x - x.mean(0) if leaks else x).tanh())
    monkeypatch.setattr(torch.Tensor, "is_mps", True)

    def double(tensor, widen=torch.Tensor.double):
        caller = sys._getframe(1).f_code.co_filename
        assert caller.endswith(("perturbing.py", "moments.py")), "only these work on the CPU"
        return widen(tensor)

    monkeypatch.setattr(torch.Tensor, "double", double)
    trace = ts.load(model).probe(torch.randn(5, 4))
    assert list(trace.findings.check) == ["batch-leak"] * leaks
    assert not any("failed" in note for note in trace.notes)


def test_auto_keeps_an_onnx_model_off_it():
    mps = torch.device("mps", 0)
    assert (with_float64("auto", mps).type, with_float64("mps", mps)) == ("cpu", mps)


@pytest.mark.skipif(not devices.HAS_MPS, reason="needs an Apple GPU")
def test_on_a_real_one():
    scope = ts.load(noisy(), device="auto")
    with torch.autocast("mps"):
        trace = scope.run(torch.randn(5, 4))
    same(trace.value(len(trace.steps) - 1), trace.output)
    assert trace.backward().findings.empty
    for name in ("plain", "non-finite", "mask", "large mean", "large integers", "expanded"):
        x = AWKWARD[name](1000)
        check_statistics(ts.trace(torch.clone, x.to("mps")).steps.iloc[0], x)
