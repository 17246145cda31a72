"""What CUDA changes in the engine's order of work, with a stand-in for the few calls into it."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing import tracer
from tests.saved.sameness import assert_same_views, reopened
from tests.zoo import Lambda, noted, same


def trained(function):
    """The findings of a step whose update keeps it from being replayed."""
    model = Lambda(lambda m, x: function(m.linear(x).abs() + 1), linear=nn.Linear(2, 2))
    scope, optimizer = ts.load(model), torch.optim.SGD(model.parameters(), lr=0.1)
    with scope.record() as trace:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return trace.findings, trace


def masked(x):
    return x.masked_fill(x > 0, -math.inf)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: (-x).sqrt() * 2, "sqrt"),
        (lambda x: (x * 1000).exp() * 0, "exp"),
        (lambda x: (x * 1000).exp() + 1, "exp"),
        (lambda x: masked(x).softmax(0) * 2, "softmax"),
    ],
)
def test_without_a_replay_the_statistics_still_name_the_birth(function, op, deferred):
    findings, trace = trained(function)
    assert (findings.check[0], findings.op[0]) == ("nonfinite", op)
    assert noted(trace, "could not be followed")


def test_without_a_replay_a_mask_is_still_no_fault(deferred):
    assert trained(masked)[0].empty


def test_a_generator_that_started_after_a_snapshot_goes_back_to_its_seed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: False)
        before = RngState.now()
    generator = torch.Generator().manual_seed(7)
    first = torch.rand(3, generator=generator)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    before.restore()
    same(torch.rand(3, generator=generator), first)


def test_only_gpus_in_use_are_waited_for_and_a_dead_one_raises_nothing(monkeypatch):
    waited = []

    def synchronize(index):
        waited.append(index)
        raise RuntimeError("CUDA error: device-side assert triggered")

    contexts = [True, False, True]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", contexts.__len__)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", contexts.__getitem__, raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    cuda.wait()
    assert waited == [0, 2]


def test_leaving_a_stream_starts_no_context_on_the_threads_own_device(monkeypatch):
    idle, default, own = (
        SimpleNamespace(device=x, device_index=x, id=y) for x, y in ["0a", "3a", "3b"]
    )
    made_current, returned_to = [], []
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device=None: default if device else idle
    )
    monkeypatch.setattr(torch.cuda, "set_stream", made_current.append)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", returned_to.append)
    with UndoStack() as undo:
        cuda.use_stream(own, undo)
    assert (made_current, returned_to) == ([own, default], ["0"])


def test_replay_and_stepping_run_inside_the_stream_of_the_call(monkeypatch):
    entered, seen = [], []

    def use_stream(stream, undo):
        entered.append(stream)
        undo.callback(entered.clear)

    note, copy = seen.append, entered.copy  # a replay would put back the lists themselves

    def model(x):
        note(copy())
        return x * 2

    trace = ts.trace(model, torch.ones(2))
    run_of(trace).require_replayer().tape.segments[0].snapshot.stream = "of the run"
    monkeypatch.setattr(cuda, "use_stream", use_stream)
    monkeypatch.setattr(cuda, "current_stream", lambda: "of the cell")
    ts.load(model).debug(torch.ones(2)).resume()
    trace.value(0)
    assert seen == [[], ["of the cell"], ["of the run"]]


def test_steps_on_a_gpu_carry_the_allocators_count_into_a_file(monkeypatch, tmp_path):
    def on_gpu_unless_double(tensor, *place, describe=tracer.describe):
        value = describe(tensor, *place)
        value.device = value.device if value.dtype is torch.float64 else torch.device("cuda:1")
        return value

    counts = iter([2048, 512])
    monkeypatch.setattr(tracer, "describe", on_gpu_unless_double)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.Generator(),))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(cuda, "wait", lambda: None)
    monkeypatch.setattr(cuda, "allocated", lambda index: next(counts) * index)
    trace = ts.trace(lambda x: (x * 2).sum().double(), torch.ones(2))
    assert list(trace.steps.allocated.fillna(-1)) == [2048, 512, -1]
    assert noted(trace, "launching")
    assert_same_views(reopened(trace, tmp_path), trace)


def test_a_trace_on_the_cpu_has_no_word_of_cuda():
    trace = ts.trace(torch.exp, torch.ones(2))
    assert "allocated" not in trace.steps
    assert not trace.notes
