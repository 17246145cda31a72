"""The headline claims only what was checked."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.comparison import result_of
from tensorscope.tracing import tracer
from tests.comparison.models import blamed, changed, headline

BUT = "no difference was found, but"


def check_partly(diff, clause):
    assert (diff.first, headline(diff)) == (None, f"{BUT} {clause}")
    assert result_of(diff).verdict.level == "warning"
    assert "they agree" not in repr(diff) + diff._repr_html_()


def test_a_whole_check_agrees(net, x):
    diff = ts.compare(net, copy.deepcopy(net), x)
    assert (headline(diff), result_of(diff).verdict.level) == ("they agree", "good")


def test_an_output_that_the_other_side_computes_but_keeps(x):
    diff = ts.compare(lambda x: ((y := x.sin()).cos(), y), lambda x: x.sin().cos(), x)
    check_partly(diff, "1 output was not compared")
    assert diff.unpaired.to_numpy().tolist() == [["reference", "output[1]", "no counterpart"]]


def test_an_output_that_cannot_be_read(x):
    def function(x):
        return x.sin(), x.to("meta")

    check_partly(ts.compare(function, function, x), "1 output was not compared")


def test_no_output_at_all(x):
    def function(x):
        x.sin()

    check_partly(ts.compare(function, function, x), "no output was compared")


def test_tensors_in_an_object_beside_the_output_are_compared(x):
    def cached(scale):
        return lambda x: (x.sin(), SimpleNamespace(keys=[x.cos() * scale]))

    diff = ts.compare(cached(1), cached(1), x)
    assert headline(diff) == "they agree"
    assert list(diff.table.op[-2:]) == ["output[1].keys[0]", "output"]
    assert ts.compare(cached(1), cached(2), x).first.op == "mul"
    diff = ts.compare(cached(1), lambda x: (x.sin(), x.cos() * 1)[0], x)
    check_partly(diff, "1 output was not compared")


def test_caches_of_two_kinds_pair_only_where_their_values_do(x):
    def ours(x):
        return x.sin(), SimpleNamespace(keys=x.cos(), values=x.exp())

    def theirs(x):
        return x.sin(), SimpleNamespace(v=x.exp(), unrotated=x + 9)

    diff = ts.compare(ours, theirs, x)
    check_partly(diff, "2 outputs were not compared")
    assert list(diff.unpaired.module) == ["output[1].keys", "output[1].unrotated"]


def test_strings_are_compared(x):
    def labelled(text):
        return lambda x: {"scores": x.sin(), "label": text}

    assert headline(ts.compare(labelled("cat"), labelled("cat"), x)) == "they agree"
    for other in ("dog", "cats", ""):
        cause = ts.compare(labelled("cat"), labelled(other), x).first.cause
        assert cause == f"It is 'cat' in the reference and {other!r} in the candidate."


def test_nan_on_both_sides(net, x):
    check_partly(ts.compare(net, net, x * torch.nan), "both sides give NaN")


def test_a_side_that_shows_only_its_output(x):
    diff = ts.compare(lambda x: x.sin().cos(), lambda x: np.cos(np.sin(x.numpy())), x)
    assert headline(diff) == "they agree, but only the outputs could be paired"


def test_a_write_that_no_op_makes_is_found(x):
    def function(x):
        y = x.sin()
        y.numpy()[0] = 5
        return y

    first = ts.compare(torch.sin, function, x).first
    assert first.op == "untraced output"
    assert "outside the traced calls" in first.cause


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_side_that_is_not_deterministic(x, side):
    def noisy(x):
        return x.sin() + torch.from_numpy(np.random.default_rng().random(8, np.float32))

    sides = [lambda x: x.sin() + torch.zeros(8), noisy]
    diff = ts.compare(*(sides if side == "candidate" else reversed(sides)), x)
    assert headline(diff).startswith("they diverge at")
    assert headline(diff).endswith(f"; the {side} is not deterministic")


def test_agreement_by_chance_is_not_agreement(x):
    calls = itertools.count()
    diff = ts.compare(lambda x: x * 1, lambda x: x * max(next(calls), 1), x)
    check_partly(diff, "the candidate is not deterministic")


def test_seeded_randomness_is_deterministic(net, x):
    assert headline(ts.compare(net.train(), copy.deepcopy(net), x)) == "they agree"


def test_a_file_that_is_not_deterministic(tmp_path):
    graph = "g (float[64] x) => (float[64] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    path = tmp_path / "m.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}'), path)
    diff = ts.compare(lambda x: x + torch.randn_like(x), path, torch.randn(64))
    assert headline(diff).endswith("; the candidate is not deterministic")


@pytest.fixture
def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_fused_attention_is_judged_on_what_it_returns(encoder, x):
    padded = {"src_key_padding_mask": torch.tensor([[False] * 5, [False] * 3 + [True] * 2])}
    unfused = changed(encoder, "", use_nested_tensor=False)
    with torch.no_grad():
        expected = (encoder(x, **padded) - unfused(x, **padded)).abs().max().item()
    first = ts.compare(encoder, unfused, x, kwargs=padded).first
    assert (first.op, first.abs_error) == ("fused output", pytest.approx(expected))
    assert "the reference's attention layers" in first.cause
    assert headline(ts.compare(encoder, unfused, x)) == "they agree"
    assert headline(ts.compare(encoder, copy.deepcopy(encoder), x, kwargs=padded)) == "they agree"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_fusion_does_to_both_sides_is_no_fault(encoder, x):
    padded = {"src_key_padding_mask": torch.tensor([[False] * 5, [False] * 3 + [True] * 2])}
    diff = ts.compare(encoder, changed(encoder, "layers.0.norm1", eps=0.1), x, kwargs=padded)
    assert blamed(diff) == ["layers.0.norm1"]
    assert diff.table.iloc[-1][["op", "status"]].tolist() == ["fused output", "inherited"]


def test_traces_have_only_statistics(net, x):
    check_partly(ts.compare(ts.trace(net, x), ts.trace(net, x)), "only statistics were compared")


def test_traces_agree_once_every_tensor_was_kept(x):
    scope = ts.load(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    scope.hook("0")
    check_partly(ts.compare(scope.run(x), scope.run(x)), "1 tensor of 2 had only statistics")
    scope.hook("1")
    assert headline(ts.compare(scope.run(x), scope.run(x))) == "they agree"


@pytest.fixture(params=["live", "saved"])
def reopened(request, tmp_path):
    return lambda x: x if request.param == "live" else ts.open(x.save(tmp_path / "t.tscope"))


def test_a_truncated_trace(net, x, monkeypatch, reopened):
    whole, faulty = ts.trace(net, x), ts.trace(changed(net, "blocks.0.norm", eps=0.1), x)
    monkeypatch.setattr(tracer, "MAX_STEPS", 30)
    cut = reopened(ts.trace(net, x))
    clauses = "trace is truncated and only statistics were compared"
    check_partly(ts.compare(whole, cut), f"the candidate {clauses}")
    check_partly(ts.compare(cut, whole), f"the reference {clauses}")
    assert blamed(ts.compare(cut, faulty)) == ["blocks.0.norm"]


def test_an_interrupted_trace(net, x, reopened):
    def interrupt(x):
        raise KeyboardInterrupt

    scope = ts.load(changed(net, "blocks.1.act", forward=interrupt))
    with pytest.raises(KeyboardInterrupt), scope.record() as trace:
        scope.model(x)
    diff = ts.compare(ts.trace(net, x), reopened(trace))
    check_partly(diff, "the candidate trace was interrupted and only statistics were compared")
    assert "not reached" in set(diff.unpaired.reason)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(b"a", b"b"), ({1, 2}, {1, 3}), (np.array(["cat"]), np.array(["dog"])), (1e-60, 1e-50)],
)
def test_no_plain_output_is_passed_over(ours, theirs):
    def returning(value):
        return lambda x: (x + 1, copy.copy(value))

    ts.compare(returning(ours), returning(ours), torch.ones(2)).assert_close()
    assert ts.compare(returning(ours), returning(theirs), torch.ones(2)).first is not None


def test_two_infinite_losses_do_not_agree():
    diff = ts.compare(lambda x: x.sum() / 0, lambda x: x.mean() / 0, torch.ones(2))
    assert headline(diff).startswith(f"{BUT} both sides give only inf")


@pytest.mark.parametrize("read", [lambda y: y.float().numpy(), lambda y: y.square().mean().item()])
def test_an_array_or_a_number_has_the_precision_that_it_was_computed_in(read):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    half = copy.deepcopy(model).bfloat16()
    ts.compare(lambda x: read(model(x)), lambda x: read(half(x.bfloat16())), x).assert_close()
    assert ts.compare(lambda x: read(model(x)), lambda x: read(model(x) * 1.01), x).first
