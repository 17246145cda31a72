import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

from tests.training.detectors.watching import assert_silent, data, each, loss_of, mlp, only_finding


def never_cleared(model):
    optimizer = Adam(model.parameters(), fused=True)
    for batch in data():
        loss_of(model, batch).backward()  # culprit
        optimizer.step()


def cleared_once_per_epoch(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        for batch in data(2):
            loss_of(model, batch).backward()  # culprit
            optimizer.step()


def never_cleared_by_hand(model):
    for batch in data():
        loss_of(model, batch).backward()  # culprit
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad.data


def one_of_two_optimizers_is_not_cleared(model):
    first, second = SGD(model[0].parameters(), 0.1), SGD(model[2].parameters(), 0.1)
    for batch in data():
        first.zero_grad()
        loss_of(model, batch).backward()  # culprit
        first.step()
        second.step()


def closure_without_clearing(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())  # culprit


@pytest.mark.parametrize(
    ("loop", "module"),
    each(
        (never_cleared, ""),
        (cleared_once_per_epoch, ""),
        (never_cleared_by_hand, ""),
        (one_of_two_optimizers_is_not_cleared, "2"),
        (closure_without_clearing, ""),
    ),
)
def test_gradients_that_are_applied_again(loop, module):
    found = only_finding(loop, mlp(), "gradients-not-cleared")
    assert (found.iteration, found.module) == (1, module)


def cleared_before_the_step(model):
    optimizer = SGD(model.parameters(), 0.1, weight_decay=0.1)
    for batch in data():
        loss_of(model, batch).backward()
        model.zero_grad(set_to_none=False)  # culprit
        optimizer.step()


def stepped_before_backward(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        optimizer.zero_grad()  # culprit
        optimizer.step()
        loss_of(model, batch).backward()


def step_without_brackets(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data(4):
        optimizer.zero_grad()
        loss_of(model, batch).backward()  # culprit
        optimizer.step  # noqa: B018


def neither_step_nor_clearing(model):
    _optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        loss_of(model, batch).backward()  # culprit


def cleared_while_accumulating(model):
    optimizer = SGD(model.parameters(), 0.1)
    for number, batch in enumerate(data(9), 1):
        optimizer.zero_grad()  # culprit
        loss_of(model, batch).backward()
        if number % 3 == 0:
            optimizer.step()


def update_of_a_variable(model):
    for batch in data():
        model.zero_grad()
        loss_of(model, batch).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight = weight - 0.1 * weight.grad  # culprit


def second_optimizer_never_steps(model):
    first = SGD(model[0].parameters(), 0.1)
    _second = Adam(model[2].parameters())  # culprit
    for batch in data(12):
        model.zero_grad()
        loss_of(model, batch).backward()
        first.step()


def clipped_to_nothing(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0)  # culprit
        optimizer.step()


@pytest.mark.parametrize(
    ("loop", "words"),
    each(
        (cleared_before_the_step, "no gradients to apply"),
        (stepped_before_backward, "no gradients to apply"),
        (step_without_brackets, "`SGD.step` is not called"),
        (neither_step_nor_clearing, "pile up"),
        (cleared_while_accumulating, "2 of every 3"),
        (update_of_a_variable, "in place"),
        (second_optimizer_never_steps, "`Adam.step`, which has them, is never called"),
        (clipped_to_nothing, "limit of 0"),
    ),
)
def test_gradients_that_are_never_applied(loop, words):
    assert words in only_finding(loop, mlp(), "gradients-discarded").text


def cleared_through_data(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        loss_of(model, batch).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.data.zero_()


def cleared_inside_the_step(model):
    class Clearing(SGD):
        def step(self):
            super().step()
            for weight in model.parameters():
                weight.grad.data.zero_()

    optimizer = Clearing(model.parameters(), 0.1)
    for batch in data():
        loss_of(model, batch).backward()
        optimizer.step()


def momentum_kept_in_the_gradients(model):
    for batch in data():
        loss_of(model, batch).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
                weight.grad *= 0.9


def adversarial_training(model):
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in data(4):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(4):
            model.zero_grad()
            loss_of(model, (x + delta, y)).backward()
            delta.data += 0.01 * delta.grad.sign()
            delta.grad.zero_()
        optimizer.zero_grad()
        loss_of(model, (x + delta.detach(), y)).backward()
        optimizer.step()


def fisher_information(model):
    optimizer, squares = SGD(model.parameters(), 0.1), 0
    for batch in data(12):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        squares += model[0].weight.grad.square()


def warm_up_passes(model):
    optimizer = SGD(model.parameters(), 0.1)
    for number, batch in enumerate(data(8)):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if number >= 4:
            optimizer.step()


def last_layer_held_back(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        model[2].weight.grad = None
        optimizer.step()


def gradients_of_tasks_put_together(model):
    optimizer, weights = SGD(model.parameters(), 0.1), list(model.parameters())
    for tasks in zip(data(4), data(5), strict=False):
        parts = []
        for batch in tasks:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            parts.append([x.grad.clone() for x in weights])
        for weight, *own in zip(weights, *parts, strict=True):
            weight.grad = sum(own)
        optimizer.step()


def bad_batches_cleared_and_stepped(model):
    optimizer = SGD(model.parameters(), 0.1)
    for number, batch in enumerate(data(8)):
        optimizer.zero_grad()
        loss = loss_of(model, batch) * (math.nan if number in (0, 1, 2, 5) else 1)
        loss.backward()
        if loss.isnan():
            optimizer.zero_grad()
        optimizer.step()


@pytest.mark.parametrize(
    ("loop", "iterations"),
    each(
        (cleared_through_data, 6),
        (cleared_inside_the_step, 6),
        (momentum_kept_in_the_gradients, 6),
        (adversarial_training, 4),
        (fisher_information, 12),
        (warm_up_passes, 8),
        (last_layer_held_back, 6),
        (gradients_of_tasks_put_together, 4),
        (bad_batches_cleared_and_stepped, 8),
    ),
)
def test_other_uses_of_gradients_are_no_faults(loop, iterations):
    assert len(assert_silent(loop, mlp()).history) == iterations


def test_an_optimizer_from_earlier_training_does_not_make_an_analysis_a_fault():
    model, maps = mlp().eval(), []
    _left_over = SGD(model.parameters(), 0.1)
    model[2].register_full_backward_hook(lambda _, x, y: maps.append(x))

    def activation_maps(model):
        for x, _ in data(12):
            model.zero_grad()
            model(x).max().backward()

    assert_silent(activation_maps, model)
