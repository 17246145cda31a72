"""What statistics cost on an accelerator, and what becomes of those that the short cut misses."""

import math
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorscope as ts
from tensorscope.torch_compat import cuda, devices
from tensorscope.tracing import statistics
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.meter import Meter
from tests.tracing.test_statistics import AWKWARD
from tests.zoo import STATISTICS, Lambda, check_statistics, noted


class Kernels(TorchDispatchMode):
    """Counts the work on meta tensors, which raise when the host would wait for their values."""

    def __init__(self, tensor):
        super().__init__()
        self.storage, self.count, self.reads, self.temporaries = tensor.untyped_storage(), 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        known = [x.untyped_storage() for x in given]
        for made in tree_leaves(result):
            assert made.dtype is not torch.float64
            self.temporaries += 0 if made.untyped_storage() in known else made.nbytes
        if not func.is_view and "empty" not in func.name():
            self.count, self.reads = self.count + 1, self.reads + known.count(self.storage)
        if "aminmax" in func.name() and kwargs.get("dim") is None:
            assert args[0].is_contiguous(), "or else it copies"
        return result


VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, 2),
    "a third of each row": lambda x: x[..., :1024],
    "every other": lambda x: x.view(-1)[::2],
    "expanded": lambda x: x[:, None].expand(-1, 16, -1, -1),
    "expanded slice": lambda x: x[:, None, :, 5:].expand(-1, 16, -1, -1),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_finite_tensor_takes_four_kernels_and_three_reads(view, dtype, monkeypatch):
    monkeypatch.setattr(statistics, "_has_elements", lambda tensor: True)
    monkeypatch.setattr(statistics, "unobserved", nullcontext)
    x = view(torch.empty(8, 512, 4096, dtype=dtype, device="meta"))
    with Kernels(x) as kernels:
        assert Meter().measure(describe(x), x)
    assert kernels.count <= 4
    assert kernels.reads == 3
    assert kernels.temporaries < statistics.without_repeats(x).nbytes / 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:], lambda x: x[:5, 1:6].T])
def test_an_ordinary_tensor_is_not_needed_again(view, dtype, deferred):
    x = view((torch.randn(40, 50) * 3 + 1).to(dtype))
    meter, value, kept = Meter(), describe(x), x.clone()
    meter.measure(value, x)
    x.zero_()
    meter.fetch()
    check_statistics(value.stats, kept)


def test_a_tensor_that_is_left_gets_exact_statistics(deferred):
    meter, tensors = Meter(), [make(1000) for make in AWKWARD.values()]
    values, twins = [describe(x) for x in tensors], [describe(x) for x in tensors]
    for tensor, value, twin in zip(tensors, values, twins, strict=True):
        assert meter.measure(value, tensor)
        assert meter.share(twin, value)
    assert all(value.stats is None for value in values)
    meter.fetch()
    for tensor, value, twin in zip(tensors, values, twins, strict=True):
        check_statistics(value.stats, tensor)
        check_statistics(twin.stats, tensor)


def test_no_tensor_is_kept_alive(deferred):
    meter, x = Meter(), torch.tensor([1.0, math.nan])
    value, reference = describe(x), weakref.ref(x)
    meter.measure(value, x)
    del x
    assert reference() is None
    meter.fetch()
    assert (value.stats, value.has_nan) == (None, True)


def awkward(m, x):
    y = m.linear(x).log()  # NaN
    y.nan_to_num_(0.0).data.sub_(y.max()).reciprocal_()  # inf
    y = y.clamp_(-1, 1).mul(1e30).mul_(1e-32).add_(1e4)  # huge, then close together
    return y - 1e4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_brings_those_of_overwritten_tensors(mode, deferred):
    model, x = Lambda(awkward, linear=nn.Linear(4, 30)), torch.randn(5, 4)
    with mode():
        expected = ts.load(model, stats=False).run(x)
        trace = ts.trace(model, x)
    assert trace.steps.nan.any()
    assert trace.steps.inf.any()
    for step, row in trace.steps.iterrows():
        check_statistics(row, expected.value(step))
    assert not noted(trace, "statistics")


@pytest.mark.parametrize("first", [torch.log, lambda x: x + 1e5])
def test_a_write_that_no_version_shows_leaves_earlier_steps_their_own(first, deferred):
    def overwrite(x):
        y = first(x)
        y.data[:].zero_()
        return y

    x = torch.linspace(-1, 1, 8)
    check_statistics(ts.trace(overwrite, x).steps.iloc[0], first(x))


def test_a_write_that_the_tracer_cannot_see_hides_no_nan(deferred):
    meter, x = Meter(), torch.tensor([1.0, math.nan])
    meter.measure(value := describe(x), x)
    x.data.zero_()
    meter.fetch()
    assert value.has_nan


def test_a_comparison_of_unread_traces_has_them_too(deferred):
    model, x = Lambda(awkward, linear=nn.Linear(4, 30)), torch.randn(5, 4)
    fresh, read = ([ts.trace(model, x), ts.trace(model, x + 1)] for _ in range(2))
    assert all(trace.steps.nan.notna().all() for trace in read)
    assert ts.compare(*fresh).table.equals(ts.compare(*read).table)


def without_replay(function):
    model = Lambda(function, linear=nn.Linear(4, 30))
    with torch.no_grad():
        trace = ts.trace(model, torch.randn(5, 4))
        model.linear.weight.add_(1)
    return trace


def test_without_a_replay_they_are_absent_and_the_trace_says_so(deferred):
    trace = without_replay(awkward)
    assert trace.steps.query("op in ('log', 'reciprocal_')")[STATISTICS].isna().all(axis=None)
    assert noted(trace, "non-finite or extreme")
    check_statistics(trace.steps.iloc[-1], trace.output)


@pytest.mark.parametrize("number", [-math.inf, torch.finfo().min])
def test_a_mask_needs_no_replay(number, deferred):
    def attend(m, x):
        mask = torch.full((5, 30), number).triu(1)[None]
        return (m.linear(x) + mask).softmax(-1)

    trace = without_replay(attend)
    assert trace.steps[STATISTICS[4:]].notna().all(axis=None)
    assert trace.findings.empty
    assert not trace.notes


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_running_out_of_memory_is_reported_as_that(error, deferred, monkeypatch):
    def start_quick(tensor, start=statistics.start_quick):
        if tensor.numel() > 100:
            raise error("MPS backend out of memory")
        return start(tensor)

    monkeypatch.setattr(statistics, "start_quick", start_quick)
    trace = ts.trace(lambda x: x.exp().sum(), torch.ones(1000))
    assert trace.error is None
    assert list(trace.steps["max"].isna()) == [True, False]
    [note] = trace.notes
    assert "ran out of memory for the statistics of 1 tensor" in note
    with pytest.raises(AssertionError, match="out of memory"):
        trace.assert_ok()


def test_a_non_blocking_copy_is_not_read_before_it_has_arrived(deferred, monkeypatch):
    """The copy is garbage until the host waits."""
    in_flight = []

    @torch.library.custom_op("tensorscope_tests::to_host", mutates_args=[])
    def to_host(x: torch.Tensor) -> torch.Tensor:
        copy = torch.full_like(x, math.nan)
        in_flight.append((copy, x))
        return copy

    def wait():
        while in_flight:
            copy, x = in_flight.pop()
            copy.data.copy_(x)

    monkeypatch.setattr(cuda, "wait", wait)
    monkeypatch.setattr(devices, "may_be_in_use", lambda: True)
    monkeypatch.setattr(cuda, "may_be_in_transit", lambda x: any(x is y for y, _ in in_flight))
    x = torch.randn(9)
    trace = ts.trace(lambda x: to_host(x * 2), x)
    check_statistics(trace.steps.iloc[-1], x * 2)
    assert trace.findings.empty


def test_a_real_non_blocking_copy(gpu):
    def model(x):
        torch.cuda._sleep(200_000_000)  # cycles
        return (x * 2).to("cpu", non_blocking=True)

    x = torch.randn(1000, device=gpu)
    check_statistics(ts.trace(model, x).steps.iloc[-1], x * 2)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_allocator_sees_no_large_temporary(view, gpu):
    x = view(torch.randn(8, 512, 4096, device=gpu).bfloat16())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stats = statistics.statistics(x)
    assert torch.cuda.max_memory_allocated() - before < statistics.without_repeats(x).nbytes / 8
    assert stats.std == pytest.approx(x.float().std().item(), rel=1e-4)
