"""A backward pass that raises over its graph gets the same answer from a watch and a recording."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts

pytestmark = pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")


@pytest.fixture(params=["watch", "record"])
def explained(request):
    def explain(model, loop):
        context = getattr(ts.load(model), request.param)()
        with pytest.raises(RuntimeError), context as result:
            loop()
        found = result.findings.iloc[0]
        assert found.severity == "error"
        return found

    return explain


def source(found):
    return linecache.getline(found.file, found.line).strip()


def mlp(features=3):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, features))


def training(model, loss, **options):
    def loop():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for iteration in range(5):
            optimizer.zero_grad()
            loss(iteration).backward(**options)
            optimizer.step()

    return loop


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_recurrent_state_that_keeps_its_graph_is_named(explained, retain_graph):
    model, memory = nn.GRUCell(2, 3), None

    def loss(_):
        nonlocal memory
        memory = model(torch.randn(4, 2), memory)
        return memory.square().mean()

    found = explained(model, training(model, loss, retain_graph=retain_graph))
    assert (found.check, source(found)) == (
        "graph-reused",
        "memory = model(torch.randn(4, 2), memory)",
    )
    assert found.details.startswith("`memory` still has the graph")
    assert ("`optimizer.step()`" in found.details) == retain_graph
    assert "`memory = memory.detach()`" in found.hint


def test_a_state_that_the_model_keeps_in_an_attribute_is_named(explained):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.hidden = nn.RNNCell(2, 3), torch.zeros(4, 3)

        def forward(self, x):
            self.hidden = self.cell(x, self.hidden)
            return self.hidden.sum()

    model = Stateful()
    found = explained(model, training(model, lambda _: model(torch.randn(4, 2))))
    assert found.check == "graph-reused"
    assert "hidden` still has the graph" in found.details


def test_what_was_computed_once_before_the_loop_is_not_to_be_detached_blindly(explained):
    model, x = mlp(), torch.randn(2, 3)
    harmless, temperature = model[0].bias[:3], model[2].bias.exp()
    found = explained(model, training(model, lambda _: ((model(x) + harmless) / temperature).sum()))
    assert found.details.startswith("`temperature` still has the graph")
    assert found.hint.startswith("If gradients are meant to flow through it, compute it again")


def test_a_generators_output_that_both_losses_differentiate_is_named(explained):
    model = nn.ModuleDict({"generator": mlp(), "critic": mlp(1)})

    def loop():
        fake = model.generator(torch.randn(2, 3))
        model.critic(fake).mean().backward()
        model.critic(fake).neg().mean().backward()

    found = explained(model, loop)
    assert found.details.startswith("`fake` still has the graph")
    assert "earlier iteration" not in found.details
    assert "model.generator(" in found.cause


def test_a_graph_that_autograd_grad_has_freed_is_named(explained):
    model = mlp()

    def loop():
        x = torch.randn(2, 3, requires_grad=True)
        scores = model(x)
        torch.autograd.grad(scores.sum(), x)
        scores.square().sum().backward()

    found = explained(model, loop)
    assert found.details.startswith("`scores` still has the graph that the `autograd.grad` at")
    assert "`create_graph=True`" in found.hint


def test_a_checkpoint_is_not_run_again_to_find_the_tensor(explained):
    model, calls = mlp(), []
    model[0].register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))

    def loop():
        hidden = model[2](checkpoint(model[:2], torch.randn(2, 3), use_reentrant=False))
        hidden.sum().backward(retain_graph=True)
        with torch.no_grad():
            model[2].weight.mul_(2)
        hidden.mean().backward()

    assert "model[2].weight.mul_(2)" in explained(model, loop).details
    assert len(calls) == 2


@pytest.mark.parametrize("foreach", [False, True])
def test_the_step_that_overwrote_a_saved_weight_is_named(explained, foreach):
    model = nn.ModuleDict({"actor": mlp(), "critic": mlp(1)})

    def loop():
        critic_optimizer = torch.optim.Adam(model.critic.parameters(), foreach=foreach)
        value = model.critic(model.actor(torch.randn(2, 3)))
        value.square().mean().backward(retain_graph=True)
        critic_optimizer.step()
        for weight in model.critic.parameters():
            weight.data.clamp_(-1, 1)
        value.neg().mean().backward()

    found = explained(model, loop)
    assert (found.check, found.module) == ("backward-error", "critic.2")
    assert found.details.startswith("`critic_optimizer.step()` (test_failed_backward.py:")
    assert "overwrote `critic.2.weight`" in found.details


def test_an_update_by_hand_that_overwrote_a_saved_weight_is_named(explained):
    model = mlp()

    def loop():
        first, second = (model(torch.randn(2, 3)).sum() for _ in range(2))
        first.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        second.backward()

    assert explained(model, loop).details.startswith("`weight -= 0.1 * weight.grad`")


def test_a_write_after_the_loss_to_what_it_had_saved_is_named(explained):
    model = mlp()

    def loss(_):
        probabilities = model(torch.randn(2, 3)).sigmoid()
        total = probabilities.sum()
        probabilities.round_()
        return total

    found = explained(model, training(model, loss))
    assert (found.check, found.op) == ("backward-error", "sigmoid")
    assert "`round_`" in found.hint


CUTS = {
    "detach": lambda scores: scores.detach().mean(),
    "data": lambda scores: scores.data.mean(),
    "argmax": lambda scores: F.l1_loss(scores.argmax(1).float(), torch.ones(2)),
    "item": lambda scores: torch.tensor(scores.mean().item()),
    "numpy": lambda scores: torch.tensor(scores.detach().numpy().mean()),
}


@pytest.mark.parametrize(("op", "start"), [*((op, 0) for op in CUTS), ("argmax", 4), ("data", 4)])
def test_the_op_behind_a_loss_that_does_not_require_grad_is_named(explained, op, start):
    model = mlp()

    def loss(iteration):
        scores = model(torch.randn(2, 3))
        return CUTS[op](scores) if iteration >= start else scores.sum()

    found = explained(model, training(model, loss))
    assert (found.check, found.op) == ("gradient-cut", op)
    assert source(found).startswith(f'"{op}": lambda')


def test_a_target_made_without_gradients_is_not_blamed_for_a_detached_prediction(explained):
    model, teacher = mlp(), mlp()

    def loss(_):
        x = torch.randn(2, 3)
        with torch.no_grad():
            target = teacher(x)
        return F.mse_loss(target, model(x).detach() * 2)

    assert explained(model, training(model, loss)).op == "detach"


@pytest.mark.parametrize("start", [0, 4])
def test_a_frozen_model_is_named_as_why_the_loss_does_not_require_grad(explained, start):
    model = mlp()
    loop = training(model, lambda n: model.requires_grad_(n < start)(torch.randn(2, 3)).sum())
    assert "every parameter behind it is frozen" in explained(model, loop).details


@pytest.mark.parametrize("start", [0, 4])
def test_the_constant_loss_of_a_batch_with_no_targets_is_named(explained, start):
    model = mlp()

    def loss(iteration):
        total = torch.tensor(0.0)
        for scores in model(torch.randn(2, 3))[: 2 * (iteration < start)]:
            total = total + scores.sum()
        return total / 2

    found = explained(model, training(model, loss))
    assert (found.check, source(found)) == ("gradient-cut", "total = torch.tensor(0.0)")
