"""Times are read from a clock that only the model moves, so each has one right value."""

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.profiling import clocks, module_timer, profiler
from tensorscope.tracing import tracer
from tests.zoo import Lambda


class Time:
    """Not an attribute of a model, which would be put back."""

    now, calls = 0.0, 0


def spend(seconds):
    Time.now += seconds


@pytest.fixture(autouse=True)
def only_the_model_moves_the_clock(monkeypatch):
    for module in (clocks, module_timer, tracer):
        monkeypatch.setattr(module, "perf_counter", lambda: Time.now)


@torch.library.custom_op("timed::work", mutates_args=())
def work(x: torch.Tensor, forward: float, backward: float) -> torch.Tensor:
    spend(forward)
    return x.clone()


work.register_autograd(
    lambda ctx, gradient: (spend(ctx.seconds) or gradient, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[2]),
)


def working(forward, backward):
    return Lambda(lambda m, x: work(x, forward, backward))


def test_each_step_and_its_backward(profiled):
    def forward(m, x):
        x = work(m.shared(x), 2, 20)
        return m.inner(work(x, 4, 40))

    shared = working(1, 10)
    model = Lambda(forward, shared=shared, inner=nn.Sequential(shared, working(8, 80)))
    profile = profiled(model, torch.ones(2).requires_grad_(), loss=lambda y: work(y, 9, 5).sum())
    assert (profile.seconds, profile.backward_seconds) == (16, 165)
    assert list(profile.steps.seconds) == [1, 2, 4, 1, 8]
    assert list(profile.steps.backward_seconds) == pytest.approx([10, 20, 40, 10, 80])
    modules = profile.modules.set_index("module")
    assert dict(modules.seconds) == {"": 16, "shared": 2, "inner": 9, "inner.1": 8}
    assert list(modules.self_seconds) == [6, 2, 0, 8]
    assert list(modules.calls) == [1, 2, 1, 1]
    assert list(profile.lines.seconds) == [10, 2, 4]
    assert profile.lines.code[1] == "x = work(m.shared(x), 2, 20)"


def test_the_tracers_own_time_is_left_out(profiled, monkeypatch):
    def traced(self, *args, original=tracer.Tracer.__torch_function__):
        spend(100)
        return original(self, *args)

    monkeypatch.setattr(tracer.Tracer, "__torch_function__", traced)
    profile = profiled(nn.Sequential(working(1, 0), working(3, 0)), torch.ones(2))
    assert (profile.seconds, list(profile.modules.seconds)) == (4, [4, 1, 3])


def test_python_that_runs_no_op_is_charged_to_its_own_line(profiled):
    def tokenize():
        Time.now += 5

    def forward(m, x):
        y = work(x, 1, 0)
        tokenize()
        return work(y, 2, 0)

    profile = profiled(nn.Sequential(Lambda(forward), working(4, 0)), torch.ones(2))
    assert list(profile.modules.seconds) == [12, 8, 4]
    assert list(profile.steps.seconds) == [1, 2, 4]
    slowest = profile.lines.nlargest(1, "seconds").iloc[0]
    assert (slowest.code, slowest.seconds, slowest.steps) == ("Time.now += 5", 5, 0)


def test_slow_python_in_each_of_many_layers_is_charged_to_its_line(profiled):
    def forward(m, x):
        Time.now += 1
        return work(x, 1, 0)

    lines = profiled(nn.Sequential(*(Lambda(forward) for _ in range(60))), torch.ones(2)).lines
    assert dict(zip(lines.code, lines.seconds, strict=True)) == pytest.approx(
        {"Time.now += 1": 60, "return work(x, 1, 0)": 60}
    )


def test_time_in_a_library_is_charged_to_the_line_that_calls_it(profiled):
    library = {"Time": Time}
    exec(compile("def sort():\n    Time.now += 5", np.__file__, "exec"), library)

    def forward(x):
        library["sort"]()
        return work(x, 1, 0)

    slowest = profiled(forward, torch.ones(2)).lines.nlargest(1, "seconds").iloc[0]
    assert (slowest.code, slowest.seconds) == ('library["sort"]()', 5)


def test_a_slow_first_call_does_not_count(profiled):
    def forward(m, x):
        seconds, m.is_warm = 1 if m.is_warm else 1000, True
        return work(x, seconds, 0)

    model = Lambda(forward, is_warm=False)
    assert profiled(model, torch.ones(2)).seconds == 1
    assert not model.is_warm


def test_one_slow_call_among_many_does_not_count():
    def model(x):
        Time.calls += 1
        return work(x, 1000 if Time.calls % 7 == 0 else 1, 0)

    profile = ts.load(model).profile(torch.ones(2), repeats=5)
    assert profile.seconds == 1
    assert "The median of 5 calls" in repr(profile)


class Stream:
    """A GPU's queue: a launch takes the host no time, and the work is done afterwards."""

    busy_until = 0.0

    @classmethod
    def launch(cls, seconds):
        cls.busy_until = max(cls.busy_until, Time.now) + seconds

    @classmethod
    def synchronize(cls, device):
        Time.now = max(cls.busy_until, Time.now)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.time = max(stream.busy_until, Time.now)

    def elapsed_time(self, later):
        assert later.time <= Time.now, "CUDA refuses an event that has not completed"
        return 1e3 * (later.time - self.time)


@pytest.mark.parametrize("gpus", [1, 2])
def test_on_a_gpu_the_kernels_are_timed_and_not_their_launches(gpus, profiled, monkeypatch):
    clock = clocks.clock_for([torch.device("cpu"), *(torch.device("cuda", x) for x in range(gpus))])
    monkeypatch.setattr(profiler, "clock_for", lambda devices: clock)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream)
    monkeypatch.setattr(torch.cuda, "synchronize", Stream.synchronize)
    monkeypatch.setitem(globals(), "spend", Stream.launch)
    model = nn.Sequential(Lambda(lambda m, x: work(work(x, 1, 10), 2, 20)), working(4, 40))
    profile = profiled(model, torch.ones(2).requires_grad_(), backward=True)
    assert (profile.seconds, profile.backward_seconds) == (7, 70)
    assert list(profile.steps.seconds) == pytest.approx([1, 2, 4])
    assert list(profile.steps.backward_seconds) == pytest.approx([10, 20, 40])
