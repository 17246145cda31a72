"""What other cells do to the model while a pass is paused, and how going back treats that."""

import copy
from types import SimpleNamespace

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


def fused_step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=0.1, fused=True).step()


WRITES = {
    "counted": lambda layer: layer.weight.detach().neg_(),
    "fused": fused_step,
    "data": lambda layer: layer.weight.data.neg_(),
    "assigned": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight.data)),
}


def five_layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("has_gone_back", [False, True])
def test_any_write_to_a_weight_is_reported_at_the_step_that_read_it(x, stats, write, has_gone_back):
    model = five_layers()
    dbg = ts.load(model, stats=stats).debug(x).goto(4)
    if has_gone_back:
        dbg.goto(0)
    write(model[2])
    with pytest.raises(ts.ReplayError, match=r"step 2 \(linear\)" + r" read 2\." * (not stats)):
        dbg.goto(3)
    assert dbg.position == 2
    same(dbg.goto(1).resume().output, model(x))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_weight_that_is_yet_to_be_read_is_no_divergence(x, write):
    model = five_layers()
    dbg = ts.load(model, stats=False).debug(x).goto(1)
    write(model[2])
    same(dbg.goto(4).goto(3).resume().output, model(x))


def test_a_fused_step_on_a_parameter_of_no_module_is_reported(x):
    layer = SimpleNamespace(weight=nn.Parameter(torch.ones(4)))
    with ts.load(lambda x: (x.relu() * layer.weight).tanh() + 1, stats=False).debug(x) as dbg:
        dbg.goto(3)
        fused_step(layer)
        with pytest.raises(ts.ReplayError, match=r"step 1 \(mul\) read a parameter, which has"):
            dbg.back()


def test_a_write_to_an_input_through_data_is_reported(x):
    bias = torch.ones(4)
    dbg = ts.load(lambda x, bias: (x.relu() + bias).tanh() * 2, stats=False).debug(x, bias).goto(3)
    bias.data.neg_()
    with pytest.raises(ts.ReplayError, match=r"step 1 \(add\) read bias, which has been written"):
        dbg.back()
    dbg.stop()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x > 0,
        lambda x: x.to_sparse(),
        lambda x: x.to("meta"),
        lambda x: x.cfloat().conj(),
        lambda x: x[:1].expand(2000, 4),
        lambda x: x[:0],
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
    ],
)
def test_an_unchanged_input_of_any_kind_is_no_divergence(x, convert):
    dbg = ts.load(lambda x: x.clone().clone(), stats=False).debug(convert(x))
    assert dbg.resume().goto(0).resume().trace.error is None


def test_a_pass_that_writes_to_its_own_weights_is_no_divergence():
    model, ids = nn.Sequential(nn.Embedding(4, 4, max_norm=0.1), nn.Tanh()), torch.arange(3)
    twin = copy.deepcopy(model)
    dbg = ts.load(model, stats=False).debug(ids).resume().goto(0).resume()
    same([dbg.output, model[0].weight], [twin(ids), twin[0].weight])


def test_a_lazy_module_keeps_its_parameters(x):
    model = nn.Sequential(nn.Tanh(), nn.LazyLinear(3))
    dbg = ts.load(model).debug(x).resume().goto(0)
    assert (dbg.op, model[1].in_features) == ("tanh", 4)
