"""The size of the steps: none, too small, too large, and clipped in the wrong place."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, RMSprop, lr_scheduler

from tests.training.detectors.watching import (
    assert_silent,
    at_the_culprit,
    data,
    each,
    fit,
    loss_of,
    mlp,
    only_finding,
    watched,
)


def scheduled(model, schedule, count):
    for batch in data(count):
        schedule.optimizer.zero_grad()
        loss_of(model, batch).backward()
        schedule.optimizer.step()
        schedule.step()


def rate_of_zero(model):
    fit(model, Adam(model.parameters(), lr=1 // 1000), 3)  # culprit


def rate_with_a_wrong_exponent(model):
    fit(model, Adam(model.parameters(), lr=1e-30))  # culprit


def warm_up_that_is_never_stepped(model):
    optimizer = SGD(model.parameters(), 0.1)
    lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # culprit
    fit(model, optimizer)


def decay_by_epochs_stepped_by_batches(model):
    schedule = lr_scheduler.StepLR(SGD(model.parameters(), 0.1), 1, 0.1)  # culprit
    scheduled(model, schedule, 16)


@pytest.mark.parametrize(
    ("loop", "words"),
    each(
        (rate_of_zero, "is 0 in each of 3 steps"),
        (rate_with_a_wrong_exponent, "is 1e-30"),
        (warm_up_that_is_never_stepped, "scheduler.step()"),
        (decay_by_epochs_stepped_by_batches, "from a peak of 0.1"),
    ),
)
def test_a_rate_that_is_next_to_zero(loop, words):
    assert words in only_finding(loop, mlp(), "learning-rate-zero").text


def warm_up_by_epochs(model):
    optimizer = SGD(model.parameters(), 0.1)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 2)
    for _ in range(2):
        fit(model, optimizer)
        schedule.step()


def one_cycle(model):
    scheduled(model, lr_scheduler.OneCycleLR(SGD(model.parameters()), 0.1, total_steps=20), 20)


def a_few_steps_past_the_decay(model):
    scheduled(model, lr_scheduler.LinearLR(SGD(model.parameters(), 0.1), 1, 0, 12), 16)


def one_group_frozen_by_its_rate(model):
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    fit(model, Adam(groups, torch.tensor(0.01)), 12)


def tiny_rate_for_a_huge_loss(model):
    optimizer = SGD(model.parameters(), 1e-10)
    for batch in data(12):
        optimizer.zero_grad()
        (1e9 * loss_of(model, batch)).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "loop",
    each(
        warm_up_by_epochs,
        one_cycle,
        a_few_steps_past_the_decay,
        one_group_frozen_by_its_rate,
        tiny_rate_for_a_huge_loss,
    ),
)
def test_warm_ups_and_decays_are_no_faults(loop):
    assert_silent(loop, mlp())


def in_dtype(dtype, rate, kind=Adam, count=11):
    def loop(model):
        optimizer = kind(model.to(dtype).parameters(), rate)  # culprit
        for x, y in data(count):
            optimizer.zero_grad()
            loss_of(model, (x.to(dtype), y)).backward()
            optimizer.step()

    return loop


@pytest.mark.parametrize(
    ("dtype", "rate", "kind", "count"),
    [
        (torch.bfloat16, 1e-3, Adam, 11),
        (torch.float16, 1e-5, SGD, 4),
        (torch.float32, 2e-9, SGD, 11),
    ],
)
def test_updates_below_the_rounding(dtype, rate, kind, count):
    model = mlp(nn.LayerNorm(8))
    nn.init.ones_(model[1].bias)
    found = only_finding(in_dtype(dtype, rate, kind, count), model, "update-lost")
    assert str(dtype).removeprefix("torch.") in found.cause
    assert "`1.weight`" in found.details


def test_updates_that_show_are_not_lost():
    assert_silent(in_dtype(torch.bfloat16, 0.02), mlp(nn.LayerNorm(8)))
    assert_silent(in_dtype(torch.float32, 1e-6), mlp(nn.LayerNorm(8)))


def test_the_rows_of_an_embedding_that_get_no_gradient_are_not_lost():
    def loop(model):
        optimizer = Adam(model.parameters(), 0.1)
        for _ in range(11):
            optimizer.zero_grad()
            model(torch.randint(5, (4,))).square().sum().backward()
            optimizer.step()

    assert_silent(loop, nn.Embedding(200, 4).bfloat16())


def regression(update, count=60, sign=1):
    def loop(model):
        for x, _ in data(count):
            model.zero_grad()
            (sign * F.mse_loss(model(x * 10), x[:, :3])).backward()
            update()

    return loop


@pytest.mark.parametrize(
    ("rate", "sign", "words"),
    [(1, 1, "rate of 1"), (1, -1, "no lower bound"), (1e19, 1, "rate of 1e+19")],
)
def test_a_loss_that_the_steps_have_driven_to_overflow(rate, sign, words):
    model = nn.Linear(4, 3)
    optimizer = SGD(model.parameters(), rate)
    watch, _ = watched(regression(optimizer.step, sign=sign), model, FloatingPointError)
    assert list(watch.findings.check) == ["diverging", "nonfinite"]
    assert words in watch.findings.cause[0]
    assert watch.trace.findings.check[0] == "diverging"


def settled_then(change, **options):
    """After many noisy steps, when the weights are no longer sampled at each."""

    def loop(model):
        optimizer = SGD(model.parameters(), 0.01, **options)
        for number, (x, _) in enumerate(data(300)):
            scale = change(optimizer.param_groups[0]) if number == 123 else None
            optimizer.zero_grad()
            F.mse_loss(model(x * (scale or 1)), torch.randn(8, 3)).backward()
            optimizer.step()

    return loop


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (settled_then(lambda group: group.update(lr=9)), "of 9 is too high.*122 it was 0.01"),
        (settled_then(lambda group: 1e5), "iteration 123, where the loss jumped"),
        (settled_then(lambda group: group.update(lr=1), maximize=True), "`maximize=True`"),
    ],
)
def test_what_began_a_late_divergence_is_named(loop, words):
    found = watched(loop, mlp(nn.ReLU()), FloatingPointError)[0].findings
    assert found.check[0] == "diverging"
    assert found.cause.str.contains(words)[0]


def test_a_bad_batch_after_a_rising_loss_is_no_divergence():
    def loop(model):
        optimizer = SGD(model.parameters(), 1e-7)
        for number, (x, _) in enumerate(data(9)):
            optimizer.zero_grad()
            (model(x).square().mean() * (4**number if number < 8 else math.inf)).backward()
            optimizer.step()

    assert "diverging" not in set(watched(loop, mlp(), FloatingPointError)[0].findings.check)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "kind", "options", "words"),
    [
        (torch.float16, Adam, {}, "`eps` of 1e-08 rounds to 0 in float16"),
        (torch.float32, RMSprop, {"eps": 0}, "`eps` is 0"),
        (torch.float32, SGD, {"weight_decay": math.inf}, "`weight_decay` is inf"),
    ],
)
def test_an_optimizer_that_makes_the_nan(dtype, kind, options, words, count):
    def loop(model):
        optimizer = kind(model.parameters(), **options)  # culprit
        for _ in range(count):
            optimizer.zero_grad()
            model(torch.eye(2, 4, dtype=dtype)).square().sum().backward()
            optimizer.step()

    watch, told = watched(loop, nn.Linear(4, 2, dtype=dtype), FloatingPointError)
    found = at_the_culprit(watch)
    assert (list(watch.findings.check), found.iteration) == (["nonfinite-update"], 0)
    assert words in found.cause
    assert len(told) == 1


def test_a_nan_in_a_few_elements_that_the_sample_misses():
    def loop(model):
        optimizer = Adam(model.parameters(), eps=0)  # culprit
        model(torch.arange(5000.0) - 1).sum().backward()
        optimizer.step()

    only_finding(loop, nn.Linear(5000, 1), "nonfinite-update")


def clipping(before=None, between=None, after=None, scaler=None):
    def loop(model):
        optimizer, scaling = (
            SGD(model.parameters(), 0.1),
            scaler or torch.amp.GradScaler("cpu", enabled=False),
        )
        weights = model.parameters()
        for batch in data(4):
            optimizer.zero_grad()
            before and before(model.parameters())
            scaling.scale(loss_of(model, batch)).backward()
            between and between(model, optimizer, weights)
            scaling.step(optimizer)
            scaling.update()
            after and after(model.parameters())

    return loop


def by_norm(weights):
    clip_grad_norm_(weights, 1.0)  # culprit


def by_value(weights):
    clip_grad_value_(parameters=weights, clip_value=1.0)  # culprit


def test_clipping_in_the_wrong_place():
    check, scaler = "clipping-misplaced", torch.amp.GradScaler("cpu")
    assert "no gradients" in only_finding(clipping(before=by_norm), mlp(), check).details
    assert "after the step" in only_finding(clipping(after=by_value), mlp(), check).cause
    scaled = clipping(between=lambda model, *_: by_norm(model.parameters()), scaler=scaler)
    assert "multiplied by 65,536" in only_finding(scaled, mlp(), check).details


def test_clipping_of_a_spent_generator():
    loop = clipping(between=lambda model, optimizer, weights: by_norm(weights))
    assert "only once" in only_finding(loop, mlp(), "clipping-misplaced").cause


def test_clipping_in_the_right_place_is_no_fault():
    scaler = torch.amp.GradScaler("cpu")

    def unscaled(model, optimizer, weights):
        scaler.unscale_(optimizer)
        for layer in model:
            by_norm(list(layer.parameters()))

    def with_a_scaled_limit(model, *_):
        clip_grad_norm_(model.parameters(), scaler.get_scale())

    def after_every_pass(model):
        optimizer = SGD(model.parameters(), 0.1)
        for number, batch in enumerate(data(9), 1):
            loss_of(model, batch).backward()
            by_norm(model.parameters())
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert_silent(clipping(between=unscaled, scaler=scaler), mlp())
    assert_silent(clipping(between=with_a_scaled_limit, scaler=scaler), mlp())
    assert_silent(after_every_pass, mlp())
