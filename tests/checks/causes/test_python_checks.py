"""A dtype, a layout or an element that an `assert` or an `if` refused is followed to its cause."""

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import tensorscope as ts
from tests.checks.sketches import noise

X, IDS = noise(3, 4), torch.tensor([[1, 2], [5, 3]])
HALVES = (torch.float16, torch.bfloat16)


def half_only(x):
    assert x.is_cpu and x.dtype in HALVES  # noqa: PT018


def floats_only(x):
    if not torch.is_floating_point(x) or x.is_complex():
        raise TypeError("Expected floats")


def alike(x, y):
    if x.dtype != y.dtype:
        raise TypeError


def dense(x):
    assert x.is_contiguous()


def in_vocabulary(ids):
    assert ids.max() < 6


def in_range(x):
    if ((x < -9) | (x > 9)).any():
        raise ValueError


def no_nan(x):
    assert torch.isnan(x).sum() == 0


def heads(x):
    assert x.shape[-1] % 4 == 0


@pytest.mark.parametrize(
    ("model", "x", "check", "cause", "words"),
    [
        (lambda x: half_only(x.float().t()), X.half(), "tensor", "float", "`x` is float32"),
        (lambda x: floats_only(x.t()), IDS, "tensor", "input", "`x` is int64"),
        (lambda x: alike(x, x.double().exp()), X, "tensor", "double", "`y` is float64"),
        (lambda x: dense(x.t() + 1), X, "tensor", "t", "`x` is not contiguous"),
        (lambda x: in_vocabulary((x + 1).t()), IDS, "value", "add", "holds 6 at (0, 1)"),
        (lambda x: in_range(x.pow(2).flatten()), IDS, "value", "pow", "holds 25 at (2,)"),
        (
            lambda x: Normal(0.0, x.neg(), validate_args=True),
            IDS.float(),
            "value",
            "neg",
            "`value` holds -1 at (0, 0)",
        ),
        (no_nan, IDS.cos().log(), "value", "input", "holds NaN at (0, 1)"),
        (lambda x: no_nan(x.log() * 2), X, "value", "log", "holds NaN"),
        (lambda x: heads(x.mT.exp()), X[None], "size", "mT", "refused the 3"),
    ],
)
def test_what_a_check_refused_has_a_cause(model, x, check, cause, words):
    trace = ts.trace(model, x)
    found = trace.findings.iloc[0]
    assert found.check == f"{check}-refused"
    assert (found.origin or trace.steps.op[found.cause_step]) == cause
    assert words in found.details


def test_a_covariance_that_a_distribution_refused():
    covariance = torch.tensor([[1.0, 2], [2, 1]])
    trace = ts.trace(lambda x: MultivariateNormal(x[0], x * 2, validate_args=True), covariance)
    assert trace.findings.check[0] == "linalg-not-definite"


def looked_earlier(x):
    is_sound = x.isfinite().all()
    assert is_sound is None


def none_selected(x):
    assert (x > 99).any()


def another_clause(x):
    assert x.dtype == torch.float32 and not HALVES  # noqa: PT018


@pytest.mark.parametrize("model", [looked_earlier, none_selected, another_clause])
def test_a_check_that_refused_something_else_blames_no_tensor(model):
    assert ts.trace(model, X.log()).findings.check[0] == "unexplained"
