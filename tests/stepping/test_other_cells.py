"""What other cells do to the model while a pass is paused, and how going back treats that."""

import copy

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.stepping.models import same


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("call", [lambda model, x: model(x), ts.trace], ids=["plain", "traced"])
def test_calling_the_model_in_train_mode_is_no_divergence(net, x, stats, call):
    model = nn.Sequential(*net.blocks)
    torch.manual_seed(1)
    expected = copy.deepcopy(model)(x)
    torch.manual_seed(1)
    dbg = ts.load(model, stats=stats).debug(x)
    while dbg.position < 15:
        dbg.step()
    dbg.goto(3)
    call(model, x * 2)
    same(dbg.resume().output, expected)
    assert not any("reset buffers" in note for note in dbg.trace.notes)
    same(dbg.goto(0).resume().output, expected)
    assert any("reset buffers" in note for note in dbg.trace.notes)


def test_going_back_undoes_the_changes_of_the_pass_and_keeps_those_of_the_user(net, x):
    net.log, layer = [], nn.Linear(4, 4)
    net.blocks[0].register_forward_hook(lambda *_: net.log.append("ran"))
    dbg = ts.load(net).debug(x).goto(8)
    net.label, net.blocks[2].fc = "mine", layer
    dbg.goto(2)
    assert (net.calls, net.log, net.label, net.blocks[2].fc) == (1, [], "mine", layer)


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("change", ["mode", "weight", "input"])
def test_a_change_to_what_has_run_is_kept_and_reported(net, x, stats, change):
    dbg = ts.load(net, stats=stats).debug(x).resume()
    with torch.no_grad():
        {"mode": net.eval, "weight": net.blocks[1].fc.weight.neg_, "input": x.neg_}[change]()
    with pytest.raises(ts.ReplayError, match="has changed"):
        dbg.goto(10)
    assert net.training == (change != "mode")
    assert dbg.resume().done


def test_a_lazy_module_keeps_its_parameters(x):
    model = nn.Sequential(nn.Tanh(), nn.LazyLinear(3))
    dbg = ts.load(model).debug(x).resume().goto(0)
    assert (dbg.op, model[1].in_features) == ("tanh", 4)
