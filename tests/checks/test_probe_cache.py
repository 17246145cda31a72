"""`scope.probe` holds decoding with a KV cache against the full pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.architectures.catalog import build
from tests.checks.sketches import gaps, verdicts

IDS = torch.arange(10).view(2, 5) * 7 % 11
SDPA = "scaled_dot_product_attention"


class Decoder(nn.Module):
    """One layer, which returns its cache. `fault` says what it gets wrong."""

    def __init__(self, fault=""):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.embed, self.where = fault, nn.Embedding(11, 4), nn.Embedding(12, 4)
        self.qkv, self.head = nn.Linear(4, 12), nn.Linear(4, 11)
        self.register_buffer("angles", torch.arange(12.0)[:, None] * torch.tensor([1.0, 0.3]))
        self.register_buffer("seen", torch.ones(12, 12, dtype=torch.bool).tril())
        self.eval()

    def project(self, ids, start):
        first = 0 if self.fault == "positions" else start
        x = self.embed(ids) + self.where(torch.arange(first, first + ids.shape[1]))
        q, k, v = self.qkv(x).chunk(3, -1)
        return q, k, v

    def attend(self, q, k, v):
        count, total = q.shape[1], k.shape[1]
        if self.fault == "is_causal":
            return self.head(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        first = 0 if self.fault == "mask" else total - count
        scores = (q @ k.mT).masked_fill(~self.seen[first : first + count, :total], -torch.inf)
        return self.head(scores.softmax(-1) @ v)

    def extend(self, ids, past):
        q, k, v = self.project(ids, past[0].shape[1] if past else 0)
        if past:
            k = torch.cat([past[0], k], 1)
            v = torch.cat([v, past[1]] if self.fault == "order" else [past[1], v], 1)
        return self.attend(q, k, v), (past if past and self.fault == "stale" else (k, v))

    def forward(self, ids, past=None):
        return self.extend(ids, past)


class Switched(Decoder):
    def forward(self, ids, targets=None, kv_cache=None, use_cache=False):
        logits, kv_cache = self.extend(ids, kv_cache)
        if targets is not None:
            return F.cross_entropy(logits.mT, targets)
        return {"logits": logits[:, -1], "present": kv_cache} if use_cache else logits[:, -1]


class Filling(Decoder):
    def forward(self, ids, cache=None):
        logits, both = self.extend(ids, cache and cache["layer"])
        if cache is not None:
            cache["layer"] = both
        return logits


class Keeping(Decoder):
    def forward(self, ids, use_cache=False):
        logits, both = self.extend(ids, getattr(self, "kept", None) if use_cache else None)
        self.kept = both if use_cache else None
        return logits


class Allocated(Decoder):
    def __init__(self, fault=""):
        super().__init__(fault)
        self.register_buffer("slots", torch.zeros(2, 2, 12, 4))

    def forward(self, ids, start_pos):
        (q, k, v), stop = self.project(ids, start_pos), start_pos + ids.shape[1]
        self.slots[0, :, start_pos:stop], self.slots[1, :, start_pos:stop] = k, v
        return self.attend(q, self.slots[0, :, :stop], self.slots[1, :, :stop])


def probed(model, *args, **kwargs):
    trace = ts.load(model, stats=False).probe(*args, kwargs=kwargs, batch_axis=None)
    assert trace.error is None
    return trace


def mismatches(trace):
    found = [x for x in verdicts(trace) if x.startswith("cache-mismatch")]
    return [x.removeprefix("cache-mismatch ") for x in found]


@pytest.mark.parametrize(
    ("fault", "op", "hint"),
    [
        ("positions", "embedding", "from the length of the cache"),
        ("is_causal", SDPA, "`is_causal` lines the queries up"),
        ("mask", "masked_fill", "The mask differs"),
        ("order", "cat", "in which order"),
        ("stale", "embedding", ""),
    ],
)
def test_the_first_step_that_differs_is_named(fault, op, hint):
    trace = probed(Decoder(fault), IDS)
    assert mismatches(trace) == [op]
    assert hint in trace.findings.hint[0]
    assert trace.findings.file[0] == __file__
    assert op in trace.report()


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (Decoder, ()),
        (Switched, (IDS,)),
        (Filling, ()),
        (Keeping, ()),
        (Allocated, (0,)),
    ],
)
def test_each_way_to_hand_a_cache_on(kind, more):
    model, more = kind(), [x[:, :3] if torch.is_tensor(x) else x for x in more]
    trace = probed(model, IDS[:, :3], *more)
    assert (verdicts(trace), trace.notes) == ([], ["Probed for determinism and cache mismatches."])
    assert not hasattr(model, "kept")
    assert mismatches(probed(kind("positions"), IDS[:, :3], *more)) == ["embedding"]


def test_the_rounding_of_a_cache_in_bfloat16_is_no_mismatch():
    assert mismatches(probed(Allocated().bfloat16(), IDS[:, :3], 0)) == []
    assert mismatches(probed(Allocated("mask").bfloat16(), IDS[:, :3], 0)) == ["masked_fill"]


def test_a_call_that_comes_with_a_filled_cache():
    with torch.no_grad():
        past = Decoder()(IDS[:, :3])[1]
    assert mismatches(probed(Decoder(), IDS[:, 3:], past)) == []
    assert mismatches(probed(Decoder("is_causal"), IDS[:, 3:], past)) == [SDPA]
    assert "two or more positions" in gaps(probed(Decoder(), IDS[:, 3:4], past))[0]


def test_a_cache_that_cannot_be_made_is_a_gap():
    class Needy(Decoder):
        def forward(self, ids, cache=None):
            return self.extend(ids, None if cache is None else cache.read())[0]

    assert "Pass an empty one as `cache`" in gaps(probed(Needy(), IDS))[0]


def test_a_cache_is_made_from_its_annotation_and_may_be_complex():
    class Cache:
        layer = None

    class Annotated(Decoder):
        def forward(self, ids, cache: Cache | None = None):
            start = 0 if cache is None or cache.layer is None else cache.layer[0].shape[1]
            turns = torch.polar(torch.ones(12, 2), self.angles)[: ids.shape[1]]
            q, k, v = self.project(ids, start)
            if start:
                k, v = (torch.cat(x, 1) for x in zip(cache.layer, (k, v), strict=True))
            if cache is not None:
                cache.layer = k, v
            return self.attend(q + torch.view_as_real(turns).flatten(1), k, v), q @ k.mT

    assert mismatches(probed(Annotated(), IDS)) == ["getitem"]


def test_what_only_sounds_like_a_cache_is_left_alone():
    x = torch.randn(2, 8, 4)
    for function, args in [
        (lambda q, kv: F.scaled_dot_product_attention(q, kv, kv), (x, x + 1)),
        (lambda past, future: future - past.mean(1, keepdim=True), (x, x + 1)),
        (lambda x, offset=0: x.softmax(1) + offset, (x,)),
    ]:
        assert probed(function, *args).notes == ["Probed for determinism."]


def test_an_encoder_decoder_of_transformers_is_healthy():
    model, batch = build("BartForConditionalGeneration")
    trace = probed(model.eval(), **batch)
    made = "Probed for determinism, padding leaks by `attention_mask` and cache mismatches."
    assert (verdicts(trace), trace.notes) == ([], [made])


def test_a_model_that_is_given_every_token_and_picks_the_new_ones():
    class Picking(Decoder):
        def forward(self, ids, past=None):
            return self.extend(ids[:, past[0].shape[1] :] if past else ids, past)

    trace = probed(Picking(), IDS)
    assert (verdicts(trace), gaps(trace)) == ([], [])


def test_a_mask_that_is_for_the_new_positions_alone():
    class Zeroing(Decoder):
        def forward(self, ids, mask, past=None):
            logits, past = self.extend(ids, past)
            return logits * mask[..., None], past

    trace = probed(Zeroing(), IDS, torch.ones(2, 5))
    assert (verdicts(trace), gaps(trace)) == ([], [])
