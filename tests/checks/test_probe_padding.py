"""`scope.probe` blames the first step by which a sample's result depends on its padding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.architectures.catalog import build
from tests.checks.sketches import Net, gaps, noise, verdicts

RIGHT = torch.arange(7) < torch.tensor([[4], [7], [5]])
LEFT = RIGHT.flip(1)
IDS = torch.arange(21).view(3, 7) % 9 + 1
X = noise(3, 7, 4)
SDPA, MHA = "scaled_dot_product_attention", "multi_head_attention_forward"


with torch.random.fork_rng():
    torch.manual_seed(0)
    PARTS = {
        "fc": nn.Linear(4, 4),
        "embed": nn.Embedding(10, 4),
        "padded": nn.Embedding(10, 4, padding_idx=0),
        "gru": nn.GRU(4, 4, batch_first=True),
        "conv": nn.Conv1d(4, 4, 3, padding=1),
        "strided": nn.Conv1d(4, 4, 2, stride=2),
        "layer": nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        "flat": nn.Linear(28, 2),
    }
TURNS = torch.outer(torch.arange(9.0), torch.tensor([1.0, 0.3]))


def probed(body, x=X, mask=RIGHT, dtype=torch.float32, name="mask", **more):
    x = x.to(dtype) if x.is_floating_point() else x * mask
    used = {k: copy.deepcopy(part) for k, part in PARTS.items() if k in body.__code__.co_names}
    net = Net(lambda m, x, **given: body(m, x, *given.values()), turns=TURNS, **used)
    scope = ts.load(net.eval().to(dtype), stats=False)
    trace = scope.probe(x, kwargs={name: mask, **more}, batch_axis=None)
    assert trace.error is None
    return trace


def mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask[:, None])


def rotated(m, x):
    turns = m.turns[: x.shape[1]]
    a, b = x.chunk(2, -1)
    return torch.cat([a * turns.cos() - b * turns.sin(), a * turns.sin() + b * turns.cos()], -1)


def rotary(m, x, mask):
    keys = rotated(m, x)
    return F.scaled_dot_product_attention(keys, keys, x, None if mask is None else mask[:, None])


def packed(m, x, mask):
    lengths = mask.sum(1)
    return m.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]


def with_summary_token(m, x, mask):
    x = torch.cat([x.new_ones(len(x), 1, 4), x], 1)
    return attend(x, F.pad(mask, (1, 0), value=True))


CASES = {
    "mean": (lambda m, x, k: m.fc(x).mean(1), RIGHT, "mean"),
    "divided by the length": (lambda m, x, k: (x * k[..., None]).sum(1) / k.shape[1], RIGHT, "div"),
    "last position": (lambda m, x, k: m.fc(m.gru(x)[0][:, -1]), RIGHT, "getitem"),
    "by the count": (lambda m, x, k: x[torch.arange(len(x)), k.sum(1) - 1], LEFT, "getitem"),
    "recurrent": (lambda m, x, k: m.gru(x)[0], LEFT, "gru"),
    "mask not passed": (lambda m, x, k: mean(m.layer(x), k), RIGHT, MHA),
    "mask on the queries": (
        lambda m, x, k: (x @ x.mT).masked_fill(~k[..., None], -1e9).softmax(-1), RIGHT, "softmax"),
    "convolution": (lambda m, x, k: m.conv(x.mT).mT, RIGHT, "conv1d"),
    "strided": (lambda m, x, k: m.fc(m.strided(x.mT).softmax(2).mT), RIGHT, "softmax"),
    "shifted positions": (lambda m, x, k: x + m.embed(torch.arange(x.shape[1])), LEFT, "embedding"),
    "shifted table": (lambda m, x, k: x[..., :2] + m.turns[: x.shape[1]], LEFT, "getitem"),
    "rotary with no mask": (lambda m, x, k: rotary(m, rotary(m, x, k), None), LEFT, SDPA),
    "in train mode": (lambda m, x, k: m.layer.train()(x, None, ~k).mean(1), RIGHT, "mean"),
    "results at the padding": (lambda m, x, k: (attend(x, k), m.gru(x)[0]), RIGHT, None),
    "merged with the batch": (lambda m, x, k: m.fc(attend(x, k).flatten(0, 1)), LEFT, None),
    "dropout": (lambda m, x, k: m.layer.train()(x, src_key_padding_mask=~k), LEFT, None),
    "rotary": (rotary, LEFT, None),
    "packed": (packed, RIGHT, None),
    "tokens after it": (lambda m, x, k: torch.cat([x, m.fc(x[:, :2])], 1), RIGHT, None),
    "a summary token": (with_summary_token, LEFT, None),
    "downsampled": (lambda m, x, k: m.strided(x.mT), RIGHT, None),
    "a statistic": (lambda m, x, k: (m.fc(x), x.mean()), RIGHT, None),
    "an index": (lambda m, x, k: x[..., 0].masked_fill(~k, -9).argmax(1), LEFT, None),
    "positions handed back": (lambda m, x, k: (m.fc(x), torch.arange(x.shape[1])), LEFT, None),
}  # fmt: skip


def leaks(trace):
    return [x.removeprefix("padding-leak ") for x in verdicts(trace) if "repeatable" not in x]


@pytest.mark.parametrize("name", CASES)
def test_the_first_step_is_named(name):
    body, mask, op = CASES[name]
    trace = probed(body, mask=mask)
    assert (leaks(trace), gaps(trace)) == ([op] if op else [], [])
    assert "Probed for determinism and padding leaks by `mask`." in trace.notes


@pytest.mark.parametrize("name", ["rotary", "rotary with no mask"])
def test_rounding_is_no_leak(name):
    body, mask, op = CASES[name]
    assert leaks(probed(body, X * 3, mask, torch.bfloat16)) == ([op] if op else [])


def test_a_leak_as_small_as_rounding_is_found():
    trace = probed(lambda m, x, k: x + 0.01 * x.mean(1, keepdim=True), dtype=torch.bfloat16)
    assert leaks(trace) == ["mean"]


def test_a_model_that_cannot_run_in_float64():
    def single(x):
        assert x.dtype is not torch.float64
        return x

    assert leaks(probed(lambda m, x, k: single(x).mean(1))) == ["mean"]
    assert leaks(probed(lambda m, x, k: single(rotary(m, x, k)), X, LEFT, torch.bfloat16)) == []


ADDITIVE = torch.zeros(3, 7).masked_fill(~RIGHT, -torch.inf)
SPELLINGS = {
    "attention_mask": (RIGHT.long(), lambda k: k == 1),
    "src_key_padding_mask": (~RIGHT, lambda k: ~k),
    "pad_mask": (RIGHT[..., None].float(), lambda k: k[..., 0] == 1),
    "mask": (~LEFT, lambda k: ~k),
    "attn_mask": (ADDITIVE[:, None, None], lambda k: k[:, 0, 0] == 0),
    "src_mask": ((RIGHT[:, None] & torch.ones(7, 7).bool().tril())[:, None], lambda k: k[:, 0, -1]),
    "masks": (~RIGHT & (torch.arange(7) > 2) | (torch.arange(7) > 5), lambda k: ~k),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_way_to_write_a_mask(name):
    mask, real = SPELLINGS[name]
    trace = probed(lambda m, x, k: mean(x, real(k)), mask=mask, name=name)
    assert (leaks(trace), gaps(trace)) == ([], [])
    assert trace.notes == [f"Probed for determinism and padding leaks by `{name}`."]


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("loss_mask", RIGHT),
        ("mask", noise(3, 7) > 0),
        ("mask", torch.zeros(3, 7)),
        ("mask", torch.ones(7, 7).tril()),
    ],
)
def test_another_kind_of_mask_is_not_padding(name, mask):
    trace = probed(lambda m, x, k: x.mean(1), noise(len(mask), 7, 4), mask, name=name)
    assert (leaks(trace), trace.notes) == ([], ["Probed for determinism."])


def mixed(x):
    return x - x.mean(1, keepdim=True)


SUFFIX = torch.arange(7) < torch.tensor([[4], [3], [5]])  # no sample is whole
NO_PADDING = {
    "segment ids": (lambda m, x, k: mixed(x + m.embed(k.long())), RIGHT),
    "a feature": (lambda m, x, k: mixed(torch.cat([x[..., 1:], k[..., None]], -1)), RIGHT),
    "a learned token": (lambda m, x, k: mixed(x.where(k[..., None], m.fc.bias)), RIGHT),
    "two branches": (lambda m, x, k: mixed(x.where(k[..., None], m.fc(x))), RIGHT),
    "a blend": (lambda m, x, k: mixed(x * k[..., None] + m.fc(x) * ~k[..., None]), RIGHT),
    "what to forecast": (lambda m, x, k: mixed(x * k[..., None]), SUFFIX),
    "a loss's weights": (lambda m, x, k: (mixed(x)[..., 0] * k).sum() / k.sum(), SUFFIX),
}


@pytest.mark.parametrize("name", NO_PADDING)
def test_a_mask_that_may_mark_something_else_is_a_gap(name):
    body, mask = NO_PADDING[name]
    trace = probed(body, mask=mask)
    assert leaks(trace) == []
    assert "`mask` marks, which may be no padding" in gaps(trace)[0]


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, k: x.where(k[..., None], torch.zeros_like(x)).mean(1),
        lambda m, x, k: (x * k[..., None] + m.fc(x) * k[..., None].float()).mean(1),
    ],
    ids=["zeros", "a residual"],
)
def test_to_blank_the_padding_is_no_choice_between_tensors(body):
    assert leaks(probed(body, mask=RIGHT))


def test_a_name_settles_it():
    assert leaks(probed(NO_PADDING["what to forecast"][0], X, SUFFIX, name="pad_mask"))


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda m, x, k: x.mean(1), X),
        (lambda m, x, k: attend(x, k).mean(1), X),
        (lambda m, x, k: mean(mixed(x), k), X),
        (lambda m, x, k: mixed(x * k[..., None]), X * SUFFIX[..., None]),
        (lambda m, x, k: mixed(x + m.embed(k.cumsum(1))), X),
    ],
    ids=["unused", "in attention", "for lengths", "with a filler", "for positions"],
)
def test_padding_in_every_sample_is_known_by_its_use(body, x):
    assert leaks(probed(body, x, SUFFIX))


def test_a_target_as_long_as_its_source():
    torch.manual_seed(0)
    net, target = nn.Transformer(4, 2, 1, 1, 8).eval(), noise(7, 3, 4)
    masks = {"src_key_padding_mask": ~RIGHT, "memory_key_padding_mask": ~RIGHT}
    trace = ts.load(net).probe(X.transpose(0, 1), target, kwargs=masks, batch_axis=1)
    assert (leaks(trace), gaps(trace)) == ([], [])
    del masks["memory_key_padding_mask"]
    found = ts.load(net).probe(X.transpose(0, 1), target, kwargs=masks, batch_axis=1).findings
    assert list(found.module) == ["decoder.layers.0.multihead_attn"]


def test_a_model_may_know_the_padding_by_its_id():
    assert leaks(probed(lambda m, ids, k: mean(m.embed(ids), ids != 0), IDS)) == []
    assert leaks(probed(lambda m, ids, k: m.padded(ids).sum(1), IDS)) == []
    assert leaks(probed(lambda m, ids, k: m.padded(ids).mean(1), IDS)) == ["mean"]


def test_a_loss_must_leave_the_padding_out():
    def loss(m, ids, mask, labels):
        return F.cross_entropy(m.embed(ids)[:, :-1].mT, labels[:, 1:])

    labels = IDS % 4
    assert leaks(probed(loss, IDS, LEFT, labels=labels.where(LEFT, -100))) == []
    assert leaks(probed(loss, IDS, RIGHT, labels=labels)) == ["cross_entropy"]


def test_only_the_content_is_changed_for_a_model_of_one_length():
    trace = probed(lambda m, x, k: m.flat((x * k[..., None]).flatten(1)))
    assert leaks(trace) == []
    assert "could not change the amount of padding: the model raised" in gaps(trace)[0]
    assert leaks(probed(lambda m, x, k: m.flat(m.fc(x).flatten(1)))) == ["linear"]


def test_a_mask_with_no_padding():
    whole = torch.ones(3, 7, dtype=torch.bool)
    assert leaks(probed(lambda m, x, k: x.mean(1), mask=whole, name="attention_mask")) == ["mean"]
    trace = probed(lambda m, x, k: attend(x, k)[:, -1], mask=whole)
    assert (leaks(trace), gaps(trace)) == ([], [])
    trace = probed(lambda m, ids, k: attend(m.embed(ids), ids != 0), IDS, whole)
    assert "`mask` marks no padding" in gaps(trace)[0]


def test_a_random_output_is_a_gap():
    trace = probed(lambda m, x, k: x * torch.bernoulli(torch.full_like(x, 0.5)), mask=LEFT)
    assert leaks(trace) == []
    assert "the output is random" in gaps(trace)[0]


def test_left_padding_shifts_the_positions_of_gpt2():
    net, batch = build("GPT2LMHeadModel")
    scope = ts.load(net.eval(), stats=False)
    trace = scope.probe(kwargs=batch, batch_axis=None)
    (found,) = trace.findings.itertuples()
    assert (found.check, found.module) == ("padding-leak", "transformer.wpe")
    assert "`position_ids`" in found.hint
    assert "3 padded positions on the left" in found.details
    assert trace.lineage(0).op.iloc[0] == "arange"
    assert "cache mismatches" in trace.notes[-1]


@pytest.mark.parametrize("mask", [RIGHT, RIGHT[[1, 2, 0]]])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_sample_that_gets_anothers_mask(is_right, mask):
    def body(m, x, mask):
        keys = ~mask[:, None].expand(-1, x.shape[1], -1)
        by_head = keys.repeat_interleave(2, 0) if is_right else keys.repeat(2, 1, 1)
        return m.layer.self_attn(x, x + 1, x + 1, attn_mask=by_head)[0]

    assert verdicts(probed(body, mask=mask)) == ([] if is_right else [f"padding-leak {MHA}"])
