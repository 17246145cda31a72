"""`steps.inputs` names the steps whose results an op read."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.zoo import Block, Lambda, ops


def upstream(trace, step=-1):
    """Every step that this one depends on."""
    inputs = list(trace.steps.inputs)
    found = list(inputs[step])
    for earlier in found:
        found += inputs[earlier]
    return set(found)


def test_residual_connections():
    inputs = ts.trace(Block(), torch.ones(4)).steps.inputs
    assert list(inputs) == [(), (0,), (1,), (2,), (3,), (1, 4)]


def test_operands_in_lists_keywords_indices_and_slices():
    def model(x):
        a, b, stop, index = x + 1, x + 2, x.argmax(), x.argsort()
        return torch.cat([a, b]), torch.add(input=a, other=b), a[:stop], b[None, index]

    inputs = ts.trace(model, torch.arange(3.0)).steps.inputs
    assert list(inputs[4:]) == [(0, 1), (0, 1), (0, 2), (1, 3)]


def test_each_output_of_an_op_leads_back_to_it():
    def model(x):
        a, b = x.chunk(2)
        return a.exp(), b.sort().indices + 1

    assert list(ts.trace(model, torch.ones(4)).steps.inputs) == [(), (0,), (0,), (2,)]


def test_reused_ids_and_addresses_make_no_false_edges():
    def model(x):
        for _ in range(300):
            (x + 1).mul_(2)
            torch.from_numpy(x.numpy().copy()).neg()

    inputs = list(ts.trace(model, torch.ones(2)).steps.inputs)
    assert inputs == [edge for n in range(0, 900, 3) for edge in [(), (n,), ()]]


WRITES = {
    "method": lambda y: y.mul_(2),
    "operator": lambda y: y.__iadd__(1),
    "setitem": lambda y: y.__setitem__(0, 9),
    "flag": lambda y: F.relu(y, True),
    "module": lambda y: nn.Hardtanh(inplace=True)(y),
    "out": lambda y: torch.ones(4, out=y),
    "foreach": lambda y: torch._foreach_mul_([y], 2),
    "init": lambda y: nn.init.constant_(y, 3),
    "aten": lambda y: torch.ops.aten.fill_.Scalar(y, 3),
    "slice": lambda y: y[:2].zero_(),
    "data": lambda y: y.data.neg_(),
    "detach": lambda y: y.detach().neg_(),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("through_view", [False, True])
def test_a_read_depends_on_the_last_write_to_its_storage(write, mode, through_view):
    def model(x):
        y = x + 1
        read = y.view(2, 2) if through_view else y
        write(y)
        return read.sum()

    with mode():
        trace = ts.trace(model, torch.arange(4.0))
    assert len(ops(trace)) - 2 in trace.steps.inputs.iloc[-1]
    assert 0 in upstream(trace)


def test_a_read_depends_on_every_write_to_a_part():
    def model(x):
        out = torch.zeros(2, 2)
        first, second = out.unbind()
        first.copy_(x.sin())
        second.copy_(x.cos())
        return out.sum()

    assert upstream(ts.trace(model, torch.ones(2))) == {0, 1, 2, 3, 4, 5}


def test_a_copy_does_not_depend_on_later_writes():
    def model(x):
        y = x + 1
        copy = y.clone()
        y.zero_()
        return copy.sum()

    assert upstream(ts.trace(model, torch.ones(2))) == {0, 1}


def test_a_view_from_outside_depends_on_a_write_to_its_base():
    base = torch.zeros(4)
    trace = ts.trace(lambda a, b: (a.add_(1), b.sum()), base, base[:2])
    assert list(trace.steps.inputs) == [(), (0,)]


def test_running_statistics_depend_on_the_norm_that_updated_them():
    model = Lambda(lambda m, x: (m.norm(x), m.norm.running_mean * 2), norm=nn.BatchNorm1d(2))
    trace = ts.trace(model, torch.randn(4, 2))
    assert trace.steps.inputs.iloc[-1] == (ops(trace).index("batch_norm"),)
    assert ts.trace(model.eval(), torch.randn(4, 2)).steps.inputs.iloc[-1] == ()


def test_a_replaced_value_keeps_its_place_in_the_flow():
    scope = ts.load(nn.Sequential(nn.Tanh(), nn.ReLU()))
    scope.hook("0", lambda name, x, layer: torch.zeros(2))
    assert list(scope.run(torch.ones(2)).steps.inputs) == [(), (0,)]
