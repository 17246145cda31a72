"""What a finding about a NaN says of its operands."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensorscope as ts


def rooted(x):
    shifted = x - 2
    return shifted.sqrt()


@pytest.mark.parametrize(
    ("function", "element", "column", "text"),
    [
        (lambda x: x.acos(), 1.0000002, "details", "where `x` is 1.0000002"),
        (lambda x: (1 - x) * float("-inf"), 1.0, "details", "where `1 - x` is 0"),
        (lambda x: x.log(), 0.0, "cause", "from finite operands; `x` is an input."),
        (lambda x: (x - 2).sqrt(), 0.0, "cause", "from finite operands."),
        (rooted, 0.0, "cause", "`shifted` came from `sub` ("),
    ],
)
def test_wording(function, element, column, text):
    assert text in ts.trace(function, torch.tensor([element])).findings[column][0]


@pytest.mark.parametrize(
    ("function", "near", "far"),
    [(torch.acos, 1.0000002, 3.0), (torch.sqrt, -1e-7, -4.0), (torch.logit, 1.0, 255.0)],
)
def test_a_clamp_is_advised_only_within_rounding(function, near, far):
    hints = [ts.trace(function, torch.tensor([x])).findings.hint[0] for x in (near, far)]
    assert ["lamp" in hint for hint in hints] == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.poisson_nll_loss(x * 0, x, log_input=False, eps=0),
        lambda x: F.layer_norm(x, (2,), eps=0),
        lambda x: torch.special.xlog1py(x, -x),
        lambda x: x.var(correction=2),
        lambda x: x[:0].logsumexp(0),
        lambda x: torch.tensor(np.array([np.inf])) * x,
    ],
)
def test_the_range_of_the_dtype_is_no_default_reason(function, dtype):
    [details] = ts.trace(function, torch.ones(2, dtype=dtype)).findings.details
    assert "range" not in details


@pytest.mark.parametrize(
    "function", [lambda x: x / 1e-20, lambda x: x**2, lambda x: F.mse_loss(x, -x), torch.var]
)
def test_a_true_overflow_is_called_one(function):
    [details] = ts.trace(function, torch.tensor([1e30, -1e30])).findings.details
    assert "beyond the range of float32" in details


def test_an_infinite_constant_in_a_regression_loss_is_no_masked_class():
    found = ts.trace(
        lambda x: F.mse_loss(x.masked_fill(x > 0, torch.inf), x), torch.eye(2)
    ).findings
    assert "class" not in found.details[0]
    assert "`masked_fill`" in found.cause[0]
