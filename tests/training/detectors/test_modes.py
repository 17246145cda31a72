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


class FunctionalDropout(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.2, self.training))


MODELS = {
    "dropout": lambda: mlp(nn.Dropout(0.2)),
    "batch norm": lambda: mlp(nn.BatchNorm1d(8)),
    "functional": lambda: FunctionalDropout(4, 3),
}


def validate(model):
    model.eval()  # culprit
    with torch.no_grad():
        loss_of(model, data(1)[0])


def left_in_eval(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        fit(model, optimizer, 3)
        validate(model)


def validated_first_and_never_trained(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        validate(model)
        fit(model, optimizer, 3)


def accuracy_in_training_mode(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    with torch.inference_mode():
        for x, y in data(7):
            (model(x).argmax(1) == y).sum().item()  # culprit


def validated_with_gradients(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        fit(model, optimizer, 3)
        for x, _ in data(2):
            ((model(x) - x[:, :3]) ** 2).mean().item()  # culprit


def validated_on_a_mask_of_the_one_batch(model):
    ((x, y),), optimizer = data(1, 16), SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x)[:8], y[:8]).backward()
        optimizer.step()
        with torch.no_grad():
            F.cross_entropy(model(x)[8:], y[8:])  # culprit


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("loop", "words"),
    each(
        (left_in_eval, "trained in eval mode"),
        (validated_first_and_never_trained, "trained in eval mode"),
        (accuracy_in_training_mode, "validated in training mode"),
        (validated_with_gradients, "validated in training mode"),
        (validated_on_a_mask_of_the_one_batch, "validated in training mode"),
    ),
)
def test_the_wrong_mode(loop, words, kind):
    assert words in only_finding(loop, MODELS[kind](), "wrong-mode").details


@pytest.mark.parametrize("loop", each(left_in_eval, accuracy_in_training_mode))
def test_the_mode_does_not_matter_without_dropout_or_running_statistics(loop):
    assert_silent(loop, mlp(nn.Dropout(0.0), nn.BatchNorm1d(8, track_running_stats=False)))


def switched_back(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        fit(model.train(), optimizer, 3)
        validate(model)


def dropout_off_for_good(model):
    validate(model)
    fit(model, SGD(model.parameters(), 0.1))


def last_phase_in_eval_mode(model):
    optimizer = SGD(model.parameters(), 0.1)
    fit(model, optimizer, 3)
    validate(model)
    fit(model.eval(), optimizer)


def monte_carlo_dropout(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    ((x, y),) = data(1)
    with torch.no_grad():
        F.cross_entropy(torch.stack([model(x[:6]) for _ in range(3)]).mean(0), y[:6])


def pseudo_labels(model):
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in data():
        with torch.no_grad():
            guess = model(x + 0.1).argmax(1)
            (guess == y).float().mean()
        optimizer.zero_grad()
        loss_of(model, (x, guess)).backward()
        optimizer.step()


def progress_on_the_training_batch(model):
    optimizer = SGD(model.parameters(), 0.1)
    for batch in data():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        with torch.no_grad():
            loss_of(model, batch)


def samples_and_calibration(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    with torch.no_grad():
        for x, _ in data():
            model(x).mean()


@pytest.mark.parametrize(
    "loop",
    each(
        switched_back,
        dropout_off_for_good,
        last_phase_in_eval_mode,
        monte_carlo_dropout,
        pseudo_labels,
        progress_on_the_training_batch,
        samples_and_calibration,
    ),
)
def test_modes_that_are_meant_are_no_faults(loop):
    assert_silent(loop, mlp(nn.BatchNorm1d(8), nn.Dropout(0.2)))


def predictions_for_numpy(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    with torch.no_grad():
        model(data(1)[0][0]).argmax(1).numpy()  # culprit


def scored_after_the_last_batch(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    with torch.no_grad():
        scores = [model(x) for x, _ in data(7)]  # culprit
    F.cross_entropy(torch.cat(scores), torch.cat([y for _, y in data(7)]))


def one_function_for_both_phases(model):
    optimizer = SGD(model.parameters(), 0.1)
    for trains in (True, False):
        for x, y in data(3):
            with torch.set_grad_enabled(trains):
                loss = F.cross_entropy(model(x), y)  # culprit
            if trains:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()


def one_sample_at_a_time(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    with torch.no_grad():
        for x, y in data(2, size=1):
            (model(x).argmax(1) == y).item()  # culprit


def flag_set_by_hand(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    model.training, (x, y) = False, data(1)[0]
    with torch.no_grad():
        F.cross_entropy(model(x), y)  # culprit


def validated_through_forward(model):
    fit(model.forward, SGD(model.parameters(), 0.1), 3)
    with torch.no_grad():
        for x, y in data(2):
            F.cross_entropy(model.forward(x), y)  # culprit


def trained_through_forward(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        fit(model.forward, optimizer, 3)
        model.eval()  # culprit
        with torch.no_grad():
            loss_of(model.forward, data(1)[0])


def validated_by_the_code_that_trains(model):
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        fit(model, optimizer, 3)
        model.eval()  # culprit
        loss_of(model, data(1)[0])


@pytest.mark.parametrize(
    ("loop", "words"),
    each(
        (predictions_for_numpy, "are collected"),
        (scored_after_the_last_batch, "are collected"),
        (one_function_for_both_phases, "scored by `cross_entropy`"),
        (one_sample_at_a_time, "scored by `eq`"),
        (flag_set_by_hand, "scored by `cross_entropy`"),
        (validated_through_forward, "scored by `cross_entropy`"),
        (trained_through_forward, "no `train()` has followed"),
        (validated_by_the_code_that_trains, "no `train()` has followed"),
    ),
)
def test_other_ways_to_validate(loop, words):
    assert words in only_finding(loop, mlp(nn.Dropout(0.2)), "wrong-mode").cause


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


def test_dropout_between_recurrent_layers():
    only_finding(accuracy_in_training_mode, Recurrent(4, 3, 2, dropout=0.3), "wrong-mode")


def sampled_after_a_call_of_train(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    model.train()
    with torch.no_grad():
        torch.cat([model(x) for _ in range(2) for x, _ in data(5)]).std()


def test_a_part_that_is_kept_in_eval_mode_is_no_fault():
    def loop(model):
        optimizer = SGD(model.eval().parameters(), 0.1)
        for _ in range(4):
            model[1].train()
            fit(lambda x: model[1](model[0](x)), optimizer, 3)
            model.eval()
            with torch.no_grad():
                model[0](data(1)[0][0])

    assert_silent(loop, nn.ModuleList([mlp(nn.BatchNorm1d(8)), nn.Linear(3, 3)]))


def text_is_generated(model):
    fit(model, SGD(model.parameters(), 0.1), 3)
    with torch.no_grad():
        model(data(1)[0][0]).softmax(1).multinomial(1).tolist()


@pytest.mark.parametrize("loop", each(sampled_after_a_call_of_train, text_is_generated))
def test_sampling_is_no_validation(loop):
    assert_silent(loop, mlp(nn.Dropout(0.2)))
