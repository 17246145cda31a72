"""A position has its own token or none, whatever the model has done with its axes."""

import html
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.inspection.tensor_tokens import tensor_tokens
from tests.inspection.test_attention import IDS, WORDS, Attention, spelt

NONE = -1
LAST = torch.tensor([3, 1])


def written(target, source):
    target[:, 1:] = source[:, :-1]
    return target


def scaled_in_place(x):
    x[..., :2] *= 2
    return x


# Each moves whole positions, so that the same function of the ids says where the tokens went.
MOVES = {
    "slice": lambda x: x[:, 1:],
    "narrow": lambda x: x.narrow(1, 1, 2),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "rotate-and-stride": lambda x: torch.cat([x[:, 2:], x[:, :2]], 1)[:, ::3],
    "samples-joined": lambda x: torch.cat([x[1:], x[:1]]),
    "samples-flipped": lambda x: x.flip(0),
    "samples-listed": lambda x: x[[1, 0, 1]],
    "samples-selected": lambda x: x.index_select(0, torch.tensor([1, 1])),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 1),
    "listed": lambda x: x[:, [3, 1, 2, 0]],
    "gather": lambda x: x.gather(1, LAST[:, None, None].expand(2, 1, x.shape[2])),
    "last-of-each": lambda x: x[torch.arange(2), LAST][:, None],
    "masked": lambda x: x[IDS > 2][None],
    "packed": lambda x: x.flatten(0, 1)[None],
    "windows": lambda x: x.reshape(4, 2, -1),
    "viewed-for-transposed": lambda x: x.transpose(0, 1).reshape(2, 4, -1),
    "stack": lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "repeat": lambda x: x.repeat(1, 2, 1),
    "pad-and-crop": lambda x: F.pad(x, (0, 0, 1, -1), value=NONE),
    "prefix": lambda x: torch.cat([torch.full_like(x[:, :2], NONE), x], 1),
    "written": lambda x: written(torch.full_like(x, NONE), x),
    "written-over": lambda x: written(x.clone(), x),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_token_moves_with_its_position(move):
    view = ts.trace(Attention(before=move), IDS).attention(tokenizer=WORDS)
    rows = move(IDS[..., None])[..., 0].tolist()
    expected = [[str(n) if x == NONE else WORDS[x] for n, x in enumerate(row)] for row in rows]
    assert view.tokens == view.key_tokens == expected


KEEPING = {
    "first-added-to-all": lambda x: x[:, :1] + x,
    "mean-added-to-all": lambda x: x.mean(1, keepdim=True) * x,
    "token-shift": lambda x: x.roll(1, 1) * 0.5 + x * 0.5,
    "halves-swapped": lambda x: torch.cat([-x[..., 2:], x[..., :2]], -1),
    "pairs-swapped": lambda x: torch.stack([x[..., 1::2], x[..., ::2]], -1).flatten(2),
    "convolution": lambda x: F.conv1d(x.mT, torch.ones(4, 4, 3), padding=1).mT,
    "einsum": lambda x: torch.einsum("...td,de->...et", x, torch.ones(4, 4)).mT,
    "in-place": scaled_in_place,
}
MIXING = {
    "transposed": lambda x: x.mT,
    "mixer": lambda x: F.linear(x.mT, torch.ones(4, 4)).mT,
    "einsum-transposed": lambda x: torch.einsum("...td->...dt", x),
    "pooled": lambda x: x.mean(1, keepdim=True).expand_as(x),
    "pooled-stack": lambda x: torch.stack(x.unbind(1), 1).sum(1, keepdim=True),
    "sorted": lambda x: x.sort(1).values,
    "turned": lambda x: x.rot90(1, (1, 2)),
    "spectrum": lambda x: torch.fft.fft(x, dim=1).real,
}


@pytest.mark.parametrize("change", KEEPING.values(), ids=KEEPING)
def test_arithmetic_keeps_a_position(change):
    assert ts.trace(Attention(before=change), IDS).attention(tokenizer=WORDS).tokens == spelt(IDS)


@pytest.mark.parametrize("change", MIXING.values(), ids=MIXING)
def test_a_position_that_is_of_many_tokens_has_its_number(change):
    view = ts.trace(Attention(before=change), IDS).attention(tokenizer=WORDS)
    assert view.tokens == [list("0123")[: view.weights.shape[2]]] * 2


@pytest.mark.parametrize("ids", [IDS, IDS[:1, :1]], ids=["batch", "one-token"])
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.transpose(0, 1).flatten(0, 1),
        lambda x: torch.cat(x.unbind(1)),
        lambda x: x.flatten(0, 1),
    ],
)
def test_heads_go_with_their_sample_however_they_were_merged(layout, ids):
    def attend(*parts):
        q, k, v = map(layout, parts)
        return torch.einsum("...id,...jd->...ij", q, k).mul(2**-0.5).softmax(-1) @ v

    model = Attention()
    fused = ts.trace(model, ids).attention()
    model.attend = attend
    view = ts.trace(model, ids).attention(tokenizer=WORDS)
    torch.testing.assert_close(view.weights, fused.weights)
    assert view.tokens == view.key_tokens == spelt(ids)


class Translator(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.words, self.batch_first = nn.Embedding(8, 4), batch_first
        self.both = nn.Transformer(4, 2, 1, 2, 8, batch_first=batch_first)

    def forward(self, source, target, padding):
        pair = (self.words(x if self.batch_first else x.T) for x in (source, target))
        return self.both(*pair, src_key_padding_mask=padding, memory_key_padding_mask=padding)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_cross_attention_has_the_target_against_the_source(batch_first):
    trace = ts.trace(Translator(batch_first).eval(), IDS, IDS.flip(0, 1), IDS == 0)
    cross = trace.attention("*.1.multihead_attn", tokenizer=WORDS)
    assert (cross.tokens, cross.key_tokens) == (spelt(IDS.flip(0, 1)), spelt(IDS))
    assert trace.attention("*.decoder.*.1.self_attn", tokenizer=WORDS).key_tokens == cross.tokens
    assert trace.attention("*.encoder", tokenizer=WORDS).key_tokens == spelt(IDS)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 3}])
def test_a_cache_that_is_written_to_or_reordered_keeps_its_tokens(options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    scope = ts.load(transformers.LlamaForCausalLM(config).eval())
    with scope.record() as trace:
        scope.model.generate(IDS[:1], max_new_tokens=4, min_new_tokens=4, **options)
    last = trace.attention()
    for keys, query, weights in zip(last.key_tokens, last.tokens, last.weights, strict=True):
        ids = torch.tensor([list(map(int, keys[:7]))])
        assert keys[6:7] == query
        torch.testing.assert_close(weights[..., :7], scope.run(ids).attention().weights[0, :, -1:])


SCORES = {
    "product": lambda q, k: q @ k.mT / 2 + torch.zeros(1, 1),
    "keys-first": lambda q, k: (k @ q.mT).transpose(1, 2),
    "einsum": lambda q, k: torch.einsum("bkd,bqd->bqk", k, q),
    "with-a-bias": lambda q, k: torch.baddbmm(torch.zeros(2, 1, 1), q, k.mT),
    "with-heads": lambda q, k: torch.bmm(q, k.mT).view(2, 1, 1, 1).float(),
}


def one_query_and_key(scores, without=None):
    words = nn.Embedding(8, 4)

    def attend(ids):
        x = words(ids)
        q, k = (torch.ones(2, 1, 4) if n == without else x[:, n : n + 1] for n in range(2))
        return scores(q, k).softmax(-1) @ k.relu()

    view = ts.trace(attend, IDS).attention(tokenizer=WORDS)
    return [view.tokens, view.key_tokens]


@pytest.mark.parametrize("without", [None, 0, 1])
@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
def test_one_query_and_one_key_do_not_take_each_others_token(scores, without):
    expected = [[["0"]] * 2 if n == without else spelt(IDS[:, n : n + 1]) for n in range(2)]
    assert one_query_and_key(scores, without) == expected


def test_one_query_and_one_key_that_are_added_cannot_be_told_apart():
    assert one_query_and_key(lambda q, k: (q + k).tanh().sum(-1, True)) == [[["0"]] * 2] * 2


def test_a_map_that_is_zoomed_to_one_cell_has_its_row_s_and_its_column_s_token():
    run = run_of(ts.trace(Attention(lambda q, k, v: q @ k.mT), IDS))
    tokens = tensor_tokens(run.replayer, run.record.steps[-1].outputs[0], list)
    cell = [range(1), range(1), range(1, 2), range(3, 4)]
    assert (tokens.along(2, cell), tokens.along(3, cell)) == ([IDS[0, 1]], [IDS[0, 3]])


def test_segments_are_no_tokens():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 8}
    model = transformers.BertModel(transformers.BertConfig(num_attention_heads=1, **sizes))
    trace = ts.trace(model, inputs_embeds=torch.randn(2, 4, 4), token_type_ids=IDS % 2)
    assert trace.attention(tokenizer=WORDS).tokens == [list("0123")] * 2


def test_a_hook_that_steers_a_position_leaves_its_token():
    scope = ts.load(Attention())
    scope.hook("words", lambda name, tensor, layer: tensor + 1)
    assert scope.run(IDS).attention(tokenizer=WORDS).tokens == spelt(IDS)


def labels(view, side):
    found = re.search(f'"ts-tokens ts-{side}">(.*?)</div>', view._repr_html_())
    return [
        html.unescape(x) for x in re.findall('title="[^"]*">([^<]*)', found[1] if found else "")
    ]


def test_a_steps_view_has_tokens_on_its_axes_and_at_its_largest_element():
    trace = ts.trace(Attention(lambda q, k, v: q @ k.mT), IDS.flip(0))
    words, scores = spelt(IDS.flip(0)), trace.show(-1, tokenizer=WORDS)
    sample, head, query, key = map(
        int, torch.unravel_index(trace.output.abs().argmax(), (2, 2, 4, 4))
    )
    tokens = html.escape(", ".join(repr(words[sample][x]) for x in dict.fromkeys((query, key))))
    assert f"<td>{[sample, head, query, key]}</td><td>{tokens}</td>" in scores._repr_html_()
    assert labels(scores, "rows") == labels(scores, "columns") == words[0]
    assert [x.get_text() for x in scores.figure().axes[1].get_xticklabels()] == words[0]
    flat = trace.show(trace.steps.query("module == 'qkv'").index[0], tokenizer=WORDS)
    assert (labels(flat, "rows"), labels(flat, "columns")) == (words[0] + words[1], [])
    assert "token<" not in trace.show(1)._repr_html_()  # the positions' embedding


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_an_onnx_file_has_the_weights_and_tokens_of_its_model(tmp_path):
    model = Attention().eval()
    torch.onnx.export(model, (IDS,), tmp_path / "model.onnx", dynamo=False)
    view = ts.load(tmp_path / "model.onnx").run(IDS).attention(tokenizer=WORDS)
    torch.testing.assert_close(view.weights, ts.trace(model, IDS).attention().weights)
    assert view.tokens == view.key_tokens == spelt(IDS)
