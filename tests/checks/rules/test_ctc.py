import torch
import torch.nn.functional as F

import tensorscope as ts
from tests.checks.rules.layer_cases import near, rarely
from tests.checks.rules.oracle import agree


def test_ctc_loss_agrees_with_torch():
    def draw(rng):
        batch = rng.randint(1, 3)
        shape = rarely(rng, (5, batch, 4), (5, 4), (batch, 5, 4), (0, batch, 4))
        scores = near(rng, *shape, dtypes=(torch.float64, torch.float16, torch.int64))
        frames, labels = (
            [rarely(rng, rng.randint(0, most), -1, most + 1) for _ in range(rarely(rng, batch, 2))]
            for most in (5, 3)
        )
        size = (batch, 3) if rng.random() < 0.6 else (max(sum(labels), 0),)
        # Label 0 is within any number of classes. Torch reads past the scores for one that is not.
        targets = near(rng, *size, dtype=torch.int64, dtypes=(torch.int32, torch.float32)) * 0
        if rng.random() < 0.6:
            frames = torch.tensor(
                frames, dtype=rarely(rng, torch.int64, torch.int16, torch.float32)
            )
            labels = rarely(rng, torch.tensor(labels), labels)
        return F.ctc_loss, [scores, targets, frames, labels], {"blank": rarely(rng, 0, -1, 3, 4)}

    agree(draw, 600)


def test_batch_first_scores_are_told_to_put_time_first():
    lengths = torch.full((2,), 3)
    found = ts.check(F.ctc_loss, torch.ones(2, 7, 4), torch.ones(2, 3).long(), lengths, lengths)
    assert list(found.hint.str.contains("time first")) == [True]


def test_lengths_from_before_a_stride_lead_to_that_stride():
    def loss(audio, text, lengths):
        scores = F.max_pool1d(audio, 2).permute(2, 0, 1).log_softmax(-1)
        return F.ctc_loss(scores, text, lengths, torch.tensor([2, 2]))

    trace = ts.trace(loss, torch.ones(2, 4, 12), torch.ones(2, 2).long(), torch.tensor([5, 12]))
    [found] = trace.findings.itertuples()
    assert found.details.startswith("Sample 1 is said to have 12 frames, but `scores` is (6, 2, 4)")
    assert found.cause.startswith("The size went from 12 to 6 at `max_pool1d")
