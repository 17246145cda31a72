"""An index past a table leads to the cache that it was counted from, not to a larger table."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.checks.sketches import verdicts

LOOKUPS = {
    "arange": lambda table, start, n: table(torch.arange(start, start + n)),
    "offset": lambda table, start, n: table((torch.arange(n) + start)[None]),
    "slice": lambda table, start, n: table.weight[start : start + n],
}


class Decoder(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.places, self.key = LOOKUPS[lookup], nn.Embedding(8, 4), nn.Linear(4, 4)

    def forward(self, x, past=None):
        start = 0 if past is None else past.shape[1]
        keys = self.key(x + self.lookup(self.places, start, x.shape[1]))
        return keys if past is None else torch.cat([past, keys], 1)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_cache_that_is_fed_the_same_tokens_again(lookup):
    model, x = Decoder(lookup), torch.ones(1, 5, 4)
    given, made = ts.trace(model, x, model(x)), ts.trace(lambda x: model(x, model(x)), x)
    assert given.findings.origin[0] == "input"
    assert made.steps.op[made.findings.cause_step[0]] == "linear"
    for trace in (given, made):
        assert len(verdicts(trace)) == 1
        assert trace.findings.cause[0].startswith(
            "The positions start at 5, the length of the cache"
        )
        assert "only the tokens that it does not hold" in trace.findings.hint[0]


def test_a_cache_that_a_layer_kept_from_an_earlier_prompt():
    class Stateful(Decoder):
        def forward(self, x):
            self.key.cache = super().forward(x, getattr(self.key, "cache", None))

    model, x = Stateful("arange"), torch.ones(1, 5, 4)
    model(x)
    assert "the length of the cache in the buffer `" in ts.trace(model, x).findings.cause[0]


def test_one_token_too_many_is_not_called_feeding_twice():
    found = ts.trace(Decoder("arange"), torch.ones(1, 1, 4), torch.ones(1, 8, 4)).findings
    assert "outgrown" in found.hint[0]


def test_an_offset_that_is_not_the_caches_length_does_not_blame_it():
    def forward(x, past):
        return nn.Embedding(8, 4)(torch.arange(x.shape[1]) + 6)

    found = ts.trace(forward, torch.ones(1, 6, 4), torch.ones(1, 3, 4)).findings
    assert found.cause[0].startswith("The 8 was computed at `add`")


@pytest.mark.parametrize(
    ("indices", "hint"),
    [
        ([3, 8, 1], "may count from 1"),
        ([3, 50256, 0], "another tokenizer"),
        (list(range(12)), "truncate"),
        ([1.0, 2.0], "`long()`"),
        ([0.25, 2.0], "holds fractions"),
    ],
)
def test_the_hint_doubts_the_indices_and_not_the_table(indices, hint):
    found = ts.trace(nn.Embedding(8, 4), torch.tensor(indices)).findings
    assert hint in found.hint[0]
    assert "num_embeddings" not in found.hint[0]
