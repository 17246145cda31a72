"""The thinned numbers that a watch's pictures are drawn from."""

import base64
import json
import math
import re
import sys
import threading
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.watch import watch_session_of
from tensorscope.training.envelope import MAX_SPANS
from tensorscope.training.history import MetricsHistory
from tensorscope.views.reports.watch_pictures import curve_pictures
from tensorscope.views.watch_curves import curves_of


def charts_of(history):
    curves = curves_of(history)
    json.dumps(curves, allow_nan=False)
    for picture in re.findall('base64,([^"]*)', curve_pictures(curves).html()):
        shapes = ElementTree.fromstring(base64.b64decode(picture)).iter()
        assert not any(re.search("nan|inf", x.get("points", "")) for x in shapes)
    return {x["title"]: {line["name"]: line for line in x["series"]} for x in curves["charts"]}


def history_of(watch):
    return watch_session_of(watch).watcher.metrics.history


@pytest.mark.parametrize("count", [1, MAX_SPANS, MAX_SPANS + 1, 1256, 5000])
def test_each_span_has_the_extremes_and_the_mean_of_its_iterations(count):
    losses, history = np.random.default_rng(count).normal(size=count), MetricsHistory()
    for iteration, loss in enumerate(losses):
        history.put(iteration, {"loss": loss, "grad_norm": 1.0})
    envelope = history.envelope()
    spans = np.split(losses, envelope.starts[1:])
    assert len(spans) <= MAX_SPANS
    assert envelope.low[:, 0].tolist() == [x.min() for x in spans]
    assert envelope.high[:, 0].tolist() == [x.max() for x in spans]
    assert np.allclose(envelope.total[:, 0] / envelope.count[:, 0], [x.mean() for x in spans])
    assert envelope.latest[0] == losses[-1]


def test_a_long_run_shows_every_spike_and_nan_for_no_more_work():
    def calls():
        count = []
        sys.setprofile(lambda *event: count.append(None))
        curves_of(history)
        sys.setprofile(None)
        return len(count)

    history, odd = MetricsHistory(), {7: 1e6, 12_345: -1e6, 20_001: math.nan, 33_333: math.inf}
    for iteration in range(50_000):
        row = {"loss": odd.get(iteration, 1.0), "grad_norm": 2.0 - (iteration in odd)}
        history.put(iteration, row | ({"late/update_ratio": 0.1} if iteration == 9000 else {}))
        if iteration == 3030:
            early = calls()
    assert calls() < 1.3 * early
    loss, span = charts_of(history)["loss"][""], history.envelope().span
    assert [x.start for x in loss["points"] if x.high == 1e6] == [0]
    assert [x.start for x in loss["points"] if x.low == -1e6] == [12_345 // span * span]
    assert loss["nonfinite"] == [(20_001 // span * span, "NaN"), (33_333 // span * span, "inf")]
    (ratios,) = curves_of(history)["maps"]
    assert [x for x in ratios["cells"][0] if x is not None] == [-100]


def test_a_sampled_update_ratio_stands_only_while_its_layer_trains():
    history = MetricsHistory()
    for iteration in range(6):
        row = {"h/grad_norm": 1.0} if iteration < 5 else {}
        history.put(
            iteration, row | ({"h/update_ratio": 10.0**iteration} if iteration in (1, 3) else {})
        )
    assert curves_of(history)["maps"][0]["cells"] == [[None, 100, 100, 300, 300, None]]


def test_thousands_of_layers_are_grouped_and_the_worst_of_a_group_shows():
    history = MetricsHistory()
    for iteration in range(120):
        row = {f"h.{x}/grad_norm": 1.0 for x in range(3000)} if iteration % 20 == 0 else {}
        history.put(iteration, row | {"loss": 1e308 * (-1) ** (iteration // 60)})
    history.amend(40, {"h.2999/grad_norm": math.nan, "h.1/grad_norm": 100.0})
    curves = curves_of(history)
    (norms,) = curves["maps"]
    assert (norms["layers"][0], norms["cells"][0][20]) == ("h.0 to h.46", 200)
    assert norms["cells"][-1][20] == "NaN"
    assert len(json.dumps(curves)) < 100_000
    assert charts_of(history)["loss"][""]["latest"] == "-1e+308"


def test_a_reader_in_another_thread_misses_no_row():
    def write():
        for iteration in range(6000):
            history.put(iteration, {"loss": 1.0, f"h.{iteration // 500}/grad_norm": 1.0})

    history, interval = MetricsHistory(), sys.getswitchinterval()
    writer = threading.Thread(target=write)
    sys.setswitchinterval(1e-5)
    try:
        writer.start()
        seen = [history.envelope() for _ in iter(writer.is_alive, False)]
    finally:
        sys.setswitchinterval(interval)
    for envelope in (x for x in [*seen, history.envelope()] if x.last >= 0):
        assert envelope.count[:, 0].sum() in (envelope.last, envelope.last + 1)
        assert not envelope.worst.any()
    assert history.envelope().count[:, 0].sum() == 6000


def test_players_that_take_turns_have_a_line_each_and_their_pauses_are_no_nan():
    game = nn.ModuleDict({"maker": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
    rates = {"maker": 0.1, "critic": 0.2}
    optimizers = [torch.optim.SGD(game[name].parameters(), rate) for name, rate in rates.items()]
    with ts.load(game).watch() as watch:
        for _ in range(4):
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                (sign * game.critic(game.maker(torch.randn(4, 2))).tanh().mean()).backward()
                optimizer.step()
    charts = charts_of(history_of(watch))
    assert [list(x) for x in charts.values()] == [["maker", "critic"]] * 3
    assert not any(line["nonfinite"] for x in charts.values() for line in x.values())
    for title, column in (("loss", "critic/loss"), ("gradient norm", "critic/grad_norm")):
        drawn = {x.start: x.mean for x in charts[title]["critic"]["points"]}
        assert drawn == pytest.approx(watch.history[column].dropna().to_dict(), rel=1e-4)
    assert not watch.history.filter(like="optimizer_norm").size


def test_clipping_gives_two_lines_and_a_start_from_zero_is_no_fault():
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    nn.init.zeros_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ts.load(model).watch() as watch:
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.randn(4, 2)) - 100).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    norms = charts_of(history_of(watch))["gradient norm"]
    assert norms["clipped"]["points"][0].mean == pytest.approx(0.5)
    assert norms["before"]["points"][0].mean > 1
    assert [type(x) for x in curves_of(history_of(watch))["maps"][0]["cells"][0]] == [
        *(type(None), int, int)
    ]
