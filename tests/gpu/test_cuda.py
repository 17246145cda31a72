"""Loading, tracing, replay and stepping on a GPU. These need neither Jupyter nor transformers."""

import copy
import math
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.tracing.test_statistics import AWKWARD
from tests.zoo import Lambda, Net, check_statistics, noisy, same, witnessed

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "auto"])
def test_a_copy_moves_and_the_inputs_follow(name, gpu):
    model, x = Net(), np.ones((5, 4), np.float32)
    scope = ts.load(model, device=name)
    trace = scope.run(x)
    assert not model.head.weight.is_cuda
    assert set(trace.steps.device) == {"cuda:0"}
    same(trace.output, copy.deepcopy(model).cuda()(torch.from_numpy(x).cuda()))
    assert ts.load(scope.model, device=name).model is scope.model


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_statistics(make, gpu):
    x = make(1000).to(gpu)
    steps = ts.trace(lambda x: x.detach().unsqueeze(0), x).steps
    check_statistics(steps.iloc[0], x)
    check_statistics(steps.iloc[1], x)


@contextmanager
def no_waiting(device):
    """Makes it an error for the host to wait for the GPU."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("stats", [True, False])
def test_the_tracer_does_not_wait_for_the_device_while_the_model_runs(stats, device):
    scope = ts.load(noisy(), device=device, stats=stats)
    scope.hook("1")
    x = torch.randn(5, 4, device=device)
    with scope.record() as trace, no_waiting(device):
        output = scope.model(x)
        output[1:, 0].sum().backward()
    assert trace.tensors["1"].device == device
    if stats:  # a synchronisation in the statistics would be swallowed, and leave them out
        assert trace.steps["max"][:-1].notna().all()
        check_statistics(trace.steps.query("module == '4'").iloc[0], output)


def test_a_nan_is_followed_to_its_birth_without_waiting(device):
    def attend(m, x):
        scores = x.masked_fill(x > 1, -math.inf).softmax(-1)
        return m.out((scores - 1).log())

    scope = ts.load(Lambda(attend, out=nn.Linear(3, 2)), device=device)
    x = torch.tensor([[0.0, 1, 2]], device=device)
    with scope.record() as trace, no_waiting(device):
        scope.model(x)
    [row] = trace.findings.itertuples()
    assert (row.check, row.op, row.cause_step) == ("nonfinite", "log", 4)
    assert "the first at (0, 0)" in row.details


def test_replay_repeats_dropout_and_leaves_the_generator_alone(device):
    model, x = noisy().to(device), torch.randn(5, 4, device=device)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = witnessed(twin, x)
    torch.manual_seed(1)
    trace = ts.trace(model, x)
    torch.manual_seed(2)
    following = torch.rand(3, device=device)
    torch.manual_seed(2)
    same([trace.value(step) for step in trace.steps.index], expected)
    same(torch.rand(3, device=device), following)


def test_dropout_is_the_same_after_going_back_and_whatever_other_cells_draw(device):
    model, x = noisy().to(device), torch.randn(5, 4, device=device)
    torch.manual_seed(1)
    expected = copy.deepcopy(model)(x)
    torch.manual_seed(1)
    debugger = ts.load(model).debug(x)
    debugger.goto(4)
    debugger.goto(1)
    torch.rand(100, device=device)
    debugger.resume()
    same(debugger.trace.output, expected)


def test_a_run_that_starts_cuda_itself_can_be_replayed(gpu):
    script = """
import torch, tensorscope as ts
trace = ts.trace(lambda: torch.rand(9, device="cuda") * 2)
assert torch.equal(trace.value(1), trace.output)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("index", [0, 1])
def test_replay_and_stepping_keep_the_device_and_stream(index, gpu):
    if index >= torch.cuda.device_count():
        pytest.skip("needs a second CUDA device")
    seen, side = [], torch.cuda.Stream(index)

    def model():
        seen.append(torch.cuda.current_stream())
        return torch.ones(3, device="cuda") * 2

    with torch.cuda.device(index), torch.cuda.stream(side):
        trace, debugger = ts.trace(model), ts.load(model).debug()
    same(trace.value(1), trace.output)
    debugger.step()
    debugger.back()
    debugger.resume()
    assert seen == [side] * 4
    assert torch.cuda.current_stream() == torch.cuda.default_stream(gpu)


def test_what_a_slow_side_stream_makes_is_read_only_once_it_is_there(gpu):
    side = torch.cuda.Stream()

    def model(number):
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)  # cycles
            return torch.full((1000,), number, device=gpu)

    trace = ts.trace(model, 3.0)
    assert trace.steps["max"].iloc[-1] == 3
    assert trace.value(len(trace.steps) - 1).max() == 3
    debugger = ts.load(model, stats=False).debug(4.0)
    assert debugger.output.max() == 4
    debugger.stop()


def test_gradient_hooks_fire_from_autograds_device_thread(device):
    scope = ts.load(Net(), device=device)
    scope.hook("head", on="grad")
    with scope.record() as trace:
        scope.model(torch.ones(5, 4, device=device)).sum().backward()
    same(trace.tensors["head"], torch.ones(5, 2, device=device))


def test_the_engine_and_the_benchmark_need_only_what_a_bare_host_has():
    script = """
import runpy, sys
absent = "IPython ipywidgets anywidget plotly matplotlib onnx onnx_ir onnxruntime transformers"
sys.modules.update(dict.fromkeys(absent.split()))
import torch, tensorscope as ts
debugger = ts.load(torch.nn.Embedding(2, 2)).debug(torch.tensor([2]))
debugger.resume()
print(debugger.trace.report())
sys.argv[1:] = "--workloads chain --rounds 1 --no-peers".split()
runpy.run_module("benchmarks.overhead", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "index-range" in done.stdout
