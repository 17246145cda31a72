"""Two implementations of one model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.comparison.models import Port, blamed, changed, convnet, transposed


def test_a_faithful_port_agrees_inside_too(net, x):
    diff = ts.compare(net, Port(net), x)
    assert diff.first is None
    assert set(diff.table.status) == {"ok"}
    partner = dict(zip(diff.table.module, diff.table.candidate, strict=True))
    assert partner["blocks.1.attn.q"] == "layers.1.wq:linear"
    assert partner["blocks.0.act"] == "layers.0:gelu"


@pytest.mark.parametrize(
    ("plant", "module"),
    [
        (lambda m: transposed(m, "layers.1.wv"), "blocks.1.attn.v"),
        (lambda m: changed(m, "layers.0.ln", eps=0.1), "blocks.0.norm"),
        (lambda m: changed(m, "layers.1.ln2", eps=0.1), "blocks.1.rms"),
        (lambda m: changed(m, "layers.0", activation=F.silu), "blocks.0.act"),
        (lambda m: changed(m, "layers.0", fc2=nn.Linear(16, 8)), "blocks.0.down"),
    ],
)
def test_a_fault_in_a_port_is_found_with_no_mapping(net, x, plant, module):
    assert blamed(ts.compare(net, plant(Port(net)), x)) == [module]


def test_numbers_in_a_sequential_may_have_shifted(x):
    layers = [nn.Linear(8, 8) if i % 2 == 0 else nn.Tanh() for i in range(7)]
    padded = nn.Sequential(nn.Identity(), nn.Dropout(), *copy.deepcopy(layers)).eval()
    model = nn.Sequential(*layers).eval()
    assert set(ts.compare(model, padded, x).table.status) == {"ok"}
    assert blamed(ts.compare(model, transposed(padded, "6"), x)) == ["4"]


def test_a_wrapper_does_not_hide_the_names(net, x):
    wrapped = nn.Sequential(transposed(net, "blocks.1.attn.q"))
    assert blamed(ts.compare(net, wrapped, x)) == ["blocks.1.attn.q"]
    assert blamed(ts.compare(wrapped, net, x)) == ["0.blocks.1.attn.q"]


def test_an_exported_program_and_torchscript(net, x):
    faulty = transposed(net, "blocks.1.attn.v")
    for convert in (lambda m: torch.export.export(m, (x,)), lambda m: torch.jit.trace(m, x)):
        assert ts.compare(net, convert(net), x).first is None
        assert ts.compare(net, convert(faulty), x).first.module == "blocks.1.attn.v"


def test_a_batch_norm_may_be_folded_in():
    model, x = convnet(), torch.randn(2, 3, 6, 6)
    fused = copy.deepcopy(model)
    for i in (0, 3):
        fused[i], fused[i + 1] = nn.utils.fuse_conv_bn_eval(fused[i], fused[i + 1]), nn.Identity()
    diff = ts.compare(model, fused, x)
    assert (diff.first, diff.notes) == (None, [])
    assert blamed(ts.compare(model, changed(model, "", **{"4": nn.Identity()}), x)) == ["4"]


def test_a_difference_that_is_made_up_for_is_absorbed(net, x):
    other = changed(net, "blocks.0.attn", scale=net.blocks[0].attn.scale / 2)
    other.blocks[0].drop = nn.Identity()
    for weight in other.blocks[0].attn.q.parameters():
        weight.data *= 2
    diff = ts.compare(net, other, x)
    assert diff.first is None
    assert "blocks.0.attn.q" in set(diff.table.query("status == 'absorbed'").module)


class ChannelsLast(nn.Module):
    """1x1 convolutions as linear layers."""

    def __init__(self, model):
        super().__init__()
        self.dense = nn.ModuleList(nn.Linear(4, 4) for _ in model[::2])
        for linear, conv in zip(self.dense, model[::2], strict=True):
            linear.load_state_dict({"weight": conv.weight[..., 0, 0], "bias": conv.bias})

    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        for linear in self.dense:
            x = linear(x).tanh()
        return x.permute(0, 3, 1, 2)


@pytest.fixture
def pointwise():
    return nn.Sequential(*(x for _ in range(2) for x in (nn.Conv2d(4, 4, 1), nn.Tanh())))


def test_another_layout_is_worked_out(pointwise):
    port, x = ChannelsLast(pointwise), torch.randn(2, 4, 3, 3)
    assert set(ts.compare(pointwise, port, x).table.status) == {"ok"}
    assert blamed(ts.compare(pointwise, transposed(port, "dense.1"), x)) == ["2"]


def test_adapters_settle_a_layout_that_shapes_cannot(pointwise):
    def first(x):
        return x.permute(0, 3, 1, 2)

    port, x = transposed(ChannelsLast(pointwise), "dense.0"), torch.randn(2, 4, 4, 4)
    table = ts.compare(
        pointwise, port, x, mapping={"0": ("dense.0", first), "2": ("dense.1", first)}
    ).table
    rows = table.set_index("module")
    assert (rows.status["0"], rows.status["2"]) == ("new", "inherited")
    assert rows.new_error["2"] < 1e-6


def test_a_mapping_with_stars_pairs_what_values_cannot(net, x):
    port = Port(copy.deepcopy(net).apply(lambda m: getattr(m, "reset_parameters", int)()))
    mapping = {"blocks.*": "layers.*", "blocks.*.attn.q": "layers.*.wq"}
    table = ts.compare(net, port, x, mapping=mapping).table
    assert table.set_index("module").candidate["blocks.1.attn.q"] == "layers.1.wq:linear"


def test_an_adapter_for_the_output_and_one_that_fails(net, x):
    def flipped(x):
        return net(x).mT

    assert ts.compare(net, flipped, x).first is not None
    assert ts.compare(net, flipped, x, mapping={"": ("", lambda y: y.mT)}).first is None
    with pytest.raises(ts.HookError, match="adapter for 'head'"):
        ts.compare(net, net, x, mapping={"head": ("head", lambda y: y.permute(1, 0))})
