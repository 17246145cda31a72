"""Insides that are only laid out or fused differently agree, and hide no real fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.comparison.models import blamed, changed, exported, headline, transposed


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.drop, self.norm = nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8)
        self.dense.bias.data *= 0.1
        self.late_bias = None

    def forward(self, x):
        y = self.drop(self.dense(x))
        return self.norm(y + x if self.late_bias is None else y + x + self.late_bias)


def with_moved_biases(model):
    fused = copy.deepcopy(model)
    for block in fused[1:3]:
        block.late_bias, block.dense.bias = block.dense.bias, None
    return fused


@pytest.fixture
def stack():
    return nn.Sequential(nn.Linear(8, 8), Residual(), Residual(), nn.Linear(8, 8)).eval()


def test_a_moved_bias_agrees(stack, x):
    for sides in ((stack, with_moved_biases(stack)), (with_moved_biases(stack), stack)):
        diff = ts.compare(*sides, x)
        assert headline(diff) == "they agree"
        assert "Differences in `1.dense`" in repr(diff)


@pytest.mark.parametrize("module", ["0", "2.norm", "3"])
def test_a_fault_before_or_after_a_moved_bias_is_the_only_one_named(stack, x, module):
    fused = with_moved_biases(stack)
    faulty = changed(fused, module, eps=0.1) if "norm" in module else transposed(fused, module)
    assert blamed(ts.compare(stack, faulty, x)) == [module]


def test_units_in_another_order_and_a_scale_that_has_moved(x):
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    other, order, scales = copy.deepcopy(model), torch.randperm(16), torch.rand(8) + 0.5
    other[0].weight.data /= scales
    other[1].weight.data = (model[1].weight * scales)[order].detach()
    other[1].bias.data, other[3].weight.data = model[1].bias[order], model[3].weight[:, order]
    ts.compare(model, other, x).assert_close()
    other[3].weight.data = model[3].weight.detach()
    assert ts.compare(model, other, x).first is not None


def test_a_bias_that_softmax_ignores(net, x):
    ts.compare(net, changed(net, "blocks.0.attn.k", bias=None), x).assert_close()


def test_a_fault_that_only_this_input_hides_is_still_named(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    model[0].bias.data[0] = -50
    other = copy.deepcopy(model)
    other[0].weight.data[0] *= -1
    assert blamed(ts.compare(model, other, x)) == ["0"]


def test_a_fault_in_a_small_branch_is_still_named(stack, x):
    stack[1].dense.weight.data *= 1e-7
    stack[1].dense.bias = None
    other = copy.deepcopy(stack)
    other[1].dense.weight.data *= 2
    assert blamed(ts.compare(stack, other, x)) == ["1.dense"]


class TextbookNorm(nn.Module):
    eps = 0.0

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + self.eps).rsqrt()


def test_rounding_that_a_norm_magnifies_is_no_fault_while_the_outputs_agree():
    head = nn.Linear(64, 4)
    head.bias.data[0] = 15
    model, x = nn.Sequential(TextbookNorm(), head, nn.Softmax(-1)), 1 + 0.02 * torch.randn(9, 64)
    exact = changed(model, "0", forward=lambda x: F.layer_norm(x, [64], eps=0))
    diff = ts.compare(model, exact, x)
    assert (headline(diff), diff.table.status[0]) == ("they agree", "inherited")
    assert blamed(ts.compare(model, changed(model, "0", eps=1e-4), x)) == ["0"]


def test_a_module_that_pads_inside(x):
    class Blocked(nn.Module):
        def __init__(self, padding):
            super().__init__()
            self.padding, self.act = padding, nn.Tanh()

        def forward(self, x):
            return self.act(F.pad(x, (0, 0, 0, self.padding)).flatten(1)).view(2, -1, 8)[:, :5]

    model = nn.Sequential(Blocked(0), nn.Linear(8, 8)).eval()
    padded = changed(model, "0", padding=3)
    ts.compare(model, padded, x).assert_close()
    assert blamed(ts.compare(model, transposed(padded, "1"), x)) == ["1"]


def test_the_last_op_before_a_crash_is_not_taken_for_the_result(tmp_path):
    class SelfAttention(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    model = nn.Sequential(SelfAttention(8, 2)).eval()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "length"}}}
    path = exported(model, (torch.randn(5, 1, 8),), tmp_path / "m.onnx", **axes)
    first = ts.compare(model, path, torch.randn(7, 1, 8)).first
    assert (first.status, first.op) == ("raised", "Reshape")


@pytest.mark.parametrize("last", [nn.Linear, lambda *_: nn.LayerNorm(8)])
def test_a_layer_that_starts_at_zero_hides_no_fault(last):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), last(8, 8)), torch.randn(4, 8)
    model[2].weight.data.zero_()
    ts.compare(model, copy.deepcopy(model), x).assert_close()
    for other in (
        changed(model, "1", forward=F.relu),
        nn.Sequential(model[0], nn.ReLU(), model[2]),
    ):
        assert blamed(ts.compare(model, other, x)) == ["1"]
