"""An infinite CTC loss names the samples whose labels do not fit their frames."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import tensorscope as ts
from tests.checks.sketches import noise

SCORES = noise(6, 3, 5).log_softmax(-1)
TEXT = tensor([[1, 2, 3, 4], [1, 2, 2, 3], [4, 3, 0, 0]])


def test_the_sample_is_named_with_its_frames_and_labels():
    def loss(scores, text, samples):
        frames = samples // 4
        return nn.CTCLoss()(scores, text, frames, tensor([4, 4, 2]))

    [found] = ts.trace(loss, SCORES, TEXT, tensor([24, 16, 8])).findings.itertuples()
    assert (found.check, found.op) == ("nonfinite", "ctc_loss")
    assert "sample 1 has 4 frames for 4 labels, which need 5 with a blank between" in found.details
    assert "`frames` came from `floor_divide`" in found.cause
    assert "zero_infinity" not in found.hint


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((SCORES, tensor([1, 2, 3, 4, 1, 2]), (6, 2, 6), (1, 3, 2)), "sample 1 has 2 frames for 3"),
        ((SCORES[:, 0], TEXT[0], tensor(1), tensor(4)), "sample 0 has 1 frame for 4 labels"),
        ((SCORES, TEXT, [3, 6, 1], [4, 4, 2]), "The same goes for sample 2."),
        ((SCORES, TEXT, [2, 2, 1], [4, 4, 2]), "were swapped"),
    ],
)
def test_every_form_of_the_arguments(arguments, text):
    assert text in ts.trace(F.ctc_loss, *arguments).report()


def test_the_sample_is_the_first_whose_loss_torch_makes_infinite():
    rng, infinite = random.Random(0), 0
    for _ in range(25):
        text = tensor([[rng.randint(1, 2) for _ in range(4)] for _ in range(3)])
        frames, labels = ([rng.randint(*span) for _ in range(3)] for span in ((2, 6), (0, 4)))
        trace = ts.trace(F.ctc_loss, SCORES, text, frames, labels, reduction="none")
        expected = [f"sample {x} has" for x in trace.output.isinf().nonzero()[:1, 0].tolist()]
        assert len(trace.findings) == len(expected)
        assert all(x in trace.findings.details[0] for x in expected)
        infinite += len(expected)
    assert 5 < infinite < 22


def test_a_masked_label_is_not_blamed_on_the_lengths():
    def loss(scores):
        return F.ctc_loss(scores.index_fill(2, tensor(4), -torch.inf), TEXT, [6] * 3, [4, 4, 2])

    assert "masked" in ts.trace(loss, SCORES).findings.details[0]
