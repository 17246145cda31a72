"""Loops with two networks, or with something other than the model to train."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from tests.training.detectors.watching import (
    assert_silent,
    data,
    each,
    loss_of,
    mlp,
    only_finding,
)


def players():
    return nn.ModuleDict({"maker": mlp(nn.BatchNorm1d(8)), "critic": nn.Linear(3, 1)})


def turns(model, count=6, clears=True):
    """Trains the critic, and yields the maker's optimizer, its sample and the critic's labels."""
    optimizers = [SGD(x.parameters(), 0.1) for x in model.values()]
    for x, _ in data(count):
        real, fake = torch.ones(8, 1), model.maker(x)
        loss = F.binary_cross_entropy_with_logits(model.critic(x[:, :3]), real)
        loss = loss + F.binary_cross_entropy_with_logits(model.critic(fake.detach()), 1 - real)
        if clears:
            optimizers[1].zero_grad()
        loss.backward()  # culprit
        optimizers[1].step()
        optimizers[0].zero_grad()
        yield optimizers[0], fake, real


def fooling(model, fake, real):
    return F.binary_cross_entropy_with_logits(model.critic(fake), real)


def labels_are_shared(model, clears=True):
    for optimizer, fake, real in turns(model, clears=clears):
        fooling(model, fake, real).backward()
        optimizer.step()


def critic_is_not_cleared(model):
    labels_are_shared(model, clears=False)


def maker_has_no_backward(model):
    for optimizer, fake, real in turns(model):
        loss = fooling(model, fake, real)
        optimizer.step()  # culprit
        loss.item()


def sample_is_rounded(model):
    for optimizer, fake, real in turns(model, 8):
        fooling(model, fake.round(), real).backward()  # culprit
        optimizer.step()


def maker_is_left_in_eval(model):
    for optimizer, fake, real in turns(model):
        fooling(model, fake, real).backward()
        optimizer.step()
        model.maker.eval()  # culprit
        with torch.no_grad():
            model.maker(torch.randn(2, 4))


@pytest.mark.parametrize(
    ("loop", "check", "words"),
    each(
        (critic_is_not_cleared, "gradients-not-cleared", "of `critic`"),
        (maker_has_no_backward, "gradient-cut", "`backward` never ran"),
        (sample_is_rounded, "zero-gradient", "`maker.0`"),
        (maker_is_left_in_eval, "wrong-mode", "`maker` is trained in eval mode"),
    ),
)
def test_a_fault_of_one_player(loop, check, words):
    assert words in only_finding(loop, players(), check).text


def class_is_recovered_from_a_sample(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _, y in data(6, size=16):
        fake = model.maker(torch.cat([torch.randn(16, 3), y[:, None]], 1))
        optimizer.zero_grad()
        F.mse_loss(model.critic(fake)[:, 0], y.float()).backward()
        optimizer.step()


@pytest.mark.parametrize("loop", each(labels_are_shared, class_is_recovered_from_a_sample))
def test_healthy_players(loop):
    assert_silent(loop, players())


def input_is_optimised(model):
    x, y = data(1)[0]
    optimizer = SGD([x := x.clone().requires_grad_()], 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(model, (x, y)).backward()
        optimizer.step()


def weights_are_attacked_between_passes(model):
    optimizer, weight = SGD(model.parameters(), 0.1), model[0].weight
    for batch in data(4):
        loss_of(model, batch).backward()
        original = weight.data.clone()
        for _ in range(2):
            weight.data.add_(0.01 * weight.grad.sign())
            loss_of(model, batch).backward()
        weight.data = original
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("loop", each(input_is_optimised, weights_are_attacked_between_passes))
def test_an_attack_is_no_fault(loop):
    assert_silent(loop, mlp())


def student_is_detached(model):
    optimizer = SGD(model[0].parameters(), 0.1)
    for x, _ in data(4):
        with torch.no_grad():
            taught = model[1](x)
        loss = F.mse_loss(model[0](x).detach(), taught.requires_grad_())  # culprit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_a_student_is_not_taken_for_its_teacher():
    only_finding(student_is_detached, nn.ModuleList([mlp(), mlp()]), "gradient-cut")
