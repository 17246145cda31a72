import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks.rules.drawing import axis, tensor
from tests.checks.rules.layer_cases import near, rarely
from tests.checks.rules.oracle import agree, draw_shape


def draw_settings(rng):
    return {
        "dilation": rarely(rng, rng.choice((1, 1, 2)), 0),
        "padding": rarely(rng, rng.choice((0, 1, (0, 1))), -1, (1,)),
        "stride": rarely(rng, rng.choice((1, 2, (2, 1))), 0, (1, 1, 1)),
    }


def test_unfold_agrees_with_torch():
    def draw(rng):
        shape = draw_shape(rng, [3, 4] * 6 + [2, 5], [0] + [2, 3, 4, 5] * 6)
        x = torch.ones(shape, dtype=rarely(rng, torch.float32, torch.int64, torch.bool, torch.half))
        kernel, settings = rarely(rng, rng.choice((2, 3, (1, 4))), 0), draw_settings(rng)
        if rng.random() < 0.3:
            return F.unfold, [x, kernel, *settings.values()][: rng.randint(2, 5)]
        return F.unfold, [x, kernel], settings

    agree(draw)


def test_the_method_unfold_agrees_with_torch():
    def draw(rng):
        settings = {"dimension": axis(rng), "size": rng.randint(-1, 3), "step": rarely(rng, 2, 0)}
        if rng.random() < 0.3:
            return torch.Tensor.unfold, [tensor(rng)], settings
        return torch.Tensor.unfold, [tensor(rng), *settings.values()]

    agree(draw)


def test_fold_agrees_with_torch():
    def draw(rng):
        size, settings = rarely(rng, rng.choice((4, (3, 5))), 1, 0, (4,)), draw_settings(rng)
        try:
            blocks = F.unfold(torch.ones(2, 2, *nn.modules.utils._pair(size)), 2, **settings).shape
        except (RuntimeError, IndexError):
            blocks = (2, 8, 4)
        return F.fold, [near(rng, *blocks), size, rarely(rng, 2, 3, 0)], settings

    agree(draw)


@pytest.mark.parametrize(
    ("model", "shape", "text"),
    [
        (nn.Unfold(4, stride=4), (2, 16, 16, 3), "move the channels"),
        (nn.Sequential(nn.Unfold(2, stride=2), nn.Fold(8, 2)), (1, 3, 8, 8), "takes 7 by 7"),
        (lambda x: F.fold(F.unfold(x, 2).mT, 4, 2), (1, 3, 4, 4), "last axis at `mT`"),
        (lambda x: x[:, :3].unfold(1, 5, 1), (2, 5), "A slice kept 3 of the 5"),
    ],
)
def test_a_trace_explains_them(model, shape, text):
    trace = ts.trace(model, torch.ones(shape))
    assert len(trace.findings) == 1
    assert text in trace.report()
