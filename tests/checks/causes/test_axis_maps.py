"""Torch is the oracle: all sizes differ, so an axis followed back must keep its size."""

import random

import pytest
import torch
import torch.nn.functional as F

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.checks.lineage.search import setters
from tensorscope.checks.lineage.wording import step_phrase
from tensorscope.record.steps import Value

SIZES = (2, 3, 5, 7)


def subscript(x, a, b):
    return x[(*[slice(None)] * a, *random.choice([(0,), (None,), (None, ...), (..., None)]))]


def there_and_back(x, a, b):
    first, last = sorted((a, b))
    return x.flatten(first, last).relu().view(x.shape)


def einsum(x, a, b):
    letters = "abcdefghijkl"[: x.ndim]
    return torch.einsum(f"{letters}->{''.join(random.sample(letters, x.ndim))}", x)


OPS = [
    subscript,
    there_and_back,
    einsum,
    lambda x, a, b: x.transpose(a, b - x.ndim),
    lambda x, a, b: torch.swapaxes(x, axis0=a, axis1=b),
    lambda x, a, b: x.permute(*random.sample(range(x.ndim), x.ndim)),
    lambda x, a, b: torch.permute(x, dims=random.sample(range(x.ndim), x.ndim)),
    lambda x, a, b: x.movedim(a, b),
    lambda x, a, b: x.movedim(destination=a, source=b),
    lambda x, a, b: x.mT,
    lambda x, a, b: x.unsqueeze(a),
    lambda x, a, b: x.squeeze(a),
    lambda x, a, b: x.sum(a),
    lambda x, a, b: x.mean(dim=a - x.ndim, keepdim=True),
    lambda x, a, b: x.max(a).values,
    lambda x, a, b: x.norm(dim=a),
    lambda x, a, b: x.std(a, correction=0),
    lambda x, a, b: x.select(a, 0),
    lambda x, a, b: x.unbind(a)[0],
    lambda x, a, b: x.softmax(a) * x,
    lambda x, a, b: x.expand(11, *x.shape),
    lambda x, a, b: torch.stack([x] * 13, a).sum(a),
    lambda x, a, b: torch.cat([x] * 11, a),
    lambda x, a, b: F.linear(x, torch.ones(11, x.shape[-1])),
    lambda x, a, b: x @ torch.ones(x.shape[-1], 11),
    lambda x, a, b: x @ torch.ones(x.shape[-1]),
    lambda x, a, b: x.index_select(a, torch.zeros(11, dtype=torch.long)),
    lambda x, a, b: x[(*[slice(None)] * a, torch.zeros(11, dtype=torch.long))],
]


def scramble(x):
    for _ in range(4):
        if x.ndim > 1 and x.numel() < 20_000:
            x = random.choice(OPS)(x, *random.sample(range(x.ndim), 2))
    return x


@pytest.mark.parametrize("seed", range(5))
def test_an_axis_is_followed_back_to_the_input_exactly_if_it_came_from_there(seed):
    random.seed(seed)
    for _ in range(100):
        record = run_of(ts.load(scramble, stats=False).run(torch.ones(SIZES))).record
        (output,) = record.results
        for axis, size in enumerate(output.shape):
            found = setters(output, axis, record)
            from_input = any(isinstance(x, Value) and x.origin == "input" for x in found)
            assert from_input == (size in SIZES), (axis, [step_phrase(x) for x in record.steps])
