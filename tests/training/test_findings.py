"""What a watch does with its findings, and what it audits."""

import copy
import warnings
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

import tensorscope as ts
from tensorscope.api.watch import watch_session_of
from tensorscope.record.steps import Gap
from tensorscope.training.detectors.clipping import Clipping
from tests.training import loops
from tests.training.detectors.watching import (
    assert_silent,
    at_the_culprit,
    data,
    fit,
    loss_of,
    mlp,
    only_finding,
    watched,
)


def two_faults(model):
    optimizer = SGD(model[0].parameters(), 0.1)
    for batch in data(12):
        loss_of(model, batch).backward()
        optimizer.step()


def test_each_fault_is_one_row_and_one_warning_and_the_loop_goes_on_as_if_unwatched():
    model = mlp()
    twin = copy.deepcopy(model)
    two_faults(twin)
    watch, told = watched(two_faults, model)
    assert list(watch.findings.check) == ["not-in-optimizer", "gradients-not-cleared"]
    assert len(told) == 2
    assert loops.same(model.state_dict(), twin.state_dict())
    columns = ts.trace(model, torch.ones(4)).findings.columns
    assert list(watch.findings.columns) == [*columns, "iteration"]
    assert {x.name for x in watch.plot().layout.shapes} == set(watch.findings.check)


def test_a_fault_is_warned_of_within_three_iterations():
    model, when = mlp(), []
    optimizer = SGD(model.parameters(), 0.1)
    with warnings.catch_warnings(record=True, action="always") as told, ts.load(model).watch():
        for batch in data():
            loss_of(model, batch).backward()
            optimizer.step()
            when.append(len(told))
    assert when == [0, 0, 1, 1, 1, 1]
    assert told[0].filename == __file__


def test_assert_ok_fails_with_the_report_unless_the_finding_is_ignored():
    scope = ts.load(mlp())
    scope.ignore("gradients-not-cleared")
    with pytest.warns(ts.TensorscopeWarning) as told, scope.watch() as watch:
        two_faults(scope.model)
    assert len(told) == 1
    with pytest.raises(AssertionError) as caught:
        watch.assert_ok()
    assert watch.report() in str(caught.value)
    scope.ignore("not-in-optimizer", "2")
    watch.assert_ok()


def test_the_report_says_which_checks_ran():
    report = assert_silent(lambda x: fit(x, SGD(x.parameters(), 0.1), 10), mlp()).report()
    checked, idle, audited = report.splitlines()[-3:]
    assert "gradients-not-cleared" in checked
    assert "clipping-misplaced" in idle
    assert audited.endswith("0, 1, 2 and 8.")


def test_a_detector_that_crashes_is_a_gap_and_leaves_the_loop_alone(monkeypatch):
    monkeypatch.setattr(Clipping, "before_update", lambda self, update: 1 / 0)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    watch = assert_silent(lambda x: fit(x, SGD(x.parameters(), 0.1)), mlp())
    assert len(watch.history) == 6
    assert "a check crashed" in repr(watch).splitlines()[0]


def test_a_traces_warnings_in_the_loss():
    def loop(model):
        optimizer = SGD(model.parameters(), 0.1)
        for x, y in data():
            optimizer.zero_grad()
            F.cross_entropy(model(x).softmax(1), y).backward()  # culprit
            optimizer.step()

    assert only_finding(loop, mlp(), "probabilities-as-logits").iteration == 0


def test_the_first_validation_is_audited_whenever_it_comes():
    class AlwaysDropping(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x))  # culprit

    def loop(model):
        fit(model, SGD(model.parameters(), 0.1), 5)
        with torch.no_grad():
            loss_of(model.eval(), data(1)[0])

    assert only_finding(loop, AlwaysDropping(4, 3), "dropout-in-eval").iteration == 5


class Masked(nn.Linear):
    def forward(self, x):
        scores = super().forward(x).masked_fill(x[:, :3] > 50, -torch.inf)
        return scores + x[:, 3:].add(100).log()  # culprit


def test_a_nan_in_any_batch_of_inference_is_named_and_a_mask_is_not():
    def loop(model):
        with torch.no_grad():
            for number, (x, _) in enumerate(data(24)):
                x[0, 0], x[0, 3] = 99 * (number > 5), -200 * (number > 20)
                model(x)

    watch, _ = watched(loop, Masked(4, 3))
    assert list(watch.findings.op) == ["log"]
    assert at_the_culprit(watch).check == "nonfinite"


@pytest.mark.parametrize("inner", [False, True])
def test_an_audit_leaves_compiled_code_compiled_and_says_so(inner):
    graphs, runs, model = [], [], mlp()

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    compiled = torch.compile(lambda x: x.tanh() * 2, backend=backend, fullgraph=True)
    if inner:
        model[1].forward = compiled
    else:
        model = nn.Sequential(model)
        model.forward = torch.compile(lambda x: model[0](x), backend=backend, fullgraph=True)
    watch = assert_silent(lambda x: fit(x, SGD(x.parameters(), 0.1), 4), model)
    assert (len(graphs), len(runs)) == (1, 4)
    assert "Compiled code is not audited" in watch.report()


def test_a_model_can_be_moved_by_swapping_while_an_audit_records():
    def loop(model):
        fit(model, SGD(model.parameters(), 0.1), 1)
        with torch.no_grad():
            model.eval()(torch.ones(4))
        model.zero_grad()
        model.double()

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_silent(loop, mlp())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("count", [1, 2])
def test_a_loop_too_short_for_the_checks_is_no_all_clear(count):
    model = mlp()
    with ts.load(model).watch() as watch:
        fit(model, SGD(model.parameters(), 0.1), count)
    with pytest.raises(AssertionError, match=r"not fully checked \(too few updates\)"):
        watch.assert_ok()
    assert "gradient-cut (needs 3)" in watch.report()


@pytest.mark.parametrize("saved", ["file", "directory"])
def test_the_file_of_a_failure_has_the_gaps_of_its_watch(tmp_path, saved):
    model, gap = mlp(), Gap("skipped", "Something in the loop was left out.")
    optimizer = SGD(model.parameters(), 0.1)
    watch = ts.load(model).watch(tmp_path, stop=False)
    with warnings.catch_warnings(action="ignore"), suppress(KeyboardInterrupt), watch:
        two_faults(model)
        watch_session_of(watch).gaps.append(gap)
        (loss_of(model, data(1)[0]) * torch.nan).backward()
        optimizer.step()
        raise KeyboardInterrupt
    report = repr(ts.open(watch.path if saved == "file" else tmp_path))
    assert report.count(gap.text) == 1
    assert ("A KeyboardInterrupt ended the loop" in report) == (saved == "directory")
