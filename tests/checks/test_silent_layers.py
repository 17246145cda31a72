"""A causal mask that starts at the wrong key, and a norm that is given the wrong data."""

import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import tensorscope as ts
from tests.checks.sketches import Net, noise, verdicts
from tests.onnx import files

TOKENS = noise(2, 2, 6, 4)
PIXELS = torch.randint(256, (2, 3, 8, 8), generator=torch.Generator().manual_seed(0))


def causal(query, key):
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)


def preallocated(x, start, write):
    cache = torch.zeros(2, 2, 9, 4)
    write(cache, start, x[:, :, :3])
    return causal(x[:, :, :3], cache)


def by_slice(cache, start, new):
    cache[:, :, start : start + 3] = new


def by_view(cache, start, new):
    cache.narrow(2, start, 3).copy_(new)


def by_index(cache, start, new):
    cache.index_copy_(2, torch.arange(start, start + 3), new)


def layer(x, diagonal):
    keys, hidden = x[0].transpose(0, 1), torch.ones(2, 6, dtype=torch.bool).triu(diagonal)
    attention = nn.MultiheadAttention(4, 1)
    return attention(keys[4:], keys, keys, attn_mask=hidden, is_causal=True, need_weights=False)


MASKS = {
    "one query": (lambda x: causal(x[:, :, 5:], x), True),
    "a chunk": (lambda x: causal(x[:, :, 3:], torch.cat([x[:, :, :3], x[:, :, 3:]], 2)), True),
    "a whole pass": (lambda x: causal(x, x), False),
    "padded keys": (lambda x: causal(x, F.pad(x, (0, 0, 0, 2))), False),
    "lower right": (
        lambda x: F.scaled_dot_product_attention(x[:, :, 4:], x, x, causal_lower_right(2, 6)),
        False),
    "a layer that drops its mask": (lambda x: layer(x, 5), True),
    "a layer whose mask is that one": (lambda x: layer(x, 1), False),
}  # fmt: skip


@pytest.mark.parametrize("name", MASKS)
def test_causal_masks(name):
    function, is_wrong = MASKS[name]
    assert list(ts.trace(function, TOKENS).findings.check) == ["causal-mask-misaligned"] * is_wrong


@pytest.mark.parametrize("write", [by_slice, by_view, by_index])
def test_only_a_prompt_may_be_causal_in_a_preallocated_cache(write):
    assert verdicts(ts.trace(preallocated, TOKENS, 0, write)) == []
    (found,) = ts.trace(preallocated, TOKENS, 3, write).findings.itertuples()
    assert "no query sees the last 6 keys" in found.details


def trained(scale=1.0, prepare=lambda x: x):
    torch.manual_seed(0)
    norms = [nn.BatchNorm2d(4, momentum=None) for _ in range(2)]
    stem = nn.Sequential(nn.Conv2d(3, 4, 3), norms[0], nn.ReLU(), nn.Conv2d(4, 4, 1), norms[1])
    stem(noise(8, 3, 8, 8) * scale)
    return Net(lambda m, x: m.stem(prepare(x)), stem=stem).eval()


def test_raw_pixels_are_one_finding_at_the_first_norm():
    (found,) = ts.trace(trained(), PIXELS.float()).findings.itertuples()
    assert (found.check, found.module, found.origin) == ("norm-statistics", "stem.1", "input")
    assert "ranges from 0 to 255" in found.cause
    assert "raw pixels" in found.hint


def test_bytes_that_the_model_only_casts_are_raw_pixels_too():
    trace = ts.trace(trained(prepare=torch.Tensor.float), PIXELS.byte())
    assert verdicts(trace) == ["norm-statistics batch_norm"]


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (trained, PIXELS / 255),
        (lambda: trained(150), PIXELS.float()),
        (lambda: trained().train(), PIXELS.float()),
        (lambda: trained(prepare=lambda x: x / 255), PIXELS.byte()),
        (lambda: trained(0.01), noise(2, 3, 8, 8)),
        (lambda: trained(prepare=lambda x: x / 0.01), noise(2, 3, 8, 8)),
        (lambda: nn.BatchNorm2d(3).eval(), PIXELS.float()),
    ],
    ids=["scaled", "trained so", "training", "scaled inside", "example", "example scaled", "new"],
)
def test_data_that_fit_and_examples_are_no_finding(model, data):
    assert verdicts(ts.trace(model(), data)) == []


def test_a_file_is_checked_too_but_not_with_its_example_inputs(tmp_path):
    numbers = {"one": torch.ones(3), "zero": torch.zeros(3)}
    weights = [numpy_helper.from_array(x.numpy(), name) for name, x in numbers.items()]
    norm = files.node("BatchNormalization", "x one zero zero one")
    graph = files.graph([norm], [files.value("x", PIXELS.shape)], initializer=weights)
    scope = ts.load(files.write(tmp_path, graph))
    assert verdicts(scope.run(PIXELS.float())) == ["norm-statistics batch_norm input"]
    assert verdicts(scope.run(**scope.example_inputs())) == []
