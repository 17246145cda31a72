"""A loop that looks for NaN by itself has the one that it ends on explained."""

import contextlib
import math
import sys

import pytest
import torch
from torch import nn

import tensorscope as ts

pytestmark = pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")


def watched(before=None, after=None, bad=(4,), loss_of=lambda y: y.abs().log(), error=None):
    """`before` and `after` backward get the loss and the model, and may say "break" or "skip"."""
    model = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    raises = pytest.raises(error) if error else contextlib.nullcontext()
    with raises, ts.load(model).watch(keep_batch=True) as watch:
        for number in range(7):
            x = torch.randn(4, 3)
            x[2] *= number not in bad
            loss = -loss_of(model(x)).mean()
            if (said := before and before(loss, model)) == "break":
                break
            if said != "skip":
                optimizer.zero_grad()
                loss.backward()
                after and after(loss, model)
                optimizer.step()
    return watch


def assert_explained(watch, check="nonfinite", op="log"):
    found = watch.findings.iloc[0]
    assert (found.check, found.op, found.iteration) == (check, op, 4)
    assert "Sample 2 of 4" in found.details


def exits(loss, model):
    if not math.isfinite(loss.item()):
        sys.exit(1)


def asserts(loss, model):
    assert not torch.isnan(loss)
    assert not loss.isinf()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("guard", "error"), [(exits, SystemExit), (asserts, AssertionError)])
def test_a_guard_that_raises(guard, error, when):
    assert_explained(watch := watched(**{when: guard}, error=error))
    assert ("then raised AssertionError" in watch.findings.details[0]) == (guard is asserts)


def test_a_guard_that_leaves_the_loop():
    assert_explained(watched(lambda loss, _: loss.isfinite() or "break"))


@pytest.mark.parametrize("bad", [(1, 6), (2,), (1, 5, 6)])
def test_a_guard_that_skips_a_batch_now_and_then(bad):
    watched(lambda loss, _: loss.isfinite() or "skip", bad=bad).assert_ok()


def test_a_guard_that_ends_up_skipping_every_batch():
    watch = watched(lambda loss, _: math.isfinite(loss.item()) or "skip", bad=(1, 4, 5, 6))
    assert list(watch.findings.op) == ["log"]


def test_clipping_that_refuses_a_bad_gradient():
    def clips(loss, model):
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)

    watch = watched(after=clips, loss_of=lambda y: y.abs().sqrt(), error=RuntimeError)
    assert_explained(watch, "nonfinite-gradient", "sqrt")


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected)")
def test_anomaly_mode_does_not_get_the_op_after_the_cause_blamed():
    with torch.autograd.detect_anomaly():
        watch = watched(loss_of=lambda y: y.abs().sqrt(), error=RuntimeError)
    assert_explained(watch, "nonfinite-gradient", "sqrt")


def test_an_error_with_no_nan_is_not_put_down_to_one():
    watch = watched(after=lambda loss, _: loss.isfinite() and 1 / 0, error=ZeroDivisionError)
    assert not watch.findings.check.str.startswith("nonfinite").any()
