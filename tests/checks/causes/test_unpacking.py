"""A non-tensor is followed to the unpacking that made it, or to the one that is missing."""

from collections import UserDict

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.checks.sketches import verdicts

IDS = torch.tensor([[1, 2, 3]])


class Encoding(UserDict):
    """Like a tokenizer's result, it raises from methods of its own."""

    def __getattr__(self, name):
        try:
            return self.data[name]
        except KeyError:
            raise AttributeError from None


class Encoder(nn.Module):
    def __init__(self, first=lambda ids: ids):
        super().__init__()
        self.first, self.table = first, nn.Embedding(5, 2)

    def forward(self, input_ids, attention_mask=None):
        hidden = self.table(self.first(input_ids))
        return {"hidden": hidden, "pooled": hidden[:, 0]}


BATCH = {"input_ids": IDS, "attention_mask": IDS > 0}


@pytest.mark.parametrize("kind", [dict, Encoding])
@pytest.mark.parametrize(
    "model",
    [
        Encoder(),
        Encoder(lambda ids: ids.view(-1, ids.size(-1))),
        Encoder(lambda ids: ids[:, :2]),
        lambda input_ids, attention_mask: input_ids,
    ],
)
def test_a_batch_passed_whole_is_told_to_unpack(model, kind):
    def encode(tokens):
        return model(tokens)

    traces = {"batch": ts.trace(model, kind(BATCH))}
    if isinstance(model, nn.Module):
        traces["tokens"] = ts.trace(encode, kind(BATCH))
    for name, trace in traces.items():
        assert verdicts(trace)[0].startswith("not-a-tensor")
        assert trace.findings.hint[0].endswith(f"pass `**{name}`.")


def test_a_batch_whose_keys_are_no_arguments_is_told_to_pick_one():
    hint = ts.trace(nn.Sequential(nn.Embedding(5, 2)), Encoding(BATCH)).findings.hint[0]
    assert "by the key 'input_ids'" in hint


def head(features):
    return torch.tanh(features)


def into_a_layer(ids):
    _, pooled = Encoder()(ids)
    return nn.Dropout()(pooled)


def into_a_helper(ids):
    hidden, *_ = Encoder()(ids)
    return head(hidden)


def in_a_loop(ids):
    for inputs, _ in [BATCH]:
        inputs.to(ids.device)


def starred(ids):
    return Encoder()(*BATCH)


def left_out(ids):
    loss, logits = (lambda: (None, ids))()
    return logits + loss


def a_file_name(ids):
    sample = ("cat", ids)
    image, _ = sample
    return head(image)


@pytest.mark.parametrize(
    ("function", "cause", "hint"),
    [
        (into_a_layer, "`pooled` was unpacked from `Encoder()(ids)` at", "gives its keys"),
        (into_a_helper, "`hidden` was unpacked from", "gives its keys"),
        (in_a_loop, "`inputs` was unpacked from an item of `[BATCH]`", "gives its keys"),
        (starred, "`*BATCH` unpacked the keys", "`**BATCH`"),
        (left_out, "`loss` was unpacked from", ""),
        (a_file_name, "`image` was unpacked from `sample`", ""),
    ],
)
def test_the_unpacking_is_the_cause(function, cause, hint):
    trace = ts.trace(function, IDS)
    [found] = trace.findings.itertuples()
    assert found.check == "not-a-tensor"
    assert found.cause.startswith(cause)
    assert hint in found.hint
    assert bool(hint) == bool(found.hint)
    assert trace.lineage(0).line.iloc[0] == function.__code__.co_firstlineno + (
        2 if function is a_file_name else 1
    )


def test_a_list_of_samples_is_not_told_to_take_the_first():
    hint = ts.trace(nn.Linear(3, 2), [torch.ones(3), torch.ones(3)]).findings.hint[0]
    assert "`torch.stack`" in hint


def moved_in_a_loop(batch):
    for x in batch:
        x.to("cpu")


@pytest.mark.parametrize("model", [moved_in_a_loop, lambda batch: tuple(x.cpu() for x in batch)])
def test_a_loop_over_a_batch_gives_its_keys(model):
    found = ts.trace(model, BATCH).findings
    assert found.cause[0].startswith("The loop over `batch` gave its keys")
