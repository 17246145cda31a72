"""One interrupt, at any call of any feature, leaves torch, threads and model as they were."""

import contextlib
import gc
import sys
import threading
import time

import pytest
import torch
import torch._dynamo
from torch import nn

import tensorscope as ts
from tensorscope.torch_compat.global_state import Modes
from tests.conftest import torch_state
from tests.replay.stateful import KINDS, everything

pytestmark = pytest.mark.filterwarnings(
    # An interrupt in a finalizer or in a generator's clean-up is printed by Python, and lost.
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::tensorscope.TensorscopeWarning",
)

SAMPLES = 150  # moments for each feature: its first and last calls, and an even spread


def interrupted(action, nth):
    """Run with an interrupt at its nth Python call. Returns the calls counted, and the error,
    whose frames a notebook keeps alive."""
    count, error = 0, None

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"
        if event == "call" and count == nth:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt as interrupt:
        error = interrupt
    finally:
        sys.setprofile(None)
    return count, error


def moments(action):
    action()  # imports and caches
    total, _ = interrupted(action, 0)
    edge = SAMPLES // 3
    spread = range(1, total, max(total // edge, 1))
    return sorted({*range(1, edge), *spread, *range(max(total - edge, 1), total + 1)})


def debugger_threads():
    deadline = time.monotonic() + 60
    while (found := [x for x in threading.enumerate() if "tensorscope" in x.name]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.01)
    return found


def record(scope, x):
    with scope.record():
        scope.model(x).sum()


class Idle(torch.optim.Optimizer):
    """An interrupt inside the `step` of torch's own can leave gradients off, watched or not."""

    def step(self):
        pass


def watch(scope, x):
    optimizer = Idle(scope.model.parameters(), {})
    with scope.watch(stop=False):
        (scope.model(x) / 0).sum().backward()
        scope.model.zero_grad()
        optimizer.step()


def debug(scope, x):
    dbg = scope.debug(x)
    try:
        dbg.step().back()
    finally:
        sys.setprofile(None)
        dbg.stop()


@pytest.mark.parametrize("action", [ts.Scope.run, record, watch, debug])
def test_a_real_call(action):
    scope, x = ts.load(nn.Sequential(nn.Linear(2, 2), nn.ReLU())), torch.ones(3, 2)
    scope.hook("0")
    before = torch_state()
    for nth in moments(lambda: action(scope, x)):
        _, error = interrupted(lambda: action(scope, x), nth)
        assert (torch_state(), debugger_threads()) == (before, []), f"at call {nth}"
        del error
        assert torch_state() == before, f"at call {nth}, once the error is gone"


RERUNS = {
    "value": lambda scope, trace, x: trace.value(-1),
    "backward": lambda scope, trace, x: trace.backward(),
    "probe": lambda scope, trace, x: scope.probe(x, batch_axis=None),
    "compare": lambda scope, trace, x: ts.compare(scope, torch.tanh, x),
    "extract": lambda scope, trace, x: trace.extract(outputs=[0]),
}


@pytest.mark.parametrize("rerun", RERUNS.values(), ids=RERUNS)
def test_a_rerun(rerun):
    model = nn.Sequential(KINDS["containers"](), KINDS["buffer"](), nn.Dropout(), nn.Linear(4, 4))
    scope, x = ts.load(model), torch.randn(3, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        trace = scope.run(x)
    before = torch_state(), everything(model)
    for nth in moments(lambda: rerun(scope, trace, x)):
        _, error = interrupted(lambda: rerun(scope, trace, x), nth)
        assert (torch_state(), everything(model)) == before, f"at call {nth}"
        del error


def test_at_every_call_on_the_way_into_other_modes_and_out():
    def enter_and_leave():
        with Modes(False, True, (("cpu", True, torch.bfloat16),)).entered():
            assert torch.is_inference_mode_enabled()

    before = torch_state()
    for nth in range(1, interrupted(enter_and_leave, 0)[0] + 1):
        _, error = interrupted(enter_and_leave, nth)
        assert torch_state() == before, f"at call {nth}"
        del error


def test_as_the_debuggers_thread_starts(monkeypatch):
    def start(thread, start=threading.Thread.start):
        start(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        ts.load(nn.Linear(2, 2)).debug(torch.ones(2))
    assert debugger_threads() == []


def test_an_interrupt_on_the_way_out_of_a_block_is_not_a_finished_run():
    def profile(frame, event, argument):
        if event == "call":
            raise KeyboardInterrupt

    scope = ts.load(nn.Tanh())
    gc.collect()
    with contextlib.suppress(KeyboardInterrupt), scope.record() as trace:
        scope.model(torch.ones(1))
        sys.setprofile(profile)
    assert "interrupted" in trace.report().splitlines()[0]
