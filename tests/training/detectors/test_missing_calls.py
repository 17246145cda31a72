"""Loops that leave out a call, make one too many, or silence an error."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.optim import SGD
from torch.utils.data import DataLoader

from tests.training.detectors.watching import (
    assert_silent,
    data,
    each,
    fit,
    loss_of,
    mlp,
    only_finding,
)


def steps(
    model,
):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data(5):
        optimizer.zero_grad()
        yield batch
        optimizer.step()


def neither_backward_nor_step(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data(4):
        optimizer.zero_grad()  # culprit
        loss_of(model, batch).item()


def gradients_are_logged_and_never_applied(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data(4):
        optimizer.zero_grad()
        loss_of(model, batch).backward()  # culprit
        model[0].weight.grad.norm().item()


def cleared_between_two_losses(model):
    for x, y in steps(model):
        F.cross_entropy(model(x), y).backward()
        model.zero_grad()  # culprit
        F.mse_loss(model(x), x[:, :3]).backward()


def frozen_and_marked(model):
    for x, y in steps(model.requires_grad_(False)):
        F.cross_entropy(model(x), y).requires_grad_().backward()  # culprit


def wrapped_on_a_later_line(model):
    for x, y in steps(model):
        loss = F.cross_entropy(model(x), y)
        loss = Variable(loss, requires_grad=True)  # culprit
        loss.backward()


def weights_are_written_by_another_layer(model):
    for x, y in steps(model):
        model[2].weight.data.copy_(model[0](x[:3]))  # culprit
        F.cross_entropy(model[2](x.repeat(1, 2)), y).backward()


def code_is_chosen_beside_a_detached_target(model):
    for x, y in steps(model):
        hidden = model[0](x)
        code = model[2].weight[torch.cdist(hidden, model[2].weight).argmin(1)]  # culprit
        (F.cross_entropy(model[2](code), y) + F.mse_loss(code, hidden.detach())).backward()


def detached_term_has_a_bonus_taken_off(model):
    for x, y in steps(model):
        scores = model(x)
        loss = F.cross_entropy(scores.detach(), y)  # culprit
        (loss - 0.01 * scores.std()).backward()


def distribution_of_probabilities(model):
    for x, y in steps(model):
        chances = model(x).softmax(1)
        policy = torch.distributions.Categorical(logits=chances)  # culprit
        (F.cross_entropy(chances, y) - policy.log_prob(y).mean()).backward()


def weight_of_a_term_is_left_out(model):
    weight, optimizer = torch.ones((), requires_grad=True), SGD(model.parameters(), 0.1)  # culprit
    for batch in data(5):
        optimizer.zero_grad()
        (weight * loss_of(model, batch)).backward()
        optimizer.step()


def best_weights_are_loaded(model):
    best, optimizer = copy.deepcopy(model.state_dict()), SGD(model[0].parameters(), 0.1)  # culprit
    for _ in range(2):
        fit(model, optimizer, 4)
        model.load_state_dict(best)


def layer_is_made_in_each_step(model):
    for x, y in steps(model):
        head = nn.Linear(3, 3)  # culprit
        F.cross_entropy(head(model(x)), y).backward()


def one_sample_to_the_short_last_batch(model):
    optimizer = SGD(model.parameters(), 0.1)
    for x in DataLoader([torch.arange(4.0)] * 36, 8):  # culprit
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def variable_of_a_peek(model):
    loader, optimizer = DataLoader(torch.randn(48, 4), 8), SGD(model.parameters(), 0.1)
    x = next(iter(loader)).float()
    for _ in loader:  # culprit
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("loop", "check", "words"),
    each(
        (neither_backward_nor_step, "gradient-cut", "`backward` never ran"),
        (gradients_are_logged_and_never_applied, "gradients-discarded", "is not called"),
        (cleared_between_two_losses, "gradients-discarded", "1 of every 2"),
        (frozen_and_marked, "gradient-cut", "is frozen"),
        (wrapped_on_a_later_line, "gradient-cut", "`Variable`"),
        (weights_are_written_by_another_layer, "gradient-cut", "functional_call"),
        (code_is_chosen_beside_a_detached_target, "gradient-cut", "`argmin`"),
        (detached_term_has_a_bonus_taken_off, "gradient-cut", "this term"),
        (distribution_of_probabilities, "probabilities-as-logits", "Categorical"),
        (weight_of_a_term_is_left_out, "not-in-optimizer", "`weight` gets gradients"),
        (best_weights_are_loaded, "not-in-optimizer", "`2` gets gradients"),
        (layer_is_made_in_each_step, "not-in-optimizer", "shape (3, 3)"),
        (one_sample_to_the_short_last_batch, "repeated-batch", "all the same"),
        (variable_of_a_peek, "repeated-batch", "trains on none"),
    ),
)
def test_the_line_is_named(loop, check, words):
    assert words in only_finding(loop, mlp(), check).text


def test_a_loop_too_short_for_a_check_does_not_pass_it():
    watch = assert_silent(lambda model: fit(model, SGD(model[0].parameters(), 0.1), 1), mlp())
    checked = next(x for x in str(watch.report()).splitlines() if x.startswith("Checked"))
    assert "outer-broadcast" in checked
    assert "not-in-optimizer" not in checked


def norm_is_measured_after_the_step(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(4):
        fit(model, optimizer, 1)
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))


def score_is_differentiated_for_its_hooks(model):
    for x, y in steps(model):
        model(x)[:, 0].sum().backward()
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()


def gradients_come_from_a_transform(model):
    def loss_at(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

    for batch in steps(model):
        gradients = torch.func.grad(loss_at)(model.state_dict(), *batch)
        for name, weight in model.named_parameters():
            weight.grad = gradients[name]


@pytest.mark.parametrize(
    "loop",
    each(
        norm_is_measured_after_the_step,
        score_is_differentiated_for_its_hooks,
        gradients_come_from_a_transform,
    ),
)
def test_calls_that_only_look_misplaced(loop):
    assert "crashed" not in str(assert_silent(loop, mlp()).report())
