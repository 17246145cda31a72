import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from tests.training.detectors.watching import (
    assert_silent,
    data,
    each,
    fit,
    loss_of,
    mlp,
    only_finding,
)


class InADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.heads = {"a": nn.Linear(3, 3)}  # culprit

    def forward(self, x):
        return self.heads["a"](self.body(x))


class Scaled(nn.Module):
    def forward(self, x):
        return self.body(x) * sum(self.scale if isinstance(self.scale, list) else [self.scale])


class ParametersInAList(Scaled):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.scale = [nn.Parameter(torch.ones(3)) for _ in range(2)]  # culprit


class PlainTensor(Scaled):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.scale = torch.ones(3, requires_grad=True)  # culprit


class Cast(Scaled):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.scale = nn.Parameter(torch.ones(3).double()).float()  # culprit


class MadeInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return nn.Linear(3, 3)(self.body(x))  # culprit


@pytest.mark.parametrize(
    ("kind", "module", "words"),
    each(
        (InADict, "heads['a']", "nn.ModuleDict"),
        (ParametersInAList, "scale[0]", "nn.ParameterList"),
        (PlainTensor, "scale", "Wrap it in `nn.Parameter`"),
        (Cast, "scale", "a cast or a move"),
        (MadeInForward, "", "in `__init__`"),
    ),
)
def test_weights_that_parameters_leaves_out(kind, module, words):
    found = only_finding(lambda x: fit(x, SGD(x.parameters(), 0.1)), kind(), "not-in-optimizer")
    assert (found.module, found.iteration) == (module, 0)
    assert words in found.text


def head_left_out(model):
    optimizer = SGD(model[0].parameters(), 0.1)  # culprit
    fit(model, optimizer)


def head_replaced_afterwards(model):
    optimizer = SGD(model.parameters(), 0.1)  # culprit
    model[2] = nn.Linear(8, 3)
    fit(model, optimizer)


def unfrozen_later(model):
    model[2].requires_grad_(False)
    optimizer = SGD([x for x in model.parameters() if x.requires_grad], 0.1)  # culprit
    fit(model, optimizer)
    model[2].requires_grad_(True)
    fit(model, optimizer)


def left_out_by_hand(model):
    for batch in data():
        model.zero_grad()
        loss_of(model, batch).backward()
        for weight in model[0].parameters():
            weight.data.add_(weight.grad, alpha=-0.1)  # culprit


@pytest.mark.parametrize(
    ("loop", "iteration", "words"),
    each(
        (head_left_out, 0, "does not have them"),
        (head_replaced_afterwards, 0, "replaced after it was made"),
        (unfrozen_later, 6, "does not have them"),
        (left_out_by_hand, 0, "writes only to others"),
    ),
)
def test_a_layer_that_the_update_lacks(loop, iteration, words):
    found = only_finding(loop, mlp(), "not-in-optimizer")
    assert (found.module, found.iteration) == ("2", iteration)
    assert words in found.text


def test_an_optimizer_of_another_model():
    def loop(model):
        optimizer = SGD(copy.deepcopy(model).parameters(), 0.1)  # culprit
        fit(model, optimizer)

    assert "another model" in only_finding(loop, mlp(), "not-in-optimizer").text


def test_a_loss_with_weights_of_its_own():
    def loop(model):
        criterion = nn.AdaptiveLogSoftmaxWithLoss(3, 3, [1], div_value=1)
        optimizer = SGD(model.parameters(), 0.1)  # culprit
        for x, y in data():
            optimizer.zero_grad()
            criterion(model(x), y).loss.backward()
            optimizer.step()

    assert only_finding(loop, mlp(), "not-in-optimizer").module.startswith("criterion")


def teacher_in_eval_mode(model):
    teacher, optimizer = mlp().eval(), SGD(model.parameters(), 0.1)
    for x, _ in data(12):
        optimizer.zero_grad()
        F.mse_loss(model(x), teacher(x)).backward()
        optimizer.step()


def target_network_without_detach(model):
    target, optimizer = copy.deepcopy(model), SGD(model.parameters(), 0.1)
    for number, (x, _) in enumerate(data(14), 1):
        optimizer.zero_grad()
        F.mse_loss(model(x), 1 + 0.9 * target(x + 1)).backward()
        optimizer.step()
        if number % 6 == 0:
            target.load_state_dict(model.state_dict())


def one_player_steps_rarely(model):
    often, rarely = SGD(model[2].parameters(), 0.1), SGD(model[0].parameters(), 0.1)
    for number, batch in enumerate(data(12), 1):
        model.zero_grad()
        loss_of(model, batch).backward()
        (often if number % 6 else rarely).step()


def master_weights(model):
    masters = [x.detach().double() for x in model.parameters()]
    optimizer = SGD(masters, 0.1)
    for batch in data():
        model.zero_grad()
        loss_of(model, batch).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.double()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


def collocation_points(model):
    model.points = torch.randn(8, 4, requires_grad=True)
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        field = model(model.points * 2)
        (slope,) = torch.autograd.grad(field.sum(), model.points, create_graph=True)
        (slope.square().mean() + field.square().mean()).backward()
        optimizer.step()


def updated_in_a_hook(model):
    def apply(weight):
        weight.data -= 0.1 * weight.grad

    for weight in model[2].parameters():
        weight.register_post_accumulate_grad_hook(apply)
    fit(model, SGD(model[0].parameters(), 0.1))


def clones_of_meta_learning(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        clone = copy.deepcopy(model)
        clone.zero_grad()
        loss_of(clone, batch).backward()
        for weight, cloned in zip(model.parameters(), clone.parameters(), strict=True):
            weight.grad = cloned.grad
        optimizer.step()


def a_model_for_each_fold(model):
    for fold in (model, mlp(), mlp()):
        fit(fold, SGD(fold.parameters(), 0.1), 4)


@pytest.mark.parametrize(
    "loop",
    each(
        teacher_in_eval_mode,
        target_network_without_detach,
        one_player_steps_rarely,
        master_weights,
        collocation_points,
        updated_in_a_hook,
        clones_of_meta_learning,
        a_model_for_each_fold,
    ),
)
def test_weights_that_are_frozen_or_updated_otherwise_are_no_faults(loop):
    assert_silent(loop, mlp())
