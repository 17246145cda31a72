"""`ts.check` and `ts.rule`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.checks.registry import RULES
from tensorscope.errors import UsageError


@pytest.fixture(autouse=True)
def only_built_in_rules():
    before = {target: copy.copy(rules) for target, rules in RULES.items()}
    yield
    RULES.clear()
    RULES.update(before)


def test_check_uses_the_names_on_the_callers_line():
    queries, keys = torch.ones(2, 3), torch.ones(4, 5)
    found = ts.check(torch.matmul, queries, other=keys).iloc[0]
    assert (found.check, found.op, found.file) == ("matmul-inner-size", "matmul", __file__)
    assert found.details.startswith("`queries` is (2, 3) and `keys` is (4, 5)")


def test_check_names_an_argument_that_is_none():
    bias = None
    assert "`bias` is None" in ts.check(torch.add, torch.ones(2), bias).details[0]


@pytest.mark.parametrize("op", [torch.matmul, torch.Tensor.matmul, "matmul"])
def test_check_is_empty_for_a_valid_call(op):
    findings = ts.check(op, torch.ones(2, 3), torch.ones(3, 4))
    assert findings.empty
    assert list(findings.columns) == list(ts.trace(torch.relu, torch.ones(1)).findings.columns)


def test_check_refuses_an_op_without_a_rule():
    with pytest.raises(UsageError, match="no rule for 'vander'"):
        ts.check(torch.linalg.vander, torch.ones(2, 3))


def test_check_runs_nothing():
    x, state = torch.ones(4), torch.get_rng_state()
    assert ts.check(torch.Tensor.add_, x, 1).empty
    assert ts.check(F.dropout, x, 0.5, inplace=True).empty
    assert x.tolist() == [1] * 4
    assert torch.equal(state, torch.get_rng_state())


def test_a_rule_for_an_op_serves_traces_and_check():
    @ts.rule(torch.linalg.cholesky)
    def square_matrix(input):
        """Only a square matrix can be factorised.

        This paragraph is for the reader of the code."""
        if input.shape[-1] != input.shape[-2]:
            yield f"The matrix is {tuple(input.shape)}."

    x = torch.ones(2, 3)
    for findings in (ts.trace(torch.linalg.cholesky, x).findings, ts.check("cholesky", x)):
        assert findings[["check", "description", "details"]].values[0].tolist() == [
            "square-matrix",
            "Only a square matrix can be factorised.",
            "The matrix is (2, 3).",
        ]
        assert list(findings.check[1:]) == ["linalg-not-square"]
    assert ts.check(torch.linalg.cholesky, torch.eye(2)).empty


def test_a_rule_for_a_custom_op():
    @torch.library.custom_op("checking::halve", mutates_args=(), schema="(Tensor x) -> Tensor")
    def halve(x):
        return x.view(2, -1)[0].clone()

    @ts.rule(halve, code="even-length")
    def even(x):
        return "The length is odd." if len(x) % 2 else None

    found = ts.trace(lambda x: halve(x), torch.ones(3)).findings.iloc[0]
    assert (found.check, found.op) == ("even-length", "halve")
    assert list(ts.check(halve, torch.ones(3)).check) == ["even-length"]


class Patches(nn.Module):
    size = 4

    def forward(self, x):
        assert len(x) % self.size == 0
        return x


def test_a_rule_for_a_users_module():
    @ts.rule(Patches)
    def whole_patches(module, x):
        return [f"{len(x)} is no multiple of {module.size}."]

    found = ts.trace(nn.Sequential(Patches()), torch.ones(6)).findings.iloc[0]
    assert (found.check, found.module) == ("whole-patches", "0")
    assert found.details == "6 is no multiple of 4."
    assert ts.trace(Patches(), torch.ones(8)).findings.empty


def test_defining_a_rule_again_replaces_it():
    for text in ("Old.", "New."):
        ts.rule("vander", code="mine")(lambda input, *, text=text: text)
    assert list(ts.check("vander", torch.ones(2)).details) == ["New."]


def test_a_rule_that_raises_hides_neither_the_error_nor_the_other_rules():
    ts.rule(torch.matmul, code="broken")(lambda input, other: 1 / 0)
    trace = ts.trace(torch.matmul, torch.ones(2, 3), torch.ones(2, 3))
    assert list(trace.findings.check) == ["matmul-inner-size"]
    assert isinstance(trace.error, RuntimeError)
    assert "Your rule broken crashed with ZeroDivisionError" in trace.report()


def test_misuse_of_the_decorator():
    with pytest.raises(UsageError, match="what the rule is for"):
        ts.rule()
    with pytest.raises(UsageError, match="built in"):
        ts.rule("add", code="broadcast")(lambda input: None)
