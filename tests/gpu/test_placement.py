"""A CPU tensor that meets a CUDA one is the suspect. Fake tensors stand in without a GPU."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import tensorscope as ts
from tensorscope.checks.registry import apply, op_call, rules_for
from tensorscope.tracing.dataflow import describe
from tests.zoo import Lambda


@pytest.fixture(params=["fake", "cuda"])
def ones(request):
    """Makes a vector on the GPU."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    with FakeTensorMode() if request.param == "fake" else torch.no_grad():
        yield lambda: torch.ones(2, device="cuda:0")


def mismatch(model, x):
    with torch.no_grad():
        [row] = ts.trace(model, x).findings.itertuples()
    assert row.check == "device-mismatch"
    assert "cuda:0" in row.details
    return row


def test_one_that_was_made_without_a_device(ones):
    row = mismatch(lambda x: torch.arange(2) * 2 + x.new_ones(2), ones())
    assert (row.step, row.cause_step, row.hint) == (3, 0, "Give `arange` a `device`.")


def test_one_that_was_moved(ones):
    row = mismatch(lambda x: x.to("cpu").exp() + x, ones())
    assert (row.cause_step, row.cause.partition(" at ")[0]) == (0, "It was moved to cpu")


def test_an_attribute_that_is_no_buffer(ones):
    row = mismatch(Lambda(lambda m, x: x.exp() + m.table, table=torch.ones(2)), ones())
    assert "device cpu" in row.cause
    assert "register_buffer" in row.hint


def test_a_parameter_that_was_left_behind(ones):
    members = {"bias": nn.Parameter(ones()), "gain": nn.Parameter(torch.ones(2))}
    row = mismatch(Lambda(lambda m, x: (x + m.bias) * m.gain, **members), ones())
    assert row.origin == "parameter"
    assert "`gain`" in row.cause


def test_an_input(ones):
    there = ones()
    row = mismatch(lambda x: there.new_ones(2) + x, torch.ones(2))
    assert row.origin == "input"


def test_a_number_in_a_cpu_tensor_is_welcome(ones):
    assert ts.trace(lambda x: x * torch.ones(()), ones()).findings.empty


# The subscript's kind, which of target, index and value are on the GPU, and whether that fails.
ASSIGNMENTS = [
    ("indices", "xi", True),
    ("indices", "x", True),
    ("indices", "i", True),
    ("indices", "xv", False),
    ("indices", "xiv", False),
    ("slice", "x", False),
    ("slice", "v", False),
]


def assignment():
    return {"x": torch.zeros(3), "i": torch.tensor([0, 1]), "v": torch.ones(2)}


@pytest.mark.parametrize(("kind", "moved", "fails"), ASSIGNMENTS)
def test_the_rule_for_assignment(kind, moved, fails):
    x, index, value = (tensors := assignment()).values()

    def relabelled(tensor):
        described = describe(tensor)
        if any(tensor is tensors[name] for name in moved):
            described.device = torch.device("cuda:0")
        return described

    args = (x, index if kind == "indices" else slice(2), value)
    call = op_call(torch.Tensor.__setitem__, (args, {}), relabelled, {})
    found = [x.check.code for rule in rules_for(call) for x in apply(rule, call)]
    assert found == ["device-mismatch"] * fails


@pytest.mark.parametrize(("kind", "moved", "fails"), ASSIGNMENTS)
def test_torch_agrees_about_assignment(kind, moved, fails, gpu):
    x, index, value = (x.to(gpu) if name in moved else x for name, x in assignment().items())
    trace = ts.trace(lambda: x.__setitem__(index if kind == "indices" else slice(2), value))
    assert list(trace.findings.check) == ["device-mismatch"] * fails
