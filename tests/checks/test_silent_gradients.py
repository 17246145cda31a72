"""A graph that is cut and a gradient that is zero, where one call shows it, and look-alikes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tests.checks.sketches import Net, noise, verdicts

pytestmark = [
    pytest.mark.filterwarnings("ignore:No output of the model"),
    pytest.mark.filterwarnings("ignore:To copy construct", "ignore:Converting a tensor"),
]

X, Y = noise(24, 4), noise(24, 1).abs()


def fit(m, x):
    return F.mse_loss(m.head(m.stem(x).tanh()), Y)


def penalty(m):
    return m.stem.weight.square().sum()


def unrecorded(function, *args):
    with torch.no_grad():
        return function(*args)


def slope_penalty(m, x, create_graph):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(fit(m, x), x, create_graph=create_graph)
    return fit(m, x) + 10 * slope.square().mean()


def distilled(m, x):
    teacher = unrecorded(m.other, x).softmax(1)
    return (teacher * teacher.log()).sum() + -(teacher * m.stem(x).log_softmax(1)).sum()


def variational(m, x, draw):
    mean = m.stem(x)
    code = getattr(torch.distributions.Normal(mean, 1.0), draw)()
    return F.mse_loss(m.head(code), Y) + mean.square().mean()


def policy_gradient(m, x):
    policy = torch.distributions.Normal(m.stem(x), 1.0)
    action = policy.sample()
    return F.mse_loss(m.head(action), Y) - (policy.log_prob(action) * Y).mean()


def by_hand_logsumexp(m, x):
    scores = m.stem(x)
    top = scores.max().detach()
    return top + (scores - top).exp().sum().log()


def logged(m, x):
    loss, spare = fit(m, x), m.other(x)
    spare.mean().item(), loss.item(), spare.detach().numpy()
    return loss + 0.5


def marked(loss):
    loss.requires_grad = True
    return loss


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


# Each is a forward pass, and the op that cuts it or None.
CUTS = {
    "data": (lambda m, x: F.mse_loss(m.head(m.stem(x)).data, Y).requires_grad_(), "data"),
    "marked by attribute": (lambda m, x: marked(fit(m, x).detach()) / 2, "detach"),
    "copied": (lambda m, x: torch.tensor(fit(m, x), requires_grad=True), "tensor"),
    "a number, copied": (lambda m, x: torch.tensor(fit(m, x).item(), requires_grad=True), "item"),
    "a Variable": (lambda m, x: torch.autograd.Variable(fit(m, x), requires_grad=True), "mse_loss"),
    "a Variable of what is cut already": (
        lambda m, x: torch.autograd.Variable(m.stem(x).argmax(1).float().std(), requires_grad=True),
        "argmax"),
    "sampled": (lambda m, x: variational(m, x, "sample"), "normal"),
    "reparameterised": (lambda m, x: variational(m, x, "rsample"), None),
    "a policy gradient": (policy_gradient, None),
    "argmax": (lambda m, x: F.mse_loss(m.stem(x).argmax(1).float(), Y[:, 0]), "argmax"),
    "cast": (lambda m, x: (m.head(m.stem(x)).long() - Y).abs().mean(), "long"),
    "output": (lambda m, x: m.stem(x).detach().tanh(), "detach"),
    "through NumPy": (
        lambda m, x: torch.from_numpy(np.tanh(m.stem(x).detach().numpy())).mean(), "numpy"),
    "term, detached": (lambda m, x: fit(m, x) + 0.1 * penalty(m).detach(), "detach"),
    "term of .data": (lambda m, x: fit(m, x) + sum(p.data.norm() for p in m.parameters()), "data"),
    "term, a number": (lambda m, x: fit(m, x) + 0.03 * penalty(m).item(), "item"),
    "term, a sum of numbers": (
        lambda m, x: fit(m, x) + 1e-3 * sum(float(p.norm()) for p in m.parameters()), "float"),
    "term, a list": (lambda m, x: fit(m, x) + torch.tensor([penalty(m)] * 2).mean(), "tensor"),
    "term, taken off": (lambda m, x: fit(m, x) - 0.01 * m.stem(x).detach().std(), "detach"),
    "term, in place": (lambda m, x: fit(m, x).add_(unrecorded(penalty, m)), "no_grad"),
    "term, stacked": (lambda m, x: torch.stack([fit(m, x), penalty(m).data]).sum(), "data"),
    "term, thresholded": (lambda m, x: fit(m, x) + (m.other(x) > 0).float().mean(), "gt"),
    "term, by NumPy": (
        lambda m, x: fit(m, x) + np.abs(m.other(x).detach().numpy()).mean(), "numpy"),
    "penalty on a slope": (lambda m, x: slope_penalty(m, x, False), "grad"),
    "with create_graph": (lambda m, x: slope_penalty(m, x, True), None),
    "detached features": (lambda m, x: F.mse_loss(m.head(m.stem(x).detach()), Y), None),
    "a detached target": (lambda m, x: F.mse_loss(m.stem(x), m.other(x).detach()), None),
    "a baseline": (lambda m, x: (m.stem(x) - unrecorded(m.other, x)).mean(), None),
    "a teacher's entropy": (distilled, None),
    "a stable logsumexp": (by_hand_logsumexp, None),
    "straight through": (
        lambda m, x: (s := fit(m, x)) + ((m.stem(x) > 0).float().mean() - s).detach(), None),
    "a term with no value": (lambda m, x: fit(m, x) + (p := penalty(m)) + -p.detach(), None),
    "weighted by itself": (lambda m, x: (loss := fit(m, x)) / loss.item(), None),
    "logged": (logged, None),
    "zeros like a result": (lambda m, x: (y := fit(m, x)) + torch.zeros_like(y), None),
    "a custom function": (lambda m, x: fit(m, x).add_(Doubled.apply(penalty(m))), None),
    "a checkpoint": (
        lambda m, x: fit(m, x) + checkpoint(torch.mean, m.other(x), use_reentrant=True), None),
    "predicted classes": (lambda m, x: m.stem(x).argmax(1), None),
    "inference": (lambda m, x: unrecorded(m.stem, x), None),
}  # fmt: skip

# The same for the op that leaves a layer no gradient.
ZEROS = {
    "dead output": (lambda m, x: F.mse_loss((m.head(m.stem(x)) - 50).relu(), Y), "relu"),
    "dead layer": (lambda m, x: m.head(F.relu(m.stem(x) - 50, inplace=True)), "relu"),
    "saturated": (lambda m, x: m.head((m.stem(x) + 50).tanh()), "tanh"),
    "clamped": (lambda m, x: m.head(m.stem(x).clamp(40, 50)), "clamp"),
    "rounded": (lambda m, x: m.head(m.stem(x).round()), "round"),
    "binary weights": (lambda m, x: m.head(F.linear(x, m.stem.weight.sign())), "sign"),
    "two zero factors": (lambda m, x: m.stem(x) + x @ m.down @ m.up, "matmul"),
    "softmax of one score": (lambda m, x: m.head(m.stem(x)).softmax(-1) * x, "softmax"),
    "one class": (
        lambda m, x: F.cross_entropy(m.head(m.stem(x)), Y[:, 0].long() * 0), "cross_entropy"),
    "softmax of one sample": (lambda m, x: m.stem(x[:1]).softmax(0), None),
    "a zero input": (lambda m, x: m.stem(x) + m.other(torch.zeros_like(x)), None),
    "one zero factor": (lambda m, x: m.stem(x) + m.other(x)[:, :2] @ m.up, None),
    "rounded, straight through": (
        lambda m, x: m.head((h := m.stem(x)) + (h.round() - h).detach()), None),
    "a dead branch beside a live one": (
        lambda m, x: m.head((h := m.stem(x)) + (h - 50).relu()), None),
    "one dead unit": (lambda m, x: m.other(x) + (m.head(m.stem(x)) - 50).relu(), None),
    "a hinge that is met": (lambda m, x: (m.stem(x) - 50).relu().mean(), None),
    "a term with no weight": (lambda m, x: fit(m, x) + 0 * m.other(x).square().mean(), None),
    "a masked branch": (lambda m, x: m.stem(x) + m.other(x) * (x[:, :1] > 50), None),
}  # fmt: skip


def model(body):
    torch.manual_seed(0)
    layers = {"stem": nn.Linear(4, 16), "other": nn.Linear(4, 16), "head": nn.Linear(16, 1)}
    down, up = nn.Parameter(torch.zeros(4, 2)), nn.Parameter(torch.zeros(2, 16))
    return Net(body, down=down, up=up, **layers)


def found_in(forward):
    trace = ts.trace(model(forward), X)
    assert trace.error is None
    return verdicts(trace.backward())


@pytest.mark.parametrize("name", CUTS)
def test_cuts(name):
    forward, op = CUTS[name]
    assert found_in(forward) == ([f"gradient-cut {op}"] if op else [])


@pytest.mark.parametrize("name", ZEROS)
def test_zero_gradients(name):
    forward, op = ZEROS[name]
    assert found_in(forward) == ([f"zero-gradient {op}"] if op else [])


def test_a_cut_loss_is_one_row_that_names_the_layers_and_needs_no_backward():
    (found,) = ts.trace(model(CUTS["data"][0]), X).findings.itertuples()
    assert found.details.startswith("`.data` leaves the graph behind, so no gradient of the loss")
    assert "`stem` and `head`" in found.details


def test_no_grad_is_blamed_at_its_own_line():
    (found,) = ts.trace(model(CUTS["term, in place"][0]), X).findings.itertuples()
    assert found.line == unrecorded.__code__.co_firstlineno + 1


def test_a_loss_outside_the_model_is_checked_at_its_backward():
    net = model(lambda m, x: m.stem(x))
    with ts.load(net).record() as trace:
        (net(X).square().mean() + penalty(net).item()).backward()
    assert verdicts(trace) == ["gradient-cut item"]


def test_a_quantised_model_in_eval_mode_may_round():
    assert verdicts(ts.trace(model(ZEROS["rounded"][0]).eval(), X).backward()) == []
