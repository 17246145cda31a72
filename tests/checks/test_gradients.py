"""`trace.backward()` agrees with torch, leaves no marks and blames the forward op."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tests.checks.sketches import Net, noise, verdicts

X = noise(4, 4)
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)
ROW = torch.ones(4, 4, dtype=torch.bool).triu()
MODES = pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root = x.sqrt()
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


def distances(y):
    return (y[:, None] - y).square().sum(-1).sqrt()


def overwritten(y):
    gate = y.sigmoid()
    gate[0] *= 2
    return gate


# Each follows a linear layer. The op to blame, or None.
CASES = {
    "sqrt": (distances, "sqrt"),
    "pow": (lambda y: (y - y.detach()).square() ** 0.5, "pow"),
    "norm by hand": (lambda y: (y * 0).pow(2).sum().sqrt(), "sqrt"),
    "acos": (lambda y: (y / y.abs()).acos(), "acos"),
    "where, log": (lambda y: torch.where(y > 0, (y * (y > 0)).log(), 0), "log"),
    "where, sqrt": (lambda y: torch.where(y > 0, y.sqrt(), 0), "sqrt"),
    "where, div": (lambda y: torch.where(FUTURE, y / FUTURE, 0), "div"),
    "where, exp": (lambda y: torch.where(y < 0, (999 * y).exp(), y), "exp"),
    "cleaned too late": (lambda y: y.sqrt().nan_to_num(), "sqrt"),
    "masked row": (lambda y: (y + torch.where(ROW, -torch.inf, 0)).softmax(-1)[1:], "softmax"),
    "missing targets": (lambda y: (y - X.sqrt()).square().nanmean(), "square"),
    "eigh": (lambda y: torch.linalg.eigh(y * 0 + torch.eye(4))[1], "eigh"),
    "custom function": (lambda y: Root.apply(y * 0), "Root"),
    "in place": (lambda y: (y * 0).sqrt_(), "sqrt_"),
    "in place on a view": (lambda y: (y * 0)[1:].sqrt_(), "sqrt_"),
    "checkpoint": (lambda y: checkpoint(distances, y, use_reentrant=False), "sqrt"),
    "reentrant checkpoint": (lambda y: checkpoint(distances, y, use_reentrant=True), "sqrt"),
    "a harmless one comes later": (
        lambda y: distances(y).sum() + y.relu().sqrt().pow(1).sum(), "sqrt"),
    "a harmless one joins it": (
        lambda y: (r := y.relu()).sqrt() + (r - r.detach()).abs() ** 0.5, "pow"),
    "stopped by relu": (lambda y: y.relu().sqrt(), None),
    "stopped by clamp": (lambda y: y.clamp(min=1e-6).log(), None),
    "stopped by masked_fill": (
        lambda y: y.masked_fill(ROW, -torch.inf).softmax(-1).nan_to_num(), None),
    "epsilon": (lambda y: (y * 0 + 1e-8).sqrt(), None),
    "norm of zeros": (lambda y: (y * 0).norm(dim=1) + torch.cdist(y, y), None),
    "safe where": (lambda y: torch.where(y > 0, y.where(y > 0, 1).log(), 0), None),
    "detached": (lambda y: y * distances(y.detach()), None),
    "masked logits": (lambda y: y.masked_fill(FUTURE, -torch.inf).log_softmax(-1), None),
    "complex": (lambda y: torch.fft.rfft(y), None),
    "ids beside it": (lambda y: (y.argmax(), y), None),
}  # fmt: skip


def after_linear(function):
    return Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(4, 4))


def mlp():
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU(True), nn.Linear(6, 2)
    return nn.Sequential(*layers)


def check_norms(trace, model, loss):
    expected = torch.autograd.grad(loss, list(model.parameters()))
    norms = [x.norm().item() for x in expected]
    assert list(trace.gradients["norm"]) == pytest.approx(norms, rel=1e-3, abs=1e-5)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@MODES
@pytest.mark.parametrize("name", CASES)
def test_a_bad_gradient_is_tied_to_its_forward_op(name, mode):
    function, op = CASES[name]
    model = after_linear(function)
    with mode():
        trace = ts.trace(model, X)
        assert verdicts(trace) == []
        assert verdicts(trace.backward()) == ([f"nonfinite-gradient {op}"] if op else [])
    assert model.fc.weight.grad is None
    assert (trace.gradients.status == "nonfinite").any() == bool(op)


@pytest.mark.parametrize(
    ("function", "op", "writer"),
    [
        (lambda y: y.exp().add_(1), "exp", "add_"),
        (overwritten, "sigmoid", "mul_"),
        (lambda y: y.exp().narrow(1, 0, 2).add_(1), "exp", "add_"),
        (lambda y: y.exp().float().add_(1), "exp", "add_"),
        (lambda y: ((z := y.exp()).T.contiguous().mul_(2), z.add_(1))[1], "exp", "add_"),
        (lambda y: ((z := y.exp()).data.mul_(2), z.add_(1))[1], "exp", "add_"),
        (lambda y: y.square() + F.relu(y, inplace=True), "square", "relu"),
    ],
)
def test_a_saved_tensor_that_was_overwritten(function, op, writer):
    trace = ts.trace(after_linear(function), X).backward()
    assert verdicts(trace) == [f"backward-error {op}"]
    assert trace.steps.op[trace.findings.cause_step[0]] == writer


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (lambda y: y.exp().add_(1), "Use `add` in place of `add_`"),
        (lambda y: y.exp().zero_(), "Write to a `clone`"),
        (lambda y: y.square() + F.relu(y, inplace=True), "Pass `inplace=False`"),
        (distances, "epsilon"),
        (lambda y: (y * 0 + 1e-30).log() * 1e20, "Find out why"),
        (lambda y: torch.linalg.eigh(y * 0 + torch.eye(4))[1], "`eigvalsh`"),
        (lambda y: (y.abs() * 1e-3 + 1e-3).log() * 1e37, ""),  # an overflow, far from the pole
    ],
)
def test_a_hint_is_given_only_where_the_run_bears_it_out(function, hint):
    (given,) = ts.trace(after_linear(function), X).backward(torch.sum).findings.hint
    assert hint in given if hint else not given


def test_a_forward_nan_is_not_reported_twice():
    assert verdicts(ts.trace(after_linear(torch.sqrt), X).backward()) == ["nonfinite sqrt"]


def test_a_nan_input_that_is_cleaned_too_late():
    trace = ts.trace(after_linear(torch.nan_to_num), X.sqrt()).backward()
    assert verdicts(trace) == ["nonfinite-gradient linear input"]


def test_a_nan_from_the_loss_function():
    trace = ts.trace(nn.Linear(4, 4), X).backward(lambda y: distances(y).sum())
    assert "`loss`" in trace.findings.cause[0]


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda y: y, lambda y: y.square().sum()),
        (lambda y: SimpleNamespace(logits=y, loss=y.square().sum()), None),
        (lambda y: {"aux": y.mean(), "loss": y.square().sum()}, None),
        (lambda y: (y, y.square().sum()), None),
    ],
)
def test_the_choice_of_loss(wrap, loss):
    model = after_linear(wrap)
    check_norms(ts.trace(model, X).backward(loss), model, model.fc(X).square().sum())


def test_the_default_cotangent_is_fixed_and_survives_a_softmax():
    trace = ts.trace(after_linear(lambda y: y.softmax(-1)), X)
    first = trace.backward().gradients
    assert first["norm"].min() > 1e-3
    assert trace.backward().gradients.equals(first)


@MODES
def test_gradients_match_torch_and_nothing_is_touched(mode):
    model = mlp()
    twin, seed = copy.deepcopy(model), torch.get_rng_state()
    hidden = twin[0](X)
    loss = twin[1:](hidden).square().sum()
    torch.set_rng_state(seed)
    with mode():
        trace = ts.trace(model, X)
    model[0].bias.grad, before = torch.ones(6), copy.deepcopy(model.state_dict())
    seed = torch.get_rng_state()

    trace.backward(lambda y: y.square().sum())
    [expected] = torch.autograd.grad(loss, hidden, retain_graph=True)
    assert trace.steps.grad_std[0] == pytest.approx(expected.std().item(), rel=1e-4)
    check_norms(trace, twin, loss)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, seed))
    assert model[0].weight.grad is None
    assert model[0].bias.grad.tolist() == [1] * 6


def test_before_and_after_the_users_own_backward():
    model = mlp().eval()
    trace = ts.trace(model, X)
    first = trace.backward().gradients
    trace.output.sum().backward()
    theirs = model[0].weight.grad.clone()
    assert trace.backward().gradients.equals(first)
    assert model[0].weight.grad.equal(theirs)


def test_a_train_step_in_a_record_body():
    scope = ts.load(model := mlp().eval())
    with scope.record() as trace:
        model(X).square().sum().backward()
    check_norms(trace.backward(lambda y: y.square().sum()), model, model(X).square().sum())


def steep():
    return Net(lambda m, x: (m.fc(x) * 0).sqrt(), fc=nn.Linear(4, 4))


def test_a_bad_gradient_from_the_users_own_backward():
    scope = ts.load(model := steep())
    with scope.record() as trace:
        model(X).sum().backward()
        model.zero_grad()
    assert verdicts(trace) == ["nonfinite-gradient backward"]
    assert "`fc.weight` and `fc.bias`" in trace.findings.details[0]
    assert verdicts(trace.backward(torch.sum)) == ["nonfinite-gradient sqrt"]


def test_a_bad_gradient_that_an_optimizer_reads_is_one_finding():
    scope = ts.load(model := steep())
    with scope.record() as trace:
        model(X).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert verdicts(trace) == ["nonfinite-gradient backward"]


def test_a_scaler_expects_bad_gradients():
    scope, scaler = ts.load(model := steep()), torch.amp.GradScaler("cpu")
    with scope.record() as trace:
        scaler.scale(model(X).sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters()))
    assert verdicts(trace) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = Net(
        lambda m, x: checkpoint(m.mlp, m.fc(x), use_reentrant=reentrant).square().sum(),
        fc=nn.Linear(4, 4),
        mlp=mlp(),
    )
    twin, seed = copy.deepcopy(model), torch.get_rng_state()
    trace = ts.trace(model, X).backward()
    torch.set_rng_state(seed)
    check_norms(trace, twin, twin.mlp(twin.fc(X)).square().sum())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("padding", [None, torch.tensor([[False] * 3, [False, False, True]])])
def test_the_fused_encoder_is_replayed_unfused(padding):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    with torch.no_grad():
        trace = ts.trace(model, noise(2, 3, 4), src_key_padding_mask=padding)
    assert verdicts(trace.backward()) == []
    assert set(trace.gradients.status) == {"ok"}


def test_unused_and_frozen_parameters_are_in_the_table_only():
    layers = {name: nn.Linear(4, 4, bias=False) for name in ("ok", "zero", "frozen", "unused")}
    layers["frozen"].requires_grad_(False)
    model = Net(lambda m, x: m.frozen(m.ok(x)) + 0 * m.zero(x), **layers)
    trace = ts.trace(model, X).backward()
    assert list(trace.gradients.status) == list(layers)
    assert verdicts(trace) == []


@MODES
def test_gradient_hooks_fire_and_idle_steps_have_a_gradient(mode):
    scope = ts.load(mlp().eval())
    scope.hook("4", on="grad")
    with mode():
        trace = scope.run(X)
    trace.backward(lambda y: y.sum())
    assert trace.tensors["4"].eq(1).all()
    assert trace.steps.grad_std.notna().all()


def test_a_function_is_differentiated_by_its_inputs():
    assert verdicts(ts.trace(distances, X).backward()) == ["nonfinite-gradient sqrt"]


def test_healthy_pretrained_models_have_no_finding(real_model):
    model, inputs = real_model
    trace = ts.trace(model, **inputs).backward()
    assert verdicts(trace) == []
    assert (trace.gradients.status == "ok").mean() > 0.8
