"""`scope.probe(gradients=True)` checks each custom backward by finite differences."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.checks.sketches import Net, gaps, noise, verdicts

X = noise(4, 6)


def function(value, gradient, name="Custom"):
    """`gradient(incoming, x)` is the backward of `value(x)`."""

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return value(x)

    def backward(ctx, incoming):
        return gradient(incoming, *ctx.saved_tensors)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members)


def probed(body, x=X):
    torch.manual_seed(0)
    net = Net(body, fc=nn.Linear(6, 6), alpha=nn.Parameter(torch.tensor(0.3))).to(x.dtype)
    trace = ts.load(net, stats=False).probe(x, batch_axis=None, gradients=True)
    assert all(parameter.grad is None for parameter in net.parameters())
    return trace


def through(kind, x=X):
    return probed(lambda m, x: kind.apply(m.fc(x)).sum(), x)


def only_float32(x):
    assert x.dtype is torch.float32
    return x


def quantised(x):
    scale = x.abs().max() / 127
    return (x / scale).round() * scale


WRONG = {
    "a factor": (torch.square, lambda g, x: g * x, "0.5 times the right gradient for `x`"),
    "no chain rule": (torch.exp, lambda g, x: x.exp(), "whatever gradient comes in"),
    "no chain rule in a step": (torch.sign, lambda g, x: (x.abs() < 1) * 1.0, "whatever gradient"),
    "no mask": (torch.relu, lambda g, x: g, "is off by"),
    "a term": (lambda x: x.softmax(1), lambda g, x: g * x.softmax(1), "is off by"),
    "a pole": (torch.reciprocal, lambda g, x: -g / x, "is off by"),
    "none": (torch.tanh, lambda g, x: None, "gives no gradient"),
    "NaN": (torch.abs, lambda g, x: g * x.sqrt(), "NaN or inf"),
    "in float32": (lambda x: only_float32(x).sin(), lambda g, x: g * x.sin(), "is off by"),
}
RIGHT = {
    "kinks": (torch.relu, lambda g, x: g * (x > 0)),
    "cast inside": (lambda x: x.half().tanh().to(x), lambda g, x: g * (1 - x.tanh() ** 2)),
    "a slope of zero": (lambda x: x.softmax(1).sum(1), lambda g, x: 0 * x),
    "NumPy": (lambda x: torch.tensor(x.detach().numpy().astype("f") ** 2), lambda g, x: 2 * g * x),
}
MEANT = {
    "Spike": (lambda x: (x > 0).to(x), lambda g, x: g / (1 + x.abs()) ** 2),
    "Quantise": (quantised, lambda g, x: g),
    "Binary": (lambda x: x.sign() * x.abs().mean(), lambda g, x: g),
    "Sample": (lambda x: x.sigmoid().bernoulli(), lambda g, x: g),
    "Flip": (lambda x: x.view_as(x), lambda g, x: -0.1 * g),
    "Limit": (lambda x: x.clamp(-0.5, 0.5), lambda g, x: g),
    "LowerBound": (lambda x: x.clamp(min=0.1), lambda g, x: g * ((x >= 0.1) | (g < 0))),
    "ReluSTE": (torch.relu, lambda g, x: g),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_is_named(name):
    *functions, words = WRONG[name]
    trace = through(function(*functions))
    assert verdicts(trace) == ["wrong-gradient Custom"]
    assert words in trace.findings.details[0]
    assert trace.steps.op[trace.findings.step[0]] == "Custom"


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_one_is_not(name):
    trace = through(function(*RIGHT[name]))
    assert (verdicts(trace), trace.notes) == ([], ["Probed for determinism and wrong gradients."])


@pytest.mark.parametrize("name", MEANT)
def test_a_surrogate_is_meant(name):
    trace = through(function(*MEANT[name], name))
    assert (verdicts(trace), gaps(trace)) == ([], [])
    assert f"The backward of `{name}` is not the slope" in " ".join(trace.notes)


def test_inputs_that_lie_on_a_kink_in_bfloat16():
    kind = function(torch.abs, lambda g, x: g * x.sign())
    trace = probed(lambda m, x: kind.apply(m.fc(x).relu()), X.bfloat16())
    assert (verdicts(trace), gaps(trace)) == ([], [])


def test_kinks_within_the_step_in_float32():
    kind = function(
        lambda x: (only_float32(x) * 9).sin().abs(),
        lambda g, x: 9 * g * (9 * x).cos() * (9 * x).sin().sign(),
    )
    trace = through(kind, noise(500, 6))
    assert (verdicts(trace), gaps(trace)) == ([], [])


class Dropped(torch.autograd.Function):
    """In place, random, and with a second output that its backward ignores."""

    @staticmethod
    def forward(ctx, x, scale, forgets):
        kept = (torch.rand(x.shape) < 0.7).to(x)
        ctx.kept, ctx.scale, ctx.before, ctx.forgets = kept, scale, x.clone(), forgets
        ctx.mark_dirty(x)
        return x.mul_(kept * scale), ctx.before.mean()

    @staticmethod
    def backward(ctx, incoming, _):
        for_scale = None if ctx.forgets else (incoming * ctx.kept * ctx.before).sum()
        return incoming * ctx.kept * ctx.scale, for_scale, None


def test_each_argument_that_needs_a_gradient_must_get_one():
    def found(scale, forgets):
        trace = probed(lambda m, x: Dropped.apply(m.fc(x), scale(m), forgets)[0])
        assert not gaps(trace)
        return list(trace.findings.details[trace.findings.check == "wrong-gradient"])

    assert found(lambda m: m.alpha, False) == found(lambda m: m.alpha.detach(), True) == []
    (details,) = found(lambda m: m.alpha, True)
    assert "`Dropped.backward` (test_probe_gradients.py:" in details
    assert "gives no gradient for `scale`" in details


def test_a_function_that_is_called_without_gradients():
    with torch.no_grad():
        trace = through(function(torch.square, lambda g, x: g * x))
    assert verdicts(trace) == ["wrong-gradient Custom"]


def test_a_checkpoint_written_by_hand():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x, *weights):
            ctx.module, ctx.inputs = module, (x.detach().requires_grad_(), *weights)
            return module(x)

        @staticmethod
        def backward(ctx, incoming):
            with torch.enable_grad():
                return None, *torch.autograd.grad(ctx.module(ctx.inputs[0]), ctx.inputs, incoming)

    trace = probed(lambda m, x: Recomputed.apply(m.fc, x * m.alpha, *m.fc.parameters()))
    assert (verdicts(trace), gaps(trace)) == ([], [])


@torch.library.custom_op("probed::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, incoming: 2 * incoming * ctx.x**2,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


def test_a_library_op():
    assert verdicts(probed(lambda m, x: cube(m.fc(x)))) == ["wrong-gradient cube"]


def test_what_cannot_be_checked_is_a_gap():
    trace = through(function(torch.sin, lambda g, x: 1 / 0))
    assert "skipped `x` of `Custom`" in gaps(trace)[0]
    assert "ZeroDivisionError" in gaps(trace)[0]


def test_a_model_with_no_custom_function():
    trace = probed(lambda m, x: m.fc(x))
    assert (gaps(trace), "no custom autograd function" in trace.notes[0]) == ([], True)
