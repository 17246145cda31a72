"""A bad index or label is refused before its kernel, and a good one never is."""

import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.checks import device_asserts
from tensorscope.checks.device_asserts import OutOfRangeError
from tests.zoo import Lambda, same

aten = torch.ops.aten


def assigned(x, index):
    x = x.clone()
    x[index] = 1.0
    return x


# Each takes a (4, 4) table and 4 indices.
INDEXED = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding int32": lambda x, i: F.embedding(i.int(), x),
    "embedding max_norm": lambda x, i: F.embedding(i, x.clone(), max_norm=1.0),
    "aten embedding": lambda x, i: aten.embedding.default(x, i),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "getitem": lambda x, i: x[i],
    "getitem on axis 1": lambda x, i: x[..., i],
    "getitem by a list": lambda x, i: x[i.tolist()],
    "getitem by a tuple": lambda x, i: x[:, tuple(i.tolist())],
    "getitem by an array": lambda x, i: x[np.array(i.tolist())],
    "getitem by a CPU tensor": lambda x, i: x[i.cpu()],
    "getitem beside a mask": lambda x, i: x[x[0] == x[0], i],
    "aten index": lambda x, i: aten.index.Tensor(x, [None, i]),
    "setitem": assigned,
    "index_put": lambda x, i: x.index_put((i,), x[0], accumulate=True),
    "gather": lambda x, i: x.gather(0, i[None]),
    "gather by keyword": lambda x, i: torch.gather(input=x, dim=1, index=i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1.0),
    "scatter_": lambda x, i: x.clone().scatter_(1, i[:, None], x),
    "scatter_add": lambda x, i: x.scatter_add(1, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1].expand(4, 4)),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "amax"),
    "put": lambda x, i: x[0].put(i, x[1], accumulate=True),
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x[0].take_along_dim(i),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": F.cross_entropy,
    "cross_entropy ignoring 5": lambda x, i: F.cross_entropy(x, i, ignore_index=5),
    "cross_entropy per pixel": lambda x, i: F.cross_entropy(x[None, ..., None], i[None, :, None]),
    "nll_loss": F.nll_loss,
    "multi_margin_loss": F.multi_margin_loss,
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0], i.abs()),
}

VALUED = {
    "loss-value-range": (lambda p: F.binary_cross_entropy(p, p.new_ones(2)), [1.5, math.nan]),
    "sampling-weights": (lambda p: p.multinomial(1), [-1.0, 0.0, math.inf, math.nan]),
    "masked-scatter-count": (lambda p: p.masked_scatter(p > 1, p[:1]), [2.0]),
}


def refuses(trace):
    return isinstance(trace.error, OutOfRangeError)


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_is_refused_exactly_if_the_cpu_refuses_it(name, device, monkeypatch):
    monkeypatch.setattr(device_asserts, "_MAX_COPIED", 0)  # the rules alone have to be right
    op, rng, table = INDEXED[name], random.Random(0), torch.randn(4, 4)
    outcomes = set()
    for odd in (3, 4, 5, 1000, -1, -4, -5, -100):
        index = torch.tensor(rng.sample([odd, 0, 1, 2], 4))
        trace = ts.trace(op, table.to(device), index.to(device))
        try:
            expected = op(table, index)
        except (IndexError, RuntimeError):
            assert refuses(trace), (odd, trace.error)
            assert trace.findings.check[0] in ("index-range", "loss-class-range")
        else:
            torch.testing.assert_close(trace.output.cpu(), expected)
        outcomes.add(refuses(trace))
    assert outcomes == {True, False}


@pytest.mark.parametrize("check", VALUED)
def test_probabilities_and_masks_are_checked_too(check, device):
    op, bad = VALUED[check]
    assert ts.trace(op, torch.full((2,), 0.5, device=device)).error is None
    for number in bad:
        trace = ts.trace(op, torch.full((2,), number, device=device))
        assert refuses(trace), (number, trace.error)
        assert trace.findings.check[0] == check


def shifted(device):
    return Lambda(lambda m, ids: m.wte(ids + 1).sum(), wte=nn.Embedding(5, 2)).to(device)


def test_a_bad_token_is_followed_to_its_cause_in_every_kind_of_run(device):
    scope, ids = ts.load(shifted(device)), torch.tensor([0, 4], device=device)
    with pytest.raises(IndexError, match="holds 5 at"), scope.record() as recorded:
        scope.model(ids)
    debugger = scope.debug(ids)
    debugger.resume()
    for trace in (scope.run(ids), recorded, debugger.trace):
        [row] = trace.findings.itertuples()
        assert (row.check, row.module, row.cause_step) == ("index-range", "wte", 0)
        assert refuses(trace)
    debugger.stop()
    assert scope.run(ids - 1).error is None


def test_a_replay_that_runs_into_the_bad_token_is_refused_again(device, monkeypatch):
    trace = ts.load(shifted(device), stats=False).run(torch.tensor([0, 4], device=device))
    refusals = []
    monkeypatch.setattr(OutOfRangeError, "__init__", lambda *args: refusals.append(args[1]))
    assert trace.value(0).tolist() == [1, 5]
    assert len(refusals) == 1


def test_a_model_can_catch_the_refusal_as_it_would_on_the_cpu(device):
    def careful(x, index):
        try:
            return x[index]
        except IndexError:
            return x

    trace = ts.trace(careful, torch.ones(2, device=device), torch.tensor([7], device=device))
    assert trace.findings.empty
    assert trace.output.tolist() == [1, 1]


def test_the_cpu_overrules_a_rule(device, monkeypatch):
    mistaken = device_asserts.INDEX_RANGE("It is out of range.")
    monkeypatch.setattr(device_asserts, "apply", lambda rule, call: [mistaken])
    x, index = torch.ones(2, device=device), torch.tensor([1], device=device)
    assert ts.trace(lambda: x.index_add_(0, index, x.new_ones(1))).output.tolist() == [1, 2]
    monkeypatch.setattr(device_asserts, "_MAX_COPIED", 0)
    assert refuses(ts.trace(lambda: x[index]))


def test_what_the_rules_cannot_read_is_left_to_torch(device):
    x, index = torch.randn(3, 4, device=device), torch.tensor([[0], [3], [1]], device=device)
    same(ts.trace(torch.vmap(lambda row, i: row[i]), x, index).output, x.gather(1, index))


def test_another_librarys_op_of_the_same_name_is_left_alone(device, monkeypatch):
    monkeypatch.setattr(device_asserts, "_MAX_COPIED", 0)
    # A library that is only collected can leave its op in `torch.ops`, and break later exports.
    with torch.library._scoped_library(f"wrapping_{device.type}", "DEF") as library:
        library.define("take(Tensor x, Tensor index) -> Tensor")
        library.impl("take", lambda x, index: x[index % len(x)], "CompositeExplicitAutograd")
        take = getattr(torch.ops, library.ns).take
        x, index = torch.arange(3, device=device), torch.tensor([7], device=device)
        assert ts.trace(lambda: take(x, index)).output.tolist() == [1]


def test_labels_after_the_end_of_a_row_are_not_judged(device):
    x, labels = torch.ones(3, device=device), torch.tensor([1, -100, 9], device=device)
    assert not refuses(ts.trace(F.multilabel_margin_loss, x, labels))


def test_without_a_gpu_torch_raises_its_own_error():
    assert type(ts.trace(shifted("cpu"), torch.tensor([4])).error) is IndexError


@pytest.mark.parametrize(
    ("reason", "check"),
    [
        ("device-side assert triggered", "device-assert"),
        ("an illegal memory access was encountered", "device-assert"),
        ("out of memory", "out-of-memory"),
        ("invalid device ordinal", "unexplained"),
    ],
)
def test_cudas_errors_are_told_apart(reason, check):
    def report():
        advice = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
        raise RuntimeError(f"CUDA error: {reason}\n{advice}")

    assert list(ts.trace(report).findings.check) == [check]


def test_an_assert_that_nothing_forestalls_is_named(gpu):
    script = """
import torch, tensorscope as ts
def fail(x):
    torch._assert_async(x.sum() < 0)
    return (x + 1).cpu()
print(ts.trace(fail, torch.ones(2, device="cuda")).findings.check[0], flush=True)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert "device-assert" in done.stdout, done.stderr
