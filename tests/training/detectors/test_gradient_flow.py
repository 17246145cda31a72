"""Gradients that are cut off or stay zero in a loop, and the designs that look the same."""

import copy
import linecache
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tests.checks.sketches import Net, noise
from tests.training.detectors.small_loops import rows, trained

pytestmark = [
    pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning"),
    pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Converting a tensor"),
]

X, Y = noise(12, 16, 4), noise(16, 1)


def fit(m, hidden):
    return F.mse_loss(m.head(hidden), Y)


def unrecorded(function, *args):
    with torch.no_grad():
        return function(*args)


def averaged_by_hand(m, x, step):
    unrecorded(lambda: [p.data.mul_(0.9) for p in m.twin.parameters()])
    return fit(m, m.stem(x) + m.twin(x).detach())


def attended(m, x, keys):
    query, key = m.stem(x)[:, None], m.twin(x[:, None] + torch.arange(keys)[:, None])
    return fit(m, F.scaled_dot_product_attention(query, key, key)[:, 0])


def squashed(m, x, step):
    hidden = m.stem(x)
    for _ in range(9):
        hidden = hidden.sigmoid()
    return fit(m, hidden)


# Each is a loss from the model, a batch and the step, and its finding or None.
CASES = {
    "detached features": (lambda m, x, t: fit(m, m.stem(x).detach()), "gradient-cut detach"),
    "no_grad": (lambda m, x, t: fit(m, unrecorded(m.stem, x)), "gradient-cut no_grad"),
    "NumPy": (
        lambda m, x, t: fit(m, torch.from_numpy(np.tanh(m.stem(x).detach().numpy()))),
        "gradient-cut numpy"),
    "a list": (lambda m, x, t: fit(m, torch.tensor(m.stem(x).tolist())), "gradient-cut tolist"),
    "a Variable": (lambda m, x, t: fit(m, Variable(m.stem(x))), "gradient-cut linear"),
    "a hard router": (
        lambda m, x, t: fit(m, m.stem(x) * F.one_hot(m.twin(x).argmax(1), 8)),
        "gradient-cut argmax"),
    "a weight's data": (
        lambda m, x, t: fit(m, F.linear(x, m.stem.weight.data)), "gradient-cut data"),
    "the loss as a number": (
        lambda m, x, t: torch.tensor(fit(m, m.stem(x)).item(), requires_grad=True),
        "gradient-cut item"),
    "a term as a number": (
        lambda m, x, t: fit(m, m.stem(x)) + 0.1 * m.twin(x).abs().mean().item(),
        "gradient-cut item"),
    "a parameter as a number": (
        lambda m, x, t: math.exp(m.scale.item()) * fit(m, m.stem(x)), "gradient-cut item"),
    "a matrix of parameters": (
        lambda m, x, t: fit(m, m.stem(x @ torch.Tensor([[m.scale.cos(), 0, 0, m.scale]] * 4))),
        "gradient-cut float"),
    "another path": (lambda m, x, t: fit(m, (h := m.stem(x)) * h.detach()), None),
    "a target network": (
        lambda m, x, t: F.mse_loss(m.stem(x), unrecorded(m.twin, x)), None),
    "a part in eval mode": (lambda m, x, t: fit(m, unrecorded(m.stem.eval(), x)), None),
    "a checkpoint": (
        lambda m, x, t: checkpoint(lambda h: fit(m, h) + h.std(), m.stem(x), use_reentrant=True),
        None),
    "an average": (averaged_by_hand, None),
    "a warm-up": (lambda m, x, t: fit(m, m.stem(x).detach() if t < 4 else m.stem(x)), None),
    "an idle head": (lambda m, x, t: (m.twin(x).mean().item(), fit(m, m.stem(x)))[1], None),

    "dead": (lambda m, x, t: fit(m, (m.stem(x) - 50).relu()), "zero-gradient relu"),
    "dying": (lambda m, x, t: fit(m, (m.stem(x) - 50 * (t > 5)).relu()), "zero-gradient relu"),
    "saturated": (lambda m, x, t: fit(m, (m.stem(x) + 9).tanh()), "zero-gradient tanh"),
    "a saturated output": (
        lambda m, x, t: F.mse_loss((m.head(m.stem(x)) + 25).sigmoid(), Y),
        "zero-gradient sigmoid"),
    "saturated gates": (
        lambda m, x, t: fit(m, m.gates(x[:, :1] + 1e5)[0]), "zero-gradient lstm"),
    "a recurrent layer": (lambda m, x, t: fit(m, m.gates(x[:, :1] * 0)[0]), None),
    "a chain": (squashed, "zero-gradient sigmoid"),
    "rounded": (lambda m, x, t: F.l1_loss(m.head(m.stem(x)).round(), Y), "zero-gradient round"),
    "clamped": (lambda m, x, t: fit(m, m.stem(x).clamp(max=-50) / 50), "zero-gradient clamp"),
    "times zero": (lambda m, x, t: fit(m, m.stem(x) + (1 // 2) * m.twin(x)), "zero-gradient mul"),
    "a loss times zero": (lambda m, x, t: fit(m, m.stem(x)) * 0.0, "zero-gradient mul"),
    "all masked": (
        lambda m, x, t: (m.stem(x).square() * (x[:, :1] > 50)).mean(), "zero-gradient mul"),
    "all dropped": (lambda m, x, t: fit(m, F.dropout(m.stem(x), 1.0)), "zero-gradient dropout"),
    "zero input": (lambda m, x, t: fit(m, m.stem(x.abs() // 255)), "zero-gradient linear"),
    "all zero": (lambda m, x, t: fit(m, m.stem(x) + m.up(m.down(x))), "zero-gradient linear"),
    "underflow": (
        lambda m, x, t: 1e-7 * m.stem(x).half().float().square().mean(), "zero-gradient float"),
    "one score": (
        lambda m, x, t: F.mse_loss(m.head(m.stem(x)).softmax(1), Y), "zero-gradient softmax"),
    "one key": (
        lambda m, x, t: attended(m, x, 1), "zero-gradient scaled_dot_product_attention"),
    "two keys": (lambda m, x, t: attended(m, x, 2), None),
    "a zero start": (lambda m, x, t: fit(m, m.stem(x) + m.up(m.twin(x)[:, :2])), None),
    "a term that warms up": (
        lambda m, x, t: fit(m, m.stem(x)) + 0 * m.twin(x).square().mean(), None),
    "a branch that fades in": (lambda m, x, t: fit(m, m.stem(x) + (t > 4) * m.twin(x)), None),
    "free bits": (
        lambda m, x, t: fit(m, m.stem(x)) + m.twin(x).square().mean().clamp(min=50), None),
    "a hinge that is met": (lambda m, x, t: (m.stem(x) - 50).relu().mean(), None),
    "a task with no labels": (
        lambda m, x, t: fit(m, m.stem(x)) + (m.twin(x) * (x[:, :1] > 50)).square().mean(), None),
    "a bias before a norm": (
        lambda m, x, t: fit(m, F.batch_norm(m.stem(x), None, None, training=True)), None),
}  # fmt: skip


def layers():
    torch.manual_seed(0)
    made = {"stem": nn.Linear(4, 8), "twin": nn.Linear(4, 8), "head": nn.Linear(8, 1)}
    made |= {"down": nn.Linear(4, 2, bias=False), "up": nn.Linear(2, 8, bias=False)}
    for name in ("down", "up"):
        nn.init.zeros_(made[name].weight)
    return made | {"scale": nn.Parameter(torch.zeros(())), "gates": nn.LSTM(1, 8)}


IN_THE_LOOP = ["no_grad", "NumPy", "a Variable", "a term as a number", "a checkpoint", "dead"]


@pytest.mark.parametrize(
    ("name", "where"), [*((x, "model") for x in CASES), *((x, "loop") for x in IN_THE_LOOP)]
)
def test_gradient_flow(name, where):
    loss, expected = CASES[name]
    model = Net(loss, **layers())
    run = model if where == "model" else lambda *args: loss(model, *args)
    steps = 12 if name in ("dying", "a branch that fades in") else 5
    assert rows(trained(model, lambda t: run(X[t], t), steps)) == ([expected] if expected else [])


def test_a_reentrant_checkpoint_of_plain_data():
    model = Net(lambda m, x: fit(m, checkpoint(m.stem, x, use_reentrant=True)), **layers())
    assert list(trained(model, lambda t: model(X[t]), 3).hint.str[:27]) == [
        "Pass `use_reentrant=False`."
    ]


def test_a_cut_names_its_line_and_the_layers_within_three_iterations():
    model = Net(CASES["no_grad"][0], **layers())
    (found,) = trained(model, lambda t: model(X[t], t), 3).itertuples()
    assert (found.iteration, found.module) == (0, "stem")
    assert found.line == unrecorded.__code__.co_firstlineno + 1
    assert "no gradient reaches `stem`, which the optimizer holds" in found.details


def test_a_probe_may_read_detached_features():
    model = Net(CASES["detached features"][0], **layers())
    assert rows(trained(model, lambda t: model(X[t], t), 4, model.head.parameters())) == []


def test_measuring_the_gradients_changes_no_result():
    model = Net(CASES["saturated"][0], **layers())
    plain = copy.deepcopy(model)
    assert rows(trained(model, lambda t: model(X[t], t), 3)) == ["zero-gradient tanh"]
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    for step in range(3):
        optimizer.zero_grad()
        plain(X[step], step).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_steps_without_a_backward():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ts.load(model).watch() as watch:
        for x in X[:4]:
            F.mse_loss(model(x), Y)
            optimizer.step()
    assert rows(watch.findings) == ["gradient-cut step"]


@pytest.mark.parametrize("is_fresh", [False, True], ids=["one forward", "two forwards"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, []), ("detach", ["gradient-cut detach"]), ("dead", ["zero-gradient relu"])],
)
def test_a_generator(fault, expected, is_fresh):
    torch.manual_seed(0)
    maker = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    nn.init.constant_(maker[0].bias, -50 if fault == "dead" else 0)
    critic = nn.Linear(4, 1)
    for_maker, for_critic = (torch.optim.SGD(x.parameters(), 0.01) for x in (maker, critic))
    criterion = nn.BCEWithLogitsLoss()
    real, false = torch.ones(16, 1), torch.zeros(16, 1)
    with ts.load(nn.ModuleList([maker, critic])).watch() as watch:
        for x in X[:5]:
            fake = maker(torch.randn(16, 4))
            for_critic.zero_grad()
            (criterion(critic(x), real) + criterion(critic(fake.detach()), false)).backward()
            for_critic.step()
            fake = maker(torch.randn(16, 4)) if is_fresh else fake
            for_maker.zero_grad()
            criterion(critic(fake.detach() if fault == "detach" else fake), real).backward()
            for_maker.step()
    assert rows(watch.findings) == expected
    if fault == "detach":  # and not the one that the critic's loss needs
        assert "if fault" in linecache.getline(__file__, watch.findings.line[0])
