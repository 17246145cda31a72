"""A size that an `assert` or an `if` refused is followed to the step that set it."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks.causes.bug import verdict
from tests.checks.sketches import verdicts

CONFIG = SimpleNamespace(block=8, size=(6, 6), strict=True, mode=None)
IMAGES, SEQUENCES = torch.ones(2, 3, 6, 6), torch.ones(2, 5, 4)


def too_long(x):
    x = torch.cat([x, x], 1).relu()
    _, length, _ = x.size()
    assert length <= CONFIG.block, f"Cannot take {length} tokens"


def channels(x):
    if x.dim() == 4 and x.shape[1] != 3 and CONFIG.strict:
        raise ValueError(
            "Wrong number of channels",
        )


def sizes(x):
    *_, height, width = x.shape
    torch._assert(height == CONFIG.size[0], "Wrong height")
    torch._assert(width == CONFIG.size[1], "Wrong width")


def row_of_sizes(x):
    if tuple(x.shape[-2:]) == CONFIG.size:
        return
    else:  # noqa: RET505
        raise ValueError


def patches(x):
    height, width = x.size(2), x.size(3)
    if height % 3 or width % 3:
        raise ValueError("No whole number of patches")


def divisible(length, parts):
    if not length % parts == 0:
        raise ValueError("It does not divide")


def in_a_helper(x):
    try:
        divisible(len(x), parts=2)
        divisible(x.shape[-1], parts=2)
    except ValueError as error:
        raise RuntimeError("Cannot split the heads") from error


def by_shape_alone(x):
    def plan(shape, axis):
        length = shape[axis]
        assert length == 4

    plan((lambda: x.shape)(), 2)


def pair(x, y):
    assert len(x) == len(y)


def ranks(x):
    if x.ndim not in (3, 4):
        raise ValueError


@pytest.mark.parametrize(
    ("function", "x", "refused", "cause"),
    [
        (too_long, SEQUENCES, "the 10 on its axis 1", "cat"),
        (channels, IMAGES[:, :1], "the 1 on its axis 1", "input"),
        (lambda x: channels(x.mean(1, keepdim=True) * 2), IMAGES, "the 1 on its axis 1", "mean"),
        (lambda x: sizes(F.pad(x, (0, 2)).relu()), IMAGES, "the 8 on its axis 3", "pad"),
        (lambda x: row_of_sizes(x[:, :, 1:]), IMAGES, "the 5 on its axis 2", "getitem"),
        (lambda x: patches(F.avg_pool2d(x, (2, 3))), IMAGES, "the 2 on its axis 3", "avg_pool2d"),
        (lambda x: in_a_helper(x.mT + 1), SEQUENCES, "the 5 on its axis 2", "mT"),
        (lambda x: by_shape_alone(x.mT + 1), SEQUENCES, "the 5 on its axis 2", "mT"),
        (lambda x: pair(x, x.flatten(0, 1)), SEQUENCES, "the 10 on its axis 0", "flatten"),
        (lambda x: ranks(x.sum(1).tanh()), SEQUENCES, "its 2 axes", "sum"),
    ],
)
def test_the_size_is_named_and_followed(function, x, refused, cause):
    trace = ts.trace(function, x)
    assert verdicts(trace)[0].startswith("size-refused")
    assert f"the check refused {refused}." in trace.findings.details[0]
    assert verdict(trace).removeprefix("_assert") == f" <- {cause}"


@pytest.mark.parametrize(
    ("function", "x", "move"),
    [
        (channels, IMAGES.movedim(1, -1), "-1, 1"),
        (sizes, IMAGES.movedim(1, -1), "-1, 1"),
        (lambda x: by_shape_alone(x[:, 0]), IMAGES, None),
        (sizes, torch.ones(2, 3, 6, 7), None),
        (channels, torch.ones(2, 5, 3, 3), None),
        (lambda x: x - torch.ones(3, 1, 1), IMAGES[0].movedim(0, -1), "-1, 0"),
    ],
)
def test_an_image_in_the_wrong_layout_is_told_to_move_its_channels(function, x, move):
    hint = ts.trace(function, x).findings.hint[0]
    assert hint.endswith(f"move the channels with `.movedim({move})`.") if move else not hint


def test_reading_the_check_runs_no_property_again():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(9, 9))
    reads = []
    layer.parametrizations.weight.register_forward_hook(lambda *_: reads.append(1))

    def forward(x):
        assert x.size(-1) == layer.weight.size(1)

    assert "refused the 4 on its axis 2" in ts.trace(forward, SEQUENCES).findings.details[0]
    assert len(reads) == 1


def needs_a_mode(x):
    if x.shape[0] > 1 and CONFIG.mode is None:
        raise ValueError("A batch needs a mode")


def unfinished(x):
    if x.ndim == 3:
        raise NotImplementedError


def set_again(x):
    length = x.shape[1]
    length += 4
    assert length < 6


def another_error(x):
    try:
        assert x.ndim == 2
    except AssertionError:
        return {}["fallback"]


def in_the_condition(x):
    assert x.ndim == 2 + len(CONFIG.mode)


@pytest.mark.parametrize(
    "function", [needs_a_mode, unfinished, set_again, another_error, in_the_condition]
)
def test_a_size_near_another_error_is_not_blamed(function):
    assert verdicts(ts.trace(function, SEQUENCES)) == ["unexplained"]


class PatchStem(nn.Module):
    def split(self, x):
        return x

    def forward(self, x):
        return self.split(x, 2)


@pytest.mark.parametrize(
    ("model", "x", "op"),
    [
        (PatchStem(), IMAGES, ""),
        (lambda x: CONFIG.T, IMAGES, ""),
        (nn.RNN(4, 2, nonlinearity="relu"), IMAGES, "rnn_relu"),
        (nn.BCEWithLogitsLoss(), IMAGES, "binary_cross_entropy_with_logits"),
        (nn.Transformer(4, 2, 1, 1, 4, batch_first=True), SEQUENCES, ""),
        (torch.relu, None, "relu"),
    ],
)
def test_an_error_outside_any_op_invents_none(model, x, op):
    assert list(ts.trace(model, x).findings.op) == [op]
