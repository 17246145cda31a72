"""Two sides that work on other batches or stretches of a sequence: padding, caches and loops."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import tensorscope as ts
from tests.comparison.models import blamed, changed, headline

ALONE = torch.tensor([[5, 6, 7]])
BATCH = torch.tensor([[1, 2, 3, 4, 5], [0, 0, 5, 6, 7]])
MASK = (BATCH > 0).long()
PLACES = (MASK.cumsum(-1) - 1).clamp(min=0)


@pytest.fixture(scope="module")
def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 20, "initializer_range": 0.2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def padded(model, **keywords):
    return ts.compare(lambda: model(ALONE).logits, lambda: model(BATCH, **keywords).logits[1:, 2:])


def test_correct_padding_agrees_inside_too(gpt2):
    diff = padded(gpt2, attention_mask=MASK, position_ids=PLACES)
    assert (headline(diff), set(diff.table.status)) == ("they agree", {"ok"})
    assert "transformer.h.0.mlp" in {x.removeprefix("model.") for x in diff.table.module}
    assert diff.notes == [
        "Where sizes differ, only what both have was compared, as in 1 of the candidate's 2 "
        "samples (from index 1) and 3 of the candidate's 5 positions (from index 2)."
    ]


def test_positions_that_count_the_padding(gpt2):
    diff = padded(gpt2, attention_mask=MASK)
    assert [x.rpartition(".")[2] for x in blamed(diff)] == ["wpe"]
    assert "gets [0, 1, 2] in the reference, and [2, 3, 4]" in diff.first.cause


def test_padding_that_is_not_masked(gpt2):
    assert padded(gpt2, position_ids=PLACES).first.module.endswith("h.0.attn")


def test_generation_with_and_without_a_cache(gpt2):
    def generate(cache):
        return lambda x: gpt2.generate(x, max_new_tokens=2, use_cache=cache, pad_token_id=0)

    assert headline(ts.compare(generate(False), generate(True), ALONE)) == "they agree"


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(9, 8), nn.Embedding(9, 8)
        self.attend, self.head = Attend(), nn.Linear(8, 9)

    def forward(self, ids, start, cache):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]) + start)
        return self.head(self.attend(x, cache))


class Attend(nn.Module):
    def forward(self, x, cache):
        cache.append(x)
        keys = torch.cat(cache, 1)
        return F.scaled_dot_product_attention(x, keys, keys, is_causal=x.shape[1] > 1, scale=0.1)


@pytest.mark.parametrize(
    ("start", "kept", "module"),
    [(lambda i: i, 9, None), (lambda i: min(i, 4), 9, "places"), (lambda i: i, 2, "attend")],
)
def test_decoding_token_by_token_against_one_pass(start, kept, module):
    model = Decoder().eval()

    def stepwise(ids):
        cache = []
        logits = [model(ids[:, :3], 0, cache)]
        for i in range(3, ids.shape[1]):
            del cache[:-kept]
            logits.append(model(ids[:, i : i + 1], start(i), cache))
        return torch.cat(logits, 1)

    sides = (lambda ids: model(ids, 0, [])), stepwise
    for each in (sides, sides[::-1]):
        first = ts.compare(*each, torch.tensor([[3, 1, 4, 8, 5, 2, 6]])).first
        assert (first and first.module.rpartition(".")[2]) == module


def test_a_sample_alone_against_its_batch():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
    sides, x = (lambda x: model(x[2:5]), lambda x: model(x)[2:5]), torch.randn(7, 8)
    assert ts.compare(*sides, x).first.op == "batch_norm"
    model.eval()
    ts.compare(*sides, x).assert_close()


def test_a_layer_that_makes_another_size_is_still_named():
    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool1d(1))
    first = ts.compare(model, changed(model, "0", padding=(0,)), torch.randn(1, 2, 9)).first
    assert first.module == "0"
    assert "The shape is (1, 2, 9) in the reference" in first.cause


def test_padding_on_the_left_against_padding_on_the_right(gpt2):
    right = torch.tensor([[1, 2, 3, 4, 5], [5, 6, 7, 0, 0]])

    def compared(**keywords):
        return ts.compare(
            lambda: gpt2(right, attention_mask=(right > 0).long()).logits[[0, 1], [4, 2]],
            lambda: gpt2(BATCH, attention_mask=MASK, **keywords).logits[:, -1],
        )

    assert headline(compared(position_ids=PLACES)) == "they agree"
    assert [x.rpartition(".")[2] for x in blamed(compared())] == ["wpe"]


def test_a_shift_of_rotary_positions_is_not_blamed_for_a_missing_mask():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 9, "initializer_range": 0.2}
    config = hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    assert padded(hf.LlamaForCausalLM(config).eval()).first.module.endswith("0.self_attn")


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_recurrent_layer_over_padding(both_ways, x):
    lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=both_ways)
    diff = ts.compare(
        lambda x: lstm(x)[0] * 2, lambda x: lstm(F.pad(x, (0, 0, 0, 3)))[0][:, :5] * 2, x
    )
    assert (diff.first and diff.first.op) == ("lstm" if both_ways else None)
