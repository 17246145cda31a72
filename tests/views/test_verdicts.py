"""No view claims more than was checked: text, HTML, figures, saved files and exit statuses."""

import json
import sys
import zipfile
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.cli.main import main
from tensorscope.record.steps import Gap
from tensorscope.tracing import tracer
from tests.saved.sameness import assert_same_views, reopened

X = torch.ones(1, 2)


def net():
    return nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid())


def interrupted(monkeypatch):
    scope = ts.load(net())
    with pytest.raises(KeyboardInterrupt), scope.record() as trace:  # noqa: PT012
        scope.model(X)
        raise KeyboardInterrupt
    return trace


def stopped(monkeypatch):
    return ts.load(net()).debug(X).stop().trace


def hook_failed(monkeypatch):
    scope = ts.load(net())
    scope.hook("1", lambda name, tensor, layer: 1 / 0)
    with pytest.raises(ts.HookError), scope.record() as trace:
        scope.model(X)
    return trace


def truncated(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_STEPS", 2)
    return ts.trace(net(), X)


def uncalled(monkeypatch):
    with (
        pytest.warns(ts.TensorscopeWarning, match="never called"),
        ts.load(net()).record() as trace,
    ):
        pass
    return trace


def probed_with_one_sample(monkeypatch):
    return ts.load(net()).probe(X)


def assert_is_no_all_clear(shown, reason):
    """`shown` is displayed, and its headline must give the reason."""
    claim = f"not fully checked ({reason})"
    assert claim in repr(shown).splitlines()[0].lower()
    markup = shown._repr_html_().partition("</style>")[2]
    assert f'ts-incomplete">{claim}<' in markup
    assert "ts-good" not in markup
    for all_clear in ("no findings", "no failure"):
        assert all_clear not in (repr(shown) + markup).lower()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (interrupted, "interrupted"),
        (stopped, "stopped"),
        (hook_failed, "stopped"),
        (truncated, "truncated"),
        (uncalled, "the model was never called"),
        (probed_with_one_sample, "a check was skipped"),
    ],
)
def test_every_view_of_an_incomplete_run_says_so(make, reason, monkeypatch, tmp_path):
    live = make(monkeypatch)
    opened = reopened(live, tmp_path)
    assert_same_views(opened, live)
    for trace in (live, opened):
        assert trace.findings.empty
        for shown in (trace, trace.findings, trace.findings.query("severity == 'error'")):
            assert_is_no_all_clear(shown, reason)
        assert_is_no_all_clear(trace.findings[["check", "op"]], reason)
        assert trace.report().count(trace.notes[0]) == 1
        assert reason in trace.plot().layout.title.text
        with pytest.raises(AssertionError, match="not fully checked"):
            trace.assert_ok()
    assert main(["report", str(tmp_path / "run.tscope")]) == 3


def test_the_page_of_an_incomplete_run_says_so(tmp_path):
    file, page = stopped(None).save(tmp_path / "run.tscope"), tmp_path / "run.html"
    assert main(["report", str(file), "--html", str(page)]) == 3
    assert "not fully checked (stopped)" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(3, 1),
        lambda x: (x - 2).log(),
        lambda x: nn.functional.log_softmax(x.softmax(1), 1),
        lambda x: {}["key"],
    ],
    ids=["crash", "nan", "warning", "python"],
)
def test_assert_ok_fails_with_the_report_of_any_finding(model):
    trace = ts.trace(model, X)
    with pytest.raises(AssertionError) as raised:
        trace.assert_ok()
    assert len(trace.findings) == 1
    assert str(raised.value) == trace.report()


def test_assert_ok_fails_until_the_run_has_ended():
    scope = ts.load(net())
    with scope.record() as trace:
        scope.model(X)
        with pytest.raises(AssertionError, match="still running"):
            trace.assert_ok()
    trace.assert_ok()


def test_a_whole_run_is_green():
    trace = ts.trace(net(), X)
    trace.assert_ok()
    assert trace.report().endswith("s, no findings.")
    assert repr(trace.findings) == "No findings."
    for shown in (trace, trace.findings):
        assert 'ts-good">no findings<' in shown._repr_html_()
    assert trace.plot().layout.title.text == "Values of Sequential"


def test_joined_tables_claim_nothing():
    joined = pd.concat([ts.trace(net(), X).findings, stopped(None).findings])
    assert repr(joined).startswith("Empty")
    assert "ts-good" not in joined._repr_html_()


def test_an_error_and_a_gap_are_both_told_and_the_error_sets_the_status(tmp_path):
    trace = ts.trace(torch.log, -X)
    run_of(trace).record.add_gap(Gap("crashed", "The check <b>`x` raised."))
    headline, gap, _ = reopened(trace, tmp_path).report().split("\n\n")
    assert headline.endswith("1 error, not fully checked (a check crashed).")
    assert gap == "Incomplete: The check <b>`x` raised."
    assert "The check &lt;b&gt;`x` raised." in trace._repr_html_()
    assert repr(trace.findings).startswith("Not fully checked (a check crashed).")
    assert main(["report", str(tmp_path / "run.tscope")]) == 1


def test_a_run_in_progress_says_so():
    scope = ts.load(net())
    with scope.record() as trace:
        scope.model(X)
        assert_is_no_all_clear(trace, "still running")
        assert_is_no_all_clear(trace.findings, "still running")
    assert trace.report().endswith("no findings.")


def test_a_debugger_gives_its_verdict_only_at_the_end():
    with ts.load(net()).debug(X) as debugger:
        assert_is_no_all_clear(debugger.trace, "paused")
        assert "no findings" not in repr(debugger)
        assert repr(debugger.resume()) == "Finished after 3 steps [no findings]"
    assert_is_no_all_clear(ts.load(net()).debug(X).stop(), "stopped")


def test_a_run_that_raised_is_an_error_even_with_no_finding(tmp_path):
    trace = ts.trace(net(), X)
    run_of(trace).finish(None, ValueError("late"), returned=False)
    assert reopened(trace, tmp_path).report().endswith("s, raised ValueError.")
    assert repr(trace.findings) == "Raised ValueError."
    assert main(["report", str(tmp_path / "run.tscope")]) == 1


def save_as_rank(trace, rank, folder):
    run = run_of(trace)
    run.provenance = replace(run.provenance, rank=rank, world_size=2)
    trace.save(folder / f"{rank}.tscope")


def test_a_job_is_as_incomplete_as_any_of_its_ranks(tmp_path):
    save_as_rank(ts.trace(net(), X), 0, tmp_path)
    assert_is_no_all_clear(ts.open(tmp_path), "ranks are missing")
    assert main(["report", str(tmp_path)]) == 3
    save_as_rank(interrupted(None), 1, tmp_path)
    assert_is_no_all_clear(job := ts.open(tmp_path), "interrupted")
    assert "On rank 1: A KeyboardInterrupt ended the run." in job.notes
    assert job.of_rank(0).report().endswith("no findings.")
    save_as_rank(ts.trace(net(), X), 1, tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    (tmp_path / "torn.tscope").write_bytes(b"PK")
    assert_is_no_all_clear(ts.open(tmp_path), "a file is unreadable")


def test_a_kind_of_gap_from_a_later_release_counts_and_older_readers_get_a_note(tmp_path):
    trace = ts.trace(net(), X)
    run_of(trace).record.add_gap(Gap("novel", "Something new was left out."))
    assert_is_no_all_clear(reopened(trace, tmp_path), "a check was skipped")
    with zipfile.ZipFile(tmp_path / "run.tscope") as archive:
        notes = json.loads(archive.read("tables.json"))["run"]["notes"]
    assert notes == [["Something new was left out."]]


def test_a_watch_claims_no_failure_only_after_it_checked_gradients():
    scope = ts.load(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(scope.model.parameters(), 0.1)

    def train():
        scope.model(X).sum().backward()
        optimizer.step()

    assert_is_no_all_clear(scope.watch(), "no iteration ran")
    with scope.watch() as watch:
        train()
        assert_is_no_all_clear(watch, "still running")
    assert_is_no_all_clear(watch, "too few updates")
    with scope.watch() as watch:
        for _ in range(3):
            optimizer.zero_grad()
            train()
    assert repr(watch).endswith(", no failure.")
    with pytest.raises(KeyboardInterrupt), scope.watch() as watch:  # noqa: PT012
        train()
        raise KeyboardInterrupt
    assert_is_no_all_clear(watch, "interrupted")
    assert "interrupted" in watch.plot().layout.title.text
    with pytest.warns(ts.TensorscopeWarning, match="No optimizer"), scope.watch() as watch:
        scope.model(X)
    assert_is_no_all_clear(watch, "no iteration ran, no gradient was checked")
    with pytest.warns(ts.TensorscopeWarning, match="No optimizer"), scope.watch() as watch:
        scope.model(X).sum().backward()
    assert_is_no_all_clear(watch, "no gradient was checked")
    other = ts.load(nn.Linear(2, 1))
    with pytest.warns(ts.TensorscopeWarning, match="never called"), other.watch() as watch:
        train()
    assert_is_no_all_clear(watch, "the model was never called")


def test_an_exception_that_cannot_be_printed_is_shown_and_saved(tmp_path):
    class MuteError(Exception):
        def __str__(self):
            return self.message

    def model():
        raise MuteError

    opened = reopened(ts.trace(model), tmp_path)
    assert str(opened.error) == "<exception str() failed>"
    assert "1 error" in opened.report()
    assert "MuteError" in opened._repr_html_()


def test_every_display_takes_deeply_nested_calls(tmp_path):
    model = nn.Linear(3, 1)
    for _ in range(320):
        model = nn.Sequential(model)
    scope, limit = ts.load(model), sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)  # which the model needs untraced too
    try:
        live = scope.run(X)
    finally:
        sys.setrecursionlimit(limit)
    assert "Linear" not in scope._repr_html_()  # it is past the last row
    for trace in (live, reopened(live, tmp_path)):
        assert "[matmul-inner-size]" in trace.report()
        assert "matmul-inner-size" in trace._repr_html_()
        assert trace.modules.depth.max() == 320
        assert repr(trace.graph).startswith("Graph of Sequential")
        assert "ts-rows" in trace.graph._repr_html_()
    assert main(["report", str(tmp_path / "run.tscope"), "--html", str(tmp_path / "a.html")]) == 1
