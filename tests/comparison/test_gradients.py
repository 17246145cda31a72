"""Two backward passes, of models and of traces."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tests.comparison.models import blamed, changed, convnet, exported, headline

BACKWARD = ", in the backward pass"


class Norm(torch.autograd.Function):
    """RMSNorm with a written-out backward, which leaves out a term if asked to."""

    @staticmethod
    def forward(ctx, x, weight, fault):
        inverse = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(x * inverse, inverse, weight)
        ctx.fault = fault
        return x * inverse * weight

    @staticmethod
    def backward(ctx, grad):
        normed, inverse, weight = ctx.saved_tensors
        if ctx.fault == "raises":
            raise ValueError("no backward")
        scaled = grad * weight
        along = normed * (scaled * normed).mean(-1, keepdim=True) * (ctx.fault != "input")
        summed = (grad * normed).sum((0, 1))
        return (scaled - along) * inverse, summed / (2 if ctx.fault == "weight" else 1), None


def rewritten(net, path, forward):
    twin = copy.deepcopy(net)
    module = twin.get_submodule(path)
    module.forward = lambda x: forward(module, x)
    return twin


def fused(net, fault=None):
    return rewritten(net, "blocks.1.rms", lambda m, x: Norm.apply(x, m.weight, fault))


def original(module, x):
    return type(module).forward(module, x)


def test_a_right_backward_agrees_and_nothing_is_changed(net, x):
    other = fused(net)
    other.head.weight.grad = kept = torch.ones(3, 8)
    diff = ts.compare(net, other, x, gradients=True)
    diff.assert_close()
    assert f"and {len([*net.parameters()]) + 1} gradients: they agree" in repr(diff)
    assert other.head.weight.grad is kept
    assert kept.eq(1).all()
    assert [y.grad for y in (x, *net.parameters()) if y.grad is not None] == []


def test_a_wrong_backward_beside_a_residual_is_named(net, x):
    assert ts.compare(net, fused(net, "input"), x).first is None
    diff = ts.compare(net, fused(net, "input"), x, gradients=True)
    assert blamed(diff) == ["blocks.1.rms"]
    assert headline(diff) == f"they diverge at blocks.1.rms{BACKWARD}"
    assert "its own backward in `Norm" in diff.first.cause
    assert diff.first.file == __file__
    assert diff.worst(1).module.item() == "blocks.1.rms"
    assert diff.plot().data
    assert diff.graph is not None


def test_a_wrong_gradient_of_a_weight(net, x):
    diff = ts.compare(net, fused(net, "weight"), x, gradients=True)
    assert (blamed(diff), diff.first.op) == (["blocks.1.rms"], "weight.grad")
    assert "`blocks.1.rms.weight` 0.5 times the reference's" in diff.first.cause
    assert diff.first.rel_error == pytest.approx(0.5, rel=1e-3)


def test_a_backward_that_raises(net, x):
    diff = ts.compare(net, fused(net, "raises"), x, gradients=True)
    assert (diff.first.status, diff.first.module) == ("raised", "blocks.1.rms")
    assert isinstance(diff.error, ValueError)


@pytest.mark.parametrize(
    ("path", "forward", "cause"),
    [
        ("blocks.1.act", lambda m, x: F.gelu(x.detach()), "cuts the gradient with `detach`"),
        ("blocks.0.attn", lambda m, x: original(m, x).detach(), "cuts the gradient with `detach`"),
        ("blocks.0.act", torch.no_grad()(original), "no gradient"),
        ("blocks.1.act", lambda m, x: x + (F.gelu(x) - x).detach(), "`detach`"),
    ],
)
def test_a_gradient_that_is_cut(net, x, path, forward, cause):
    diff = ts.compare(net, rewritten(net, path, forward), x, gradients=True)
    assert diff.first.module == path
    assert cause in diff.first.cause


def test_a_weight_that_is_frozen_or_untied(net, x):
    frozen = copy.deepcopy(net)
    frozen.blocks[0].up.bias.requires_grad_(False)
    first = ts.compare(net, frozen, x, gradients=True).first
    assert first.cause == "The candidate gives `blocks.0.up.bias` no gradient."
    tied = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    tied[2].weight = tied[0].weight
    untied = changed(tied, "2", weight=nn.Parameter(tied[0].weight.clone()))
    assert "The reference ties" in ts.compare(tied, untied, x, gradients=True).first.cause


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_agrees_unless_it_draws_other_dropout(net, x, reentrant):
    def checkpointed(**options):
        return rewritten(
            net.train(), "blocks.1", lambda m, x: checkpoint(original, m, x, **options)
        )

    other = checkpointed(use_reentrant=reentrant)
    ts.compare(net, other, x, gradients=True).assert_close()
    assert all(y.grad is None for y in other.parameters())
    other = checkpointed(use_reentrant=reentrant, preserve_rng_state=False)
    assert ts.compare(net, other, x, gradients=True).first.module.startswith("blocks.1")


def test_rounding_and_gradients_that_are_zero_in_theory_are_no_fault(net, x):
    assert ts.compare(net, ts.load(net, dtype="bfloat16"), x, gradients=True).first is None
    model, images = convnet().train(), torch.randn(4, 3, 6, 6)
    ts.compare(model, ts.load(model, dtype="float64"), images, gradients=True).assert_close()


def test_functions_and_their_inputs(x):
    def safe(x):
        return torch.where(x > 0, x.clamp(min=1e-9).sqrt(), 0)

    first = ts.compare(safe, lambda x: torch.where(x > 0, x.sqrt(), 0), x, gradients=True).first
    assert "NaN" in first.cause


def test_the_gradients_of_compiled_code_are_its_own(x):
    def backend(graph, inputs):
        return lambda *args: [y + (y - y.detach()) for y in graph(*args)]

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    sound, wrong = (torch.compile(lambda x: model(x), backend=y) for y in ("eager", backend))
    assert ts.compare(model, sound, x, gradients=True).first is None
    first = ts.compare(model, wrong, x, gradients=True).first
    assert first.op.startswith("compiled")
    assert first.rel_error == pytest.approx(1)


def test_what_was_not_compared_is_said(net, x, tmp_path):
    diff = ts.compare(torch.argmax, torch.argmax, x, gradients=True)
    assert headline(diff) == "no difference was found, but no gradient was compared"
    diff = ts.compare(torch.sin, torch.cos, x, gradients=True)
    assert "the forward passes already differ" in diff.notes[0]
    with pytest.raises(ts.UsageError, match="onnxruntime has no backward"):
        ts.compare(nn.Tanh(), exported(nn.Tanh(), (x,), tmp_path / "m.onnx"), x, gradients=True)
    with pytest.raises(ts.UsageError, match="True or False"):
        ts.compare(net, net, x, gradients="yes")


def test_two_traces_that_have_gradients(net, x, tmp_path):
    ours = ts.trace(net, x).backward()
    assert ts.compare(ours, ts.trace(fused(net), x).backward()).first is None
    theirs = ts.trace(fused(net, "input"), x)
    assert "the candidate trace has none" in repr(ts.compare(ours, theirs))
    with pytest.raises(ts.UsageError, match="candidate trace has no gradients"):
        ts.compare(ours, theirs, gradients=True)
    saved = theirs.backward().save(tmp_path / "t.tscope")
    for other in (theirs, saved):
        assert ts.compare(ours, other).first.module == "blocks.1.rms"
    cut = rewritten(net, "blocks.1.act", lambda m, x: F.gelu(x.detach()))
    assert ts.compare(ours, ts.trace(cut, x).backward()).first.module == "blocks.1.act"
    assert "other losses" in ts.compare(ours, ts.trace(net, x).backward(torch.sum)).first.cause


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_in_place_ops_and_hooks(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    for other in (torch.jit.script(model), changed(model, "1", inplace=True)):
        ts.compare(model, other, x, gradients=True).assert_close()
    hooked = copy.deepcopy(model)
    hooked[2].register_full_backward_hook(lambda module, given, _: (-given[0],))
    diff = ts.compare(model, hooked, x, gradients=True)
    assert blamed(diff) == ["2"]
    assert "-1 times the reference's" in diff.first.cause


def test_nan_gradients_on_both_sides_are_no_agreement():
    def root(x):
        return torch.where(x > 0, x.sqrt(), 0)

    diff = ts.compare(root, root, torch.tensor([-1.0, 4.0]), gradients=True)
    assert headline(diff) == "no difference was found, but both sides give NaN gradients"


def test_each_loss_is_differentiated_with_a_weight_of_its_own():
    def crossed(x):
        a, b = x.sum(), x.square().sum()
        return a.detach() + (b - b.detach()), b.detach() + (a - a.detach())

    def with_extra(cut):
        return lambda x: (x.sin(), SimpleNamespace(loss=cut(x).square().sum()))

    for ours, theirs in (
        (lambda x: (x.sum(), x.square().sum()), crossed),
        (with_extra(torch.clone), with_extra(torch.detach)),
    ):
        assert ts.compare(ours, theirs, torch.randn(5), gradients=True).first.is_gradient


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_has_the_same_gradients_before_and_after_it_warms_up():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.ReLU()).eval()
    scripted, x = torch.jit.script(copy.deepcopy(model)), torch.randn(2, 2, 5)
    for _ in range(2):
        assert ts.compare(model, scripted, x, gradients=True).first is None
