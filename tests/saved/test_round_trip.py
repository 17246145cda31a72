import linecache
import math
import runpy

import pandas as pd
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.jupyter.panels import findings, steps, tensor
from tensorscope.jupyter.viewer import Viewer
from tests.saved.sameness import assert_same_views, reopened


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(5), nn.Linear(6, 3)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, swap=False, scale=1.0):
        x = ts.tap("embedded", self.norm(self.embed(x)))
        x[:, 0].mul_(scale)
        low, high = x.masked_fill(x > 9, -math.inf).chunk(2, dim=-1)
        x = torch.cat([high, low], -1)[..., None, :].squeeze(-2)
        return self.head(x.transpose(1, 2) if swap else x)


def _backward(x):
    return ts.trace(lambda x: (x * 0).sqrt().sum(), x.requires_grad_()).backward()


def _recorded(x):
    scope = ts.load(Mixer())
    scope.hook("norm", lambda name, x, layer: x + 1)
    with scope.record() as trace:
        (scope.model(x) + scope.model(x * 2)).sum().backward()
    return trace


RUNS = {
    "clean": lambda x: ts.trace(Mixer(), x),
    "no statistics": lambda x: ts.load(Mixer(), stats=False).run(x),
    "crash": lambda x: ts.trace(Mixer(), x, swap=True),
    "crash before any op": lambda x: ts.trace(nn.Sequential(nn.BatchNorm2d(3)), x),
    "NaN": lambda x: ts.trace(Mixer(), x, scale=math.nan),
    "gradients": lambda x: ts.trace(Mixer(), x).backward(),
    "bad gradient": _backward,
    "recording": _recorded,
    "probe": lambda x: ts.load(Mixer()).probe(x),
    "no steps": lambda x: ts.trace(lambda x: x, x),
    "huge numbers": lambda x: ts.trace(lambda x: x.double().sign() * 1.7e308, x),
}


@pytest.mark.parametrize("run", RUNS)
def test_every_view_is_the_same_after_saving_once_and_twice(run, tmp_path):
    trace = RUNS[run](torch.randn(2, 5, 4))
    opened = reopened(trace, tmp_path)
    assert isinstance(opened, ts.Trace)
    assert_same_views(opened, trace)
    assert_same_views(reopened(opened, tmp_path), trace)


def test_gradients_are_saved(tmp_path):
    trace = ts.trace(Mixer(), torch.randn(2, 5, 4))
    with pytest.raises(ts.UsageError, match="no gradients"):
        _ = reopened(trace, tmp_path).gradients
    opened = reopened(trace.backward(), tmp_path)
    pd.testing.assert_frame_equal(opened.gradients, trace.gradients, check_exact=True)
    assert "unused" in set(opened.gradients.status)


def test_a_real_model_is_saved_whole(pretrained, tmp_path):
    scope = ts.load(pretrained("distilbert/distilgpt2"))
    scope.hook("*.attn")
    trace = scope.run(torch.arange(8)[None])
    opened = reopened(trace, tmp_path)
    assert_same_views(opened, trace)
    assert all(opened.tensors[name].equal(kept) for name, kept in trace.tensors.items())


def test_source_lines_come_from_the_trace_not_from_a_file_of_that_name(tmp_path):
    script = tmp_path / "model.py"
    script.write_text("def model(x):\n    return x @ x  # <b>as it was</b>\n")
    path = ts.trace(runpy.run_path(str(script))["model"], torch.ones(2, 3)).save(tmp_path / "t")
    script.write_text("def model(x):\n    return 'edited since'\n")
    linecache.clearcache()
    opened = ts.open(path)
    assert "(model.py:2)" in opened.report()
    assert "return x @ x  # <b>as it was</b>" in opened.report()
    assert "&lt;b&gt;as it was" in opened._repr_html_()


class Unstable(ArithmeticError):
    def __init__(self, layer, size):
        super().__init__(f"layer {layer} reached {size}")


@pytest.mark.parametrize(
    ("error", "base"),
    [
        (RuntimeError("plain"), RuntimeError),
        (KeyError("labels"), KeyError),
        (Unstable(3, 1e9), ArithmeticError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), UnicodeDecodeError),
        (FileNotFoundError(2, "No such file", "lone \udcff"), FileNotFoundError),
        (ExceptionGroup("several", [ValueError()]), Exception),
    ],
)
def test_the_error_keeps_its_type_and_message(error, base, tmp_path):
    def model(x):
        raise error

    opened = reopened(ts.trace(model, torch.ones(1)), tmp_path)
    assert (type(opened.error).__name__, str(opened.error)) == (type(error).__name__, str(error))
    with pytest.raises(base):
        _ = opened.output


def test_whatever_needs_the_model_is_refused(tmp_path):
    opened = reopened(ts.trace(Mixer(), torch.randn(2, 5, 4)), tmp_path)
    for attempt in (lambda: opened.value(0), lambda: opened.extract("head"), opened.backward):
        with pytest.raises(ts.ReplayError, match=r"run\.tscope, which holds no model"):
            attempt()
    with pytest.raises(ts.UsageError, match="does not hold the output"):
        _ = opened.output


def test_an_opened_trace_is_plotted_and_fills_the_panels(tmp_path):
    scope = ts.load(Mixer())
    scope.hook("embedded")
    trace = scope.run(torch.randn(2, 5, 4), swap=True)
    opened = reopened(trace, tmp_path)
    assert opened.plot().to_json() == trace.plot().to_json()

    def panels(shown):
        viewer = Viewer(shown)
        viewer.select(None, None, "embedded")
        rows = steps.page(viewer, "", False, 0, 99)
        return rows, findings.details(viewer, 0), tensor.view(viewer)

    assert panels(opened) == panels(trace)
    assert steps.state(Viewer(opened))["badges"] == (("error", "1 error"),)


def test_a_trace_is_saved_only_once_its_run_has_ended(tmp_path):
    scope = ts.load(Mixer())
    with scope.record() as trace:
        scope.model(torch.randn(2, 5, 4))
        with pytest.raises(ts.UsageError, match="once the run has ended"):
            trace.save(tmp_path / "early.tscope")


def test_a_long_history_of_writes_is_saved(tmp_path):
    def model(cache):
        row = cache[0]
        for _ in range(1200):
            row += 1
            cache.sum()

    trace = ts.load(model, stats=False).run(torch.zeros(2, 2))
    assert reopened(trace, tmp_path).steps.inputs.equals(trace.steps.inputs)
