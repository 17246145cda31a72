"""Graphs and hooks that pile up."""

import collections

import pytest
import torch
from torch.optim import SGD

from tests.training.detectors.watching import assert_silent, data, each, loss_of, mlp, only_finding


def steps(model, count=8):
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in data(count):
        output = model(x)
        loss = torch.nn.functional.cross_entropy(output, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield output, loss


def weighted_sum(model):
    total = 0.0
    for output, loss in steps(model):
        total = total + loss * len(output)  # culprit


def list_of_outputs(model):
    losses, outputs = [], []
    for output, loss in steps(model):
        losses.append(loss.item())
        outputs.append(output.cpu())  # culprit


def dict_of_lists(model):
    history = collections.defaultdict(list)
    for _, loss in steps(model):
        history["loss"].append(loss)  # culprit


class Meter:
    def __init__(self):
        self.sum = 0

    def update(self, value):
        self.sum += value


def in_a_meter(model):
    meter = Meter()
    for _, loss in steps(model):
        meter.update(loss)  # culprit


@pytest.mark.parametrize(
    ("loop", "name"),
    each(
        (weighted_sum, "total"),
        (list_of_outputs, "outputs"),
        (dict_of_lists, "history['loss']"),
        (in_a_meter, "meter.sum"),
    ),
)
def test_the_variable_that_keeps_old_graphs(loop, name):
    assert f"`{name}` keeps" in only_finding(loop, mlp(), "graph-kept").cause


def detached_and_best(model):
    kept, best = [], None
    for output, loss in steps(model, 12):
        kept.append(output.detach())
        best = loss if best is None else min(best, loss)


def garbage_in_cycles(model):
    for _, loss in steps(model, 12):
        cycle = [loss]
        cycle.append(cycle)


@pytest.mark.parametrize("loop", each(detached_and_best, garbage_in_cycles))
def test_graphs_that_do_not_pile_up_are_no_faults(loop):
    assert_silent(loop, mlp())


@pytest.mark.parametrize("kind", ["forward", "full_backward"])
def test_a_hook_for_every_batch(kind):
    def loop(model):
        for _ in steps(model, 5):
            getattr(model[2], f"register_{kind}_hook")(lambda *_: None)  # culprit

    assert only_finding(loop, mlp(), "hooks-accumulate").module == "2"


def test_hooks_that_are_removed_or_registered_together_are_no_faults():
    def loop(model):
        for _ in range(6):
            model[0].register_forward_hook(lambda *_: None)
        for batch in data():
            with model[2].register_forward_hook(lambda *_: None):
                loss_of(model, batch)

    assert_silent(loop, mlp())


def activations_from_a_hook(model):
    kept, latest = [], {}
    model[1].register_forward_hook(lambda _, __, x: latest.update(hidden=x))
    for _ in steps(model):
        kept.append(latest["hidden"])  # culprit


def validation_with_gradients(model):
    list(steps(model, 2))
    model.eval()
    total = 0
    for batch in data(8):
        total += loss_of(model, batch)  # culprit


@pytest.mark.parametrize(
    ("loop", "name"), each((activations_from_a_hook, "kept"), (validation_with_gradients, "total"))
)
def test_graphs_that_are_kept_without_the_loss_or_a_step(loop, name):
    assert f"`{name}` keeps" in only_finding(loop, mlp(), "graph-kept").cause


class RunningCentre(torch.nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.centre = 0.9 * self.centre + 0.1 * output.mean(0)  # culprit
        return output


def test_a_buffer_that_keeps_graphs():
    def loop(model):
        for _ in steps(model):
            pass

    model = RunningCentre(4, 3)
    model.register_buffer("centre", torch.zeros(3))
    assert "`model.centre` keeps" in only_finding(loop, model, "graph-kept").cause


def test_losses_that_are_summed_in_eval_mode_for_one_pass_are_no_fault():
    def loop(model):
        total = 0
        for batch in data(8):
            total += loss_of(model, batch)
        total.backward()
        SGD(model.parameters(), 0.1).step()

    assert_silent(loop, mlp().eval())
