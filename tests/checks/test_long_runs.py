"""Findings take work in proportion to the steps, and no stack in proportion to their depth.

Work is counted in the Python calls that the checks make, so nothing here is timed.
"""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.checks.lineage.search import MAX_REPEATED_STEPS
from tests.checks.sketches import Net, noise, verdicts

X = noise(3, 4)
NANS = X * torch.nan


def calls_in_checks(run):
    count = 0

    def count_call(frame, event, argument):
        nonlocal count
        name = frame.f_globals.get("__name__", "")
        count += name.startswith(("tensorscope.checks", "tensorscope.record"))

    sys.setprofile(count_call)
    try:
        findings = run().findings
    finally:
        sys.setprofile(None)
    return count, findings


def expecting(x, length, layer=nn.Tanh, pattern="*", **conditions):
    scope = ts.load(nn.Sequential(*(layer() for _ in range(length))))
    scope.expect(pattern, **conditions)
    return scope.run(x)


def with_side_branch():
    def body(m, x):
        m.side(x)
        return x.tanh()

    return Net(body, side=nn.Tanh())


def broadcasting():
    return Net(lambda m, x: (x.sum(1, keepdim=True) - x[:, 0], x.tanh())[1])


def outer_products():
    return Net(lambda m, x: (x.sum(1)[:, None] * x[:, 1], x.tanh())[1])


def filled_by_rows(length):
    def body(x):
        rows = x.new_zeros(length, *x.shape)
        for index in range(1, length):
            rows[index].copy_(rows[index - 1] + x.sqrt())
        return rows

    return ts.trace(body, X)


RUNS = {
    "finite": lambda n: expecting(NANS, n, finite=True),
    "shape": lambda n: expecting(X, n, shape=(..., 5)),
    "rank": lambda n: expecting(X, n, shape=(3,)),
    "dtype": lambda n: expecting(X, n, dtype="float16"),
    "range": lambda n: expecting(X, n, lambda: nn.Flatten(0, 0), range=(5, 6)),
    "beside the main path": lambda n: expecting(X, n, with_side_branch, "*.side", dtype="int8"),
    "broadcasts": lambda n: ts.trace(nn.Sequential(*(broadcasting() for _ in range(n))), X),
    "outer products": lambda n: ts.trace(nn.Sequential(*(outer_products() for _ in range(n))), X),
    "writes through views": filled_by_rows,
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_three_times_the_steps_take_about_three_times_the_work(run):
    short, long = (calls_in_checks(lambda n=n: run(n))[0] for n in (40, 120))
    assert long < 5 * short  # it would be 9 times, were it quadratic


@pytest.mark.parametrize(
    "conditions", [{"finite": True}, {"dtype": "float16"}, {"shape": (..., 5)}], ids=str
)
def test_a_late_finding_has_its_cause_and_leaves_the_middle_to_an_earlier_one(conditions):
    trace = expecting(NANS, 80, **conditions)
    found = trace.findings[trace.findings.module == "79"].iloc[0]
    assert found.origin == "input"
    lineage = trace.lineage(found)
    assert len(lineage) <= MAX_REPEATED_STEPS + 3
    assert lineage.effect.str.contains("an earlier finding").sum() == 1


def test_a_lone_finding_has_its_whole_lineage():
    trace = expecting(NANS, 80, pattern="79", finite=True)
    found = trace.findings[trace.findings.check == "expected-finite"].iloc[0]
    assert len(trace.lineage(found)) == 81


@pytest.fixture
def room_for_the_model():
    limit = sys.getrecursionlimit()
    yield lambda: sys.setrecursionlimit(20_000), lambda: sys.setrecursionlimit(limit)
    sys.setrecursionlimit(limit)


def test_checks_of_deeply_nested_calls_need_no_deep_stack(room_for_the_model):
    def body(m, x, depth):
        return m(x.tanh(), depth - 1) + 1 if depth else m.drop(x).sqrt() + F.dropout(x)

    widen, narrow = room_for_the_model
    model = Net(body).eval()
    vars(model)["drop"] = nn.Dropout()
    widen()
    trace = ts.trace(model, noise(30, 4), 1100)
    narrow()
    assert verdicts(trace) == ["nonfinite sqrt", *["dropout-in-eval dropout"] * 2]
