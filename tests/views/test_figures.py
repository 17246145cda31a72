"""`graph.plot()` and `trace.plot()`."""

import math

import pytest
import torch

import tensorscope as ts
from tensorscope.views.figures import graph_figure, trace_figure
from tests.graph import models


def by_name(figure):
    return {trace.name.partition(",")[0]: trace for trace in figure.data}


def test_the_icicle_has_each_cluster_under_its_parent():
    trace = models.healthy()
    figure = trace.graph.plot()
    (icicle,) = figure.data
    labels = dict(zip(icicle.ids, icicle.labels, strict=True)) | {"": None}
    pairs = {(labels[a], labels[b]) for a, b in zip(icicle.parents, icicle.ids, strict=True)}
    assert {(None, "Net"), ("Net", "head"), ("blocks.3", "mlp"), ("blocks.3", "add")} <= pairs
    sizes = {x.label: sum(x.args[0]["values"][0]) for x in figure.layout.updatemenus[0].buttons}
    assert sum(icicle.values) == sizes["by nodes"] == len(trace.steps)
    assert sizes["by parameters"] == sum(map(torch.numel, models.Net().parameters()))


def test_a_large_icicle_is_cut_but_keeps_its_total_and_its_finding(monkeypatch):
    monkeypatch.setattr(graph_figure, "MAX_TILES", 18)
    trace = models.failing()
    (icicle,) = trace.graph.plot().data
    assert len(icicle.ids) <= 18
    assert sum(icicle.values) == len(trace.steps)
    assert "transpose" in icicle.labels


def test_the_icicle_of_a_file_has_its_subgraphs(tmp_path):
    assert {"body", "then_branch"} <= set(models.control_flow(tmp_path).plot().data[0].labels)


def test_the_plot_shows_the_range_of_each_step():
    trace = ts.trace(lambda x: (x * 10 - 50).exp(), torch.tensor([1.0, 2.0]))
    lines = by_name(trace.plot())
    assert lines["largest magnitude"].y == pytest.approx((20, 40, math.exp(-30)))
    assert [math.sinh(y) for y in lines["min"].y] == pytest.approx([10, -40, 0], rel=1e-3)
    assert lines["float32 limit"].name.endswith("(far above)")


def test_an_overflow_is_marked_under_the_limit_of_its_dtype():
    trace = ts.trace(lambda x: (x * 100 * 100).sin(), torch.tensor([1, 50], dtype=torch.float16))
    figure = trace.plot()
    lines = by_name(figure)
    assert lines["float16 limit"].y == (65504, 65504)
    assert 10 ** figure.layout.yaxis.range[1] > 65504
    assert (lines["inf"].x, lines["NaN"].x) == ((1,), (2,))
    assert lines["error"].x == (trace.findings["step"][0],)


def test_a_crash_and_its_cause_are_marked():
    trace = models.failing()
    lines, finding = by_name(trace.plot()), trace.findings.iloc[0]
    assert (lines["error"].x, lines["cause"].x) == ((finding.step,), (finding.cause_step,))


def test_a_mask_does_not_flatten_the_plot():
    lowest = torch.finfo().min
    trace = ts.trace(lambda x: (x + 1).masked_fill(x > 0, lowest).softmax(0), torch.arange(2.0))
    assert trace.plot().layout.yaxis.range[1] < 1


def test_a_long_run_stays_small_and_keeps_its_spike(monkeypatch):
    def spiky(x):
        for step in range(2000):
            _ = x * (1e6 if step == 1234 else 1)

    monkeypatch.setattr(trace_figure, "MAX_POINTS", 50)
    figure = ts.trace(spiky, torch.ones(1)).plot()
    line = by_name(figure)["largest magnitude"]
    assert max(len(trace.x) for trace in figure.data) == 50
    assert (max(line.y), line.x[line.y.index(1e6)]) == (1e6, 1234)


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(2),
        torch.ones(0),
        torch.arange(3),
        torch.tensor([math.nan]),
        torch.tensor([1.7e308, 5e-324], dtype=torch.float64),
        torch.ones(2, dtype=torch.complex64),
        torch.ones(2, dtype=torch.float8_e4m3fn),
        torch.ones(2, device="meta"),
    ],
    ids=range(8),
)
def test_any_values_give_finite_axes(x):
    trace = ts.trace(torch.clone, x)
    layout = trace.plot().layout
    assert all(map(math.isfinite, (*layout.yaxis.range, *layout.yaxis2.range)))
    assert sum(trace.graph.plot().data[0].values) == 1


def test_a_plot_without_statistics_says_why():
    for trace in (ts.load(torch.sin, stats=False).run(torch.ones(2)), ts.trace(lambda: None)):
        assert "stats=False" in trace.plot().layout.annotations[0].text


def test_names_are_not_markup():
    trace = models.hostile()
    for figure in (trace.plot(), trace.graph.plot()):
        text = str(figure.to_dict())
        assert "&lt;img src=x" in text
        assert "<img" not in text
        assert "$" not in text
