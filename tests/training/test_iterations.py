"""Where iterations end in real loops, and what the history has for them."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import tensorscope as ts
from tensorscope.training import measurements, weight_samples
from tests.training import loops
from tests.training.detectors.watching import assert_silent, data, each, fit, loss_of, mlp, watched


def through_data(model, loss):
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-0.1)


def in_place_and_cleared_in_turn(model, loss):
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
            weight.grad.zero_()


def by_new_data(model, loss):
    loss.backward()
    for weight in model.parameters():
        weight.data, weight.grad = weight.data - 0.1 * weight.grad, None


def from_returned_gradients(model, loss):
    weights = list(model.parameters())
    with torch.no_grad():
        torch._foreach_add_(weights, torch.autograd.grad(loss, weights), alpha=-0.1)


BY_HAND = each(through_data, in_place_and_cleared_in_turn, by_new_data, from_returned_gradients)
NUMBERS = ["loss", "grad_norm", "0/grad_norm", "2/update_ratio"]


def assert_same_numbers(ours, theirs, columns=NUMBERS):
    assert ours.history[columns].to_numpy() == pytest.approx(
        theirs.history[columns].to_numpy(), 1e-4
    )


@pytest.mark.parametrize("update", BY_HAND)
def test_an_update_by_hand_has_the_history_of_an_optimizer(update):
    model = mlp()
    expected = assert_silent(lambda x: fit(x, SGD(x.parameters(), 0.1)), copy.deepcopy(model))
    watch = assert_silent(lambda x: [update(x, loss_of(x, batch)) for batch in data()], model)
    watch.assert_ok()
    assert_same_numbers(watch, expected)


@pytest.mark.parametrize("update", BY_HAND)
def test_an_update_by_hand_is_stopped_before_it_spoils_the_weights(update):
    model = loops.Net()
    with pytest.raises(FloatingPointError, match="Iteration 2"), ts.load(model).watch() as watch:
        [update(model, loss_of(model, x)) for x in loops.batches(4, {2: loops.BAD_LOSS})]
    assert list(watch.findings.op) == ["log"]
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_loop_with_neither_module_nor_optimizer():
    weight, losses = torch.zeros(4, requires_grad=True), []
    with ts.load(lambda: None).watch() as watch:
        for x, _ in data(3):
            loss = (x @ weight - x[:, 0]).square().mean()
            loss.backward()
            losses.append(loss.item())
            with torch.no_grad():
                weight -= 0.1 * weight.grad
            weight.grad = None
    assert list(watch.history.loss) == losses


def test_a_step_with_two_passes_is_one_iteration_with_the_first_loss():
    losses = []

    def loop(model):
        optimizer = SGD(model.parameters(), 0.1)
        for batch in data(4):
            losses.append(loss_of(model, batch))
            losses[-1].backward()
            losses[-1] = losses[-1].item()
            shifts = [0.5 * x.grad for x in model.parameters()]
            for weight, shift in zip(model.parameters(), shifts, strict=True):
                weight.data += shift
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            for weight, shift in zip(model.parameters(), shifts, strict=True):
                weight.data -= shift if weight.grad is not None else 0
            optimizer.step()
            optimizer.zero_grad()

    assert assert_silent(loop, mlp()).history.loss.to_dict() == dict(enumerate(losses))


@pytest.mark.parametrize("looks_at", ["loss", "gradients"])
def test_a_batch_that_the_loop_skips_has_a_row_and_is_no_failure(looks_at):
    def loop(model):
        optimizer = SGD(model.parameters(), 0.1)
        for number, batch in enumerate(data()):
            loss = loss_of(model, batch) * (math.nan if number in (1, 2, 5) else 1)
            optimizer.zero_grad()
            loss.backward()
            if (loss if looks_at == "loss" else model[0].weight.grad).isfinite().all():
                optimizer.step()

    history = assert_silent(loop, mlp()).history
    assert list(history.loss.isna()) == [False, True, True, False, False, True]
    assert list(history.skipped[:5]) == [False, True, True, False, False]


def test_a_loop_that_ends_up_skipping_everything_is_no_all_clear():
    def loop(model):
        optimizer = SGD(model.parameters(), 0.1)
        fit(model, optimizer, 1)
        for batch in data(3):
            (loss_of(model, batch) * math.nan).backward()
            optimizer.zero_grad()

    watch, told = watched(loop, mlp())
    assert "skipped its last 3 iterations" in told[0]
    with pytest.raises(AssertionError, match="not fully checked"):
        watch.assert_ok()


def test_steps_inside_backward_are_iterations_whose_gradients_were_not_checked():
    def loop(model):
        optimizers = {x: SGD([x], 0.1) for x in model.parameters()}

        def step(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()

        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(step)
        for batch in data():
            loss_of(model, batch).backward()

    watch = assert_silent(loop, mlp())
    assert len(watch.history) == 6
    assert "no gradient was checked" in repr(watch)


def test_each_optimizer_has_its_own_loss_and_rate():
    losses = {"0": [], "2": []}

    def loop(model):
        optimizers = {"0": SGD(model[0].parameters(), 0.1), "2": Adam(model[2].parameters(), 0.01)}
        for batch in data(3):
            for name, optimizer in optimizers.items():
                optimizer.zero_grad()
                loss = loss_of(model, batch)
                loss.backward()
                optimizer.step()
                losses[name].append(loss.item())

    watch = assert_silent(loop, mlp())
    assert {x: list(watch.history[f"{x}/loss"].dropna()) for x in losses} == losses
    assert list(watch.history.lr) == [0.1, 0.01] * 3
    assert [x.name for x in watch.plot().data[:2]] == ["0/loss", "2/loss"]


@pytest.mark.parametrize("how", ["norm", "value", "by hand"])
def test_the_norm_before_clipping(how):
    before, after = [], []

    def loop(model):
        optimizer = SGD(model.parameters(), 0.1)
        for batch in data(3):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            before.append(loops.norm_of(model.parameters()))
            if how == "by hand":
                [x.grad.data.clamp_(-0.01, 0.01) for x in model.parameters()]
            else:
                getattr(nn.utils, f"clip_grad_{how}_")(model[0].parameters(), 0.01)
            after.append(loops.norm_of(model.parameters()))
            optimizer.step()

    history = assert_silent(loop, mlp()).history
    assert list(history.unclipped_grad_norm) == pytest.approx(before, 1e-5)
    assert list(history.grad_norm) == pytest.approx(after, 1e-5)


@pytest.mark.parametrize(("width", "tolerance"), [(8, 1e-5), (4096, 0.15)])
def test_update_ratios_are_exact_for_small_layers_and_near_for_large_ones(width, tolerance):
    model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))
    before = nn.utils.parameters_to_vector(model[0].parameters()).detach()
    watch = assert_silent(lambda x: fit(x, Adam(x.parameters()), 1), model)
    change = nn.utils.parameters_to_vector(model[0].parameters()).detach() - before
    expected = (change.norm() / before.norm()).item()
    assert watch.history["0/update_ratio"][0] == pytest.approx(expected, tolerance)


def test_later_update_ratios_are_of_every_tenth_step_and_of_spikes(monkeypatch):
    def loop(model):
        optimizer = SGD(model.parameters(), 1e-3)
        for number in range(13):
            optimizer.zero_grad()
            (loss_of(model, data(1)[0]) * (100 if number == 6 else 1)).backward()
            optimizer.step()

    monkeypatch.setattr(weight_samples, "_ALL_SAMPLED", 2)
    assert list(assert_silent(loop, mlp()).history["0/update_ratio"].dropna().index) == [
        0,
        1,
        6,
        10,
    ]


def test_the_share_of_dead_units():
    model = mlp(nn.ReLU())
    model[0].bias.data = torch.tensor([-100.0] * 2 + [100] * 6)
    watch = assert_silent(lambda x: fit(x, SGD(x.parameters(), 1e-5), 4), model)
    assert list(watch.history["1/dead_share"][:3]) == [0.25] * 3
    assert watch.plot("dead_share").data[2].z.tolist() == [[0.25] * 4]


def test_a_scaler_that_overrides_scale_and_is_defined_in_the_watch():
    losses = []

    def loop(model):
        class Own(torch.amp.GradScaler):
            def scale(self, loss):
                self._lazy_init_scale_growth_tracker(loss.device) if self._scale is None else None
                return (loss * self._scale).half()

        optimizer, scaler = SGD(model.parameters(), 0.1), Own("cpu", 2.0**17)
        for batch in data():
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            losses.append(loss.item())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    history = assert_silent(loop, mlp()).history
    assert list(history.loss) == losses
    assert not history.skipped.any()  # though each scaled loss is inf


def test_numbers_that_wait_on_a_device_come_in_one_transfer_per_step(monkeypatch):
    def loop(model):
        optimizer = Adam(model.parameters(), 0.01)
        for batch in data(9):
            loss_of(model, batch).backward()  # culprit
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    model, transfers, fetch = mlp(nn.ReLU()), [], measurements.HostTransfer.__init__
    expected, _ = watched(loop, copy.deepcopy(model))

    def counted(self, readings):
        fetch(self, readings)
        transfers.append(bool(self._numbers))

    monkeypatch.setattr(measurements, "is_at_hand", lambda tensor: False)
    monkeypatch.setattr(measurements.HostTransfer, "__init__", counted)
    watch, _ = watched(loop, model)
    assert watch.history.equals(expected.history)
    assert watch.findings.equals(expected.findings)
    assert sum(transfers) == 9 + 1  # the last is for what the last step did to the weights
