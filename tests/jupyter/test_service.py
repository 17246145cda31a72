"""The kernel's answers to a front end."""

import gc
import json
import math
import weakref

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.jupyter.current import current
from tensorscope.jupyter.service import Service
from tensorscope.jupyter.viewer import Viewer
from tensorscope.record.steps import Gap
from tensorscope.session.workspace import workspace
from tensorscope.tracing import tracer


class FrontEnd:
    def __init__(self, shown=None):
        self.service, self.state = Service(Viewer(shown), self.receive), None
        self.ask("connect")

    def receive(self, message, buffers):
        text = json.dumps(message, allow_nan=False)
        assert len(text) < 1_000_000
        self.reply = json.loads(text)
        self.state = self.reply.get("state") or self.state

    def ask(self, method, /, **params):
        self.service.handle({"id": "0", "method": method, "params": params})
        assert "error" not in self.reply, self.reply["error"]
        return self.reply["result"]


@pytest.fixture
def connect():
    opened = []
    yield lambda shown=None: opened.append(FrontEnd(shown)) or opened[-1]
    for front_end in opened:
        front_end.service.close()


def test_steps_come_a_page_at_a_time(connect):
    trace = ts.trace(lambda x: [x.sin().cos() for _ in range(3000)], torch.ones(2))
    view = connect(trace)
    page = view.ask("steps.page", text="C?S", nonfinite=False, start=100, count=10**6)
    assert (page["total"], len(page["rows"]), page["rows"][0]["step"]) == (3000, 300, 201)
    assert view.ask("steps.locate", text="cos", nonfinite=False, step=201) == 100
    assert view.ask("steps.locate", text="cos", nonfinite=False, step=200) is None


def test_a_large_tensor_with_nan_is_a_small_message_of_strict_json(connect):
    x = torch.ones(2, 2000, 2000)
    x[1, 5, 5] = -1
    trace = ts.trace(torch.sqrt, x)
    heat = connect(trace).ask("tensor.view")["heat"]
    assert (heat["index"][0], heat["cells"][0][:2]) == (1, ["NaN", 1])


def test_findings_are_sorted_and_filtered(connect):
    scope = ts.load(nn.Sequential(nn.Tanh(), nn.ReLU(), nn.Tanh()))
    scope.expect(["0", "2"], dtype="int64")
    trace = scope.run(torch.ones(2))
    view = connect(trace)
    rows = view.ask("findings.page", text="", order="step", descending=True)["rows"]
    assert [row["module"] for row in rows] == ["2", "0"]
    assert view.ask("findings.page", text="absent", order="step", descending=False)["total"] == 0


@pytest.fixture
def held():
    """What has become current, held as a kernel holds it."""
    held = []
    workspace.listeners.append(held.append)
    yield held
    workspace.listeners.remove(held.append)


@pytest.mark.parametrize("step", [0, 2])
def test_breaking_at_an_op_goes_to_that_very_step(connect, held, step):
    ts.trace(lambda x: x.sin().cos().sin().exp(), torch.ones(2))
    view = connect()
    for _ in range(2):
        view.ask("stepper.run_to", pattern=":sin", step=step)
    with current.debugger as debugger:
        assert (debugger.position, len(debugger.breakpoints)) == (step, 1)


def test_a_saved_step_shows_its_statistics(connect, tmp_path):
    ts.trace(torch.sqrt, torch.tensor([-1.0, 4.0])).save(tmp_path / "a.tscope")
    saved = ts.open(tmp_path / "a.tscope")
    view = connect(saved).ask("tensor.view")
    assert (view["value"]["stats"]["max"], view["value"]["stats"]["nan"]) == ("2", 1)


def test_breaking_at_a_node_of_a_finished_run_makes_the_call_again(connect, held):
    scope = ts.load(nn.Sequential(nn.ReLU(inplace=True), nn.Tanh(), nn.ReLU()))
    scope.run(torch.tensor([-1.0, 2.0]))
    view = connect()
    view.ask("stepper.run_to", pattern="1")
    assert view.state["debugger"]["title"] == "Leaving 1"
    with held[-1] as debugger:
        assert debugger.output.tolist() == pytest.approx([0, math.tanh(2)])


def test_an_error_is_the_answer(connect):
    trace = ts.trace(torch.matmul, torch.ones(2), torch.ones(3))
    with pytest.raises(AssertionError, match="did not finish"):
        connect(trace).ask("findings.backward")


def _interrupted(x):
    x.sin()
    raise KeyboardInterrupt


def test_only_a_run_that_was_fully_checked_is_good(connect, held, monkeypatch):
    scope, x, view = ts.load(lambda x: x.sin().cos().exp()), torch.ones(2), connect()

    def verdict():
        view.ask("connect")
        return view.state["trace"]["badges"], len(view.state["trace"]["gaps"])

    scope.run(x)
    assert verdict() == ([["good", "no findings"]], 0)
    with scope.debug(x):
        assert verdict() == ([["incomplete", "not fully checked (paused)"]], 0)
    assert verdict() == ([["incomplete", "not fully checked (stopped)"]], 1)
    with pytest.raises(KeyboardInterrupt):
        ts.trace(_interrupted, x)
    assert verdict() == ([["incomplete", "not fully checked (interrupted)"]], 1)
    run_of(scope.run(x)).record.add_gap(Gap("crashed", "The NaN check crashed."))
    assert verdict() == ([["incomplete", "not fully checked (a check crashed)"]], 1)
    assert view.state["trace"]["notes"] == []
    monkeypatch.setattr(tracer, "MAX_STEPS", 2)
    scope.run(x)
    assert verdict() == ([["incomplete", "not fully checked (truncated)"]], 1)


def test_a_comparison_says_what_it_left_out(connect, held):
    x = torch.ones(2)
    ts.compare(torch.sin, torch.sin, x)
    assert connect().state["comparison"]["badge"] == ["good", "they agree"]
    ts.compare(ts.trace(torch.sin, x), ts.trace(lambda x: {"a": x.sin(), "b": x}, x))
    view = connect()
    assert view.state["comparison"]["badge"] == ["warning", "partly checked"]
    assert view.ask("compare.details")["caveats"]


def test_a_view_keeps_no_trace_alive(connect):
    trace = ts.trace(torch.tanh, torch.ones(2))
    view, alive = connect(trace), weakref.ref(trace)
    view.ask("tensor.kept")
    view.ask("graph.ask", method="overview", params={})
    del trace
    gc.collect()
    assert alive() is None
