import math
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import tensorscope as ts

WORDS = ["<b>", "a", "b", "c", "d", "e", "f", "g"]
IDS = torch.tensor([[1, 2, 3, 4], [7, 6, 5, 0]])


def spelt(ids):
    return [[WORDS[x] for x in row] for row in ids.tolist()]


class Attention(nn.Module):
    """Its width is the length of `IDS`, so no size tells the axes apart."""

    def __init__(self, attend=F.scaled_dot_product_attention, before=lambda x: x):
        super().__init__()
        self.words, self.places = nn.Embedding(8, 4), nn.Embedding(64, 4)
        self.qkv, self.attend, self.before = nn.Linear(4, 12), attend, before

    def forward(self, ids):
        x = self.before(self.places(torch.arange(ids.shape[1])) + self.words(ids))
        parts = self.qkv(x.reshape(-1, 4)).view(len(x), -1, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return self.attend(*parts)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 3.0},
        {"attn_mask": torch.tensor([[True] * 5, [False] * 5, [True, False] * 2 + [True]])},
        {"attn_mask": torch.linspace(-3, 3, 60).view(4, 3, 5)},
        {"attn_mask": causal_lower_right(3, 5)},
        {"enable_gqa": True},
    ],
    ids=lambda x: "-".join(x) or "plain",
)
def test_fused_weights_are_those_that_torch_applies(options):
    heads = 2 if "enable_gqa" in options else 4
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, heads, 5, 8), torch.randn(2, heads, 5, 8)
    view = ts.trace(F.scaled_dot_product_attention, q, k, v, **options).attention()
    applied = F.scaled_dot_product_attention(q, k, torch.eye(5).expand(2, heads, 5, 5), **options)
    torch.testing.assert_close(view.weights, applied)
    assert view.tokens == [["0", "1", "2"]] * 2


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("grad", [False, True], ids=["fast-path", "with-gradients"])
def test_the_weights_of_torchs_own_layers(norm_first, grad):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    given = layer.norm1(x) if norm_first else x
    _, expected = layer.self_attn(given, given, given, padding, average_attn_weights=False)
    with torch.set_grad_enabled(grad):
        whole = ts.trace(layer, x, src_key_padding_mask=padding)
        alone = ts.trace(layer.self_attn, given, given, given, padding, need_weights=False)
    torch.testing.assert_close(whole.attention("self_attn").weights, expected)
    torch.testing.assert_close(alone.attention().weights, expected)


def merged_heads(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(F.dropout((q @ k.mT / math.sqrt(2)).softmax(-1), 0.5), v)


def test_attention_that_is_written_out_equals_the_fused():
    model = Attention()
    fused = ts.trace(model, IDS).attention(tokenizer=WORDS)
    model.attend = merged_heads
    written = ts.trace(model, IDS).attention(tokenizer=WORDS)
    torch.testing.assert_close(written.weights, fused.weights)
    assert written.tokens == written.key_tokens == fused.tokens == spelt(IDS)


def test_cached_keys_have_the_tokens_of_earlier_calls():
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=16)
    scope = ts.load(transformers.GPT2LMHeadModel(config).eval())
    with scope.record() as trace:
        ids = scope.model.generate(IDS, attention_mask=IDS >= 0, max_new_tokens=3)
    last = trace.attention(tokenizer=WORDS)
    assert (last.key_tokens, last.tokens) == (spelt(ids[:, :-1]), spelt(ids[:, -2:-1]))
    whole = scope.run(ids[:, :-1]).attention()
    torch.testing.assert_close(last.weights, whole.weights[:, :, -1:])
    assert whole.tokens == [list(map(str, row)) for row in ids[:, :-1].tolist()]
    assert trace.attention(call=0).weights.shape == (2, 2, 4, 4)


@pytest.mark.parametrize(
    ("name", "pattern", "word"),
    [
        ("distilbert/distilgpt2", "*.h.3.attn", " cat"),
        ("sentence-transformers/all-MiniLM-L6-v2", "*.layer.3.attention", "cat"),
    ],
)
def test_a_pretrained_model_has_its_eager_weights_and_its_tokens(name, pattern, word):
    scope, texts = ts.load(f"hf:{name}"), ["The cat sat on the mat", "No cat"]
    view = scope.run(texts).attention(pattern)
    scope.model.set_attn_implementation("eager")
    eager = scope.run(texts, output_attentions=True)
    torch.testing.assert_close(view.weights, eager.output.attentions[3], atol=1e-5, rtol=1e-4)
    assert torch.equal(eager.attention(pattern).weights, eager.output.attentions[3])
    assert all(word in row for row in view.tokens)
    assert view.tokens == eager.attention(pattern).key_tokens


def test_a_pattern_must_fit_one_attention():
    layers = [nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)]
    trace = ts.trace(nn.Sequential(*layers), torch.randn(3, 2, 8))
    for pattern, message in {
        "*": "Choose one of '0.self_attn' or '1.self_attn'",
        "0.linear1": "has no attention. It is in '0.self_attn' and",
        "*.self_atn": "No module that ran matches.*Did you mean",
    }.items():
        with pytest.raises(ts.UsageError, match=message):
            trace.attention(pattern)
    with pytest.raises(ts.UsageError, match="no call 1"):
        trace.attention("1", call=1)
    with pytest.raises(ts.UsageError, match="no head 2"):
        trace.attention("1").plot(head=2)
    with pytest.raises(ts.UsageError, match="No attention ran"):
        ts.trace(nn.Sequential(nn.Softmax(-1), nn.Linear(2, 2)), torch.ones(2, 2)).attention()


def test_tokens_stay_text_and_a_long_sequence_stays_small():
    view = ts.trace(Attention(), IDS).attention(tokenizer=WORDS)
    assert "&lt;b&gt;" in view.show(sample=1)._repr_html_()
    assert "<b>" not in view.show(sample=1)._repr_html_() + view.plot(sample=1).to_json()
    q = torch.randn(1, 12, 600, 4)
    page = ts.trace(F.scaled_dot_product_attention, q, q, q).attention()._repr_html_()
    assert len(re.findall("<img", page)) == 24
    assert len(page) < 1_000_000


def test_autocast_rounds_the_arguments_and_not_the_weights():
    q, k = torch.randn(2, 1, 2, 5, 8) * 3
    with torch.autocast("cpu"):
        trace = ts.trace(F.scaled_dot_product_attention, q, k, k)
    scores = q.bfloat16().float() @ k.bfloat16().float().mT / math.sqrt(8)
    torch.testing.assert_close(trace.attention().weights, scores.softmax(-1))
    layer = nn.MultiheadAttention(8, 2)
    with torch.autocast("cpu"):
        trace = ts.trace(layer, *[q[0].bfloat16()] * 3, average_attn_weights=False)
    assert torch.equal(trace.attention().weights, trace.output[1].float())
