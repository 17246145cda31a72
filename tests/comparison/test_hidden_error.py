"""Error that a tensor's overall scale would hide is found, and rounding there still passes."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.comparison.models import blamed, changed, headline

WRONG = {
    "reversed": lambda y: y.flip(-1),
    "other rows": lambda y: y.flip(0),
    "shifted": lambda y: y + y.mean() * 0.04,
    "flattened": lambda y: y.mean(-1, keepdim=True).expand_as(y),
    "one logit": lambda y: y.index_fill(-1, torch.tensor(3), y.mean() * 0.92),
}


def with_offset(offset):
    head = nn.Linear(16, 200)
    head.weight.data *= 3
    head.bias.data[:] = offset
    return nn.Sequential(head, nn.Identity()).eval()


@pytest.mark.parametrize(("dtype", "offset"), [("bfloat16", -100), ("float16", 600)])
@pytest.mark.parametrize("fault", WRONG)
def test_an_offset_does_not_widen_the_tolerance(dtype, offset, fault):
    model, x = with_offset(offset), torch.randn(8, 16)
    diff = ts.compare(model, ts.load(changed(model, "1", forward=WRONG[fault]), dtype=dtype), x)
    assert blamed(diff) == ["1"]
    assert "of their spread" in repr(diff)


@pytest.mark.parametrize(("dtype", "offset"), [("bfloat16", -100), ("float16", 600)])
def test_rounding_at_an_offset_agrees(dtype, offset):
    model = with_offset(offset)
    ts.compare(model, ts.load(model, dtype=dtype), torch.randn(8, 16)).assert_close()


def test_an_offset_for_each_channel_and_masked_logits():
    x, offsets = torch.randn(32, 6) * 8, torch.tensor([900, -700, 5, 800, -20, 400])
    banned = torch.tensor([0] * 5 + [-torch.inf])
    for added in (offsets, banned + 900):
        ours, theirs = (lambda x, y=added: x + y), (lambda x, y=added: x.flip(0) + y)
        assert ts.compare(ours, theirs, x, rtol=0.05).first is not None
        assert ts.compare(ours, lambda x, y=added: (x + y) * 1.04, x, rtol=0.05).first is None


def test_statistics_see_past_an_offset():
    x = torch.randn(8, 64)
    traces = [ts.trace(lambda x, y=y: x * y + 1e5, x) for y in (1, 4)]
    assert ts.compare(*traces).first is not None
    traces = [
        ts.trace(lambda x, y=y: torch.add(x.new_full([], 3e4), x, alpha=y), x) for y in (1, 2)
    ]
    assert ts.compare(*traces, rtol=1.5e-4).first is not None


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.cls, self.join = nn.Linear(8, 4), nn.Linear(8, 2), nn.Identity()

    def forward(self, x):
        parts = [self.box(x).sigmoid() * 640, self.cls(x).sigmoid()]
        return self.join(torch.cat(parts, -1)).transpose(0, -1)


@pytest.mark.parametrize("batch", [1, 30])
def test_scores_are_judged_apart_from_boxes(batch):
    model, x = Detector().eval(), torch.randn(batch, 8)
    ts.compare(model, ts.load(model, dtype="bfloat16"), x).assert_close()
    coarse = changed(model, "join", forward=lambda y: (y / 2.5).round() * 2.5)
    diff = ts.compare(model, ts.load(coarse, dtype="float16"), x)
    assert blamed(diff) == ["join"]
    assert "Along axis 1, the values at 4 to 5 are about" in repr(diff)


def test_one_layer_may_give_channels_of_unlike_size():
    model = nn.Sequential(nn.Conv1d(8, 5, 1), nn.Identity()).eval()
    model[0].weight.data[:4] *= 2000
    x, other = torch.randn(2, 8, 20), changed(model, "1")
    ts.compare(model, ts.load(other, dtype="float16"), x).assert_close()
    other[0].weight.data[4] *= -1
    assert blamed(ts.compare(model, ts.load(other, dtype="float16"), x)) == ["0"]


def test_unlikely_classes_and_idle_units_are_no_channels_of_their_own():
    head = nn.Linear(8, 6)
    head.bias.data[0] = 12
    model, x = nn.Sequential(head, nn.Softmax(-1), nn.Identity()).eval(), torch.randn(30, 8)
    coarse = changed(model, "1", forward=lambda y: (y.softmax(-1) * 255).round() / 255)
    assert headline(ts.compare(model, coarse, x, rtol=0.05)) == "they agree"
    for _ in range(10):
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
        ts.compare(model, ts.load(model, dtype="bfloat16"), x[:4]).assert_close()


def test_a_gate_that_is_shut_makes_no_channel_of_its_own():
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * x))

    x = torch.randn(8, 16) - torch.tensor([7.0] + [0] * 15)
    ts.compare(gelu, ts.load(gelu, dtype="float16"), x).assert_close()


@pytest.mark.parametrize("fill", [1e9, -1000.0])
def test_a_fill_value_does_not_set_the_scale(fill):
    def distances(power):
        return lambda x: torch.cdist(x, x, power) + torch.eye(6) * fill

    x = torch.randn(6, 8)
    assert ts.compare(distances(2), distances(1), x, rtol=0.05).first is not None
    ts.compare(distances(2), distances(2.001), x, rtol=0.05).assert_close()


def test_a_factor_is_no_rounding():
    model = nn.Sequential(nn.Linear(8, 16), nn.Identity(), nn.Linear(16, 4)).bfloat16()
    x = torch.randn(6, 8).bfloat16()
    diff = ts.compare(model, changed(model, "1", forward=lambda y: y / 0.9), x)
    assert blamed(diff) == ["1"]
    assert "values are 1.11 times the reference's" in repr(diff)
    steeper = changed(model, "1", forward=lambda y: y + (y - y.detach()) / 8)
    assert ts.compare(model, steeper, x, gradients=True).first.module == "1"
    peaked = torch.randn(64).index_fill(0, torch.tensor(0), 50).bfloat16()
    ts.compare(lambda y: y + 0, lambda y: y + 3 * (y == 50), peaked).assert_close()
