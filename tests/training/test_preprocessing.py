"""What a loop computes without gradients is part of the replay, at a bounded cost."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import tensorscope as ts
from tensorscope.api.watch import watch_session_of
from tensorscope.training import preprocessing

pytestmark = pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")


def sizes():
    """Five batches. The fourth has a 0 in its third sample."""
    data = torch.rand(5, 4, 2) + 1
    data[3, 2, 1] = 0
    return data


def failed(model, batches, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(FloatingPointError), ts.load(model).watch() as watch:  # noqa: PT012
        for batch in batches:
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
    return watch.trace


def by_columns(size):
    target = torch.zeros_like(size)
    target[:, 0], target[:, 1] = size[:, 0], size[:, 1].log()
    return target


def through_a_view(size):
    target = size.clone()
    target[:, 1:].log_()
    return target


class Decibels(nn.Module):
    def forward(self, power):
        return 10 * power.log10()


ENCODINGS = {
    "plain": (lambda size: torch.cat([size[:, :1], torch.log(size[:, 1:] / 2)], 1), "log"),
    "columns": (by_columns, "log"),
    "view": (through_a_view, "log_"),
    "in place": (lambda size: size.log2_(), "log2_"),
    "random": (lambda size: torch.rand_like(size) / size, "div"),
    "module": (Decibels(), "log10"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_op_that_spoils_a_target_is_named(encoding):
    (encode, op), model = ENCODINGS[encoding], nn.Linear(2, 2)
    trace = failed(model, sizes(), lambda x: F.l1_loss(model(torch.ones(4, 2)), encode(x)))
    found = trace.findings.iloc[0]
    assert (found.check, found.op, found.file) == ("nonfinite", op, __file__)


def test_an_inf_from_a_data_set_that_shows_only_in_a_gradient_is_named():
    class Logarithms(list):
        def __getitem__(self, index):
            return super().__getitem__(index).log()

    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    loader = DataLoader(Logarithms(sizes().flatten(0, 1)), 4)
    assert failed(model, loader, lambda x: model(x).sum()).findings.op[0] == "log"


def test_a_nan_in_the_raw_data_is_named_where_the_model_takes_it():
    model, data = nn.Linear(2, 2), sizes()
    data[3, 2, 1] = torch.nan
    found = failed(model, data, lambda x: model((x - 1) / 2).sum()).findings.iloc[0]
    assert (found.check, found.op) == ("nonfinite-source", "linear")


def test_preprocessing_that_does_not_repeat_is_left_out_and_the_rest_is_kept():
    model = nn.Linear(2, 2)

    def loss(size):
        x = (size - 5).sqrt()
        x.numpy()[:] = 1
        return F.l1_loss(model(x), size.log())

    trace = failed(model, sizes(), loss)
    assert list(trace.findings.op) == ["log"]
    assert "sqrt" not in set(trace.steps.op)


def test_a_running_mean_does_not_tie_an_iteration_to_all_before_it():
    model, mean = nn.Linear(2, 2), torch.ones(2)

    def loss(size):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * size.mean(0)
        return F.l1_loss(model(torch.ones(4, 2)), (size / mean).log())

    data = torch.cat([torch.ones(6, 4, 2), sizes()])
    assert failed(model, data, loss).findings.op[0] == "log"


def test_a_call_without_gradients_that_overwrites_its_input_is_explained_as_it_began():
    class InPlace(nn.Module):
        def forward(self, x):
            return x.sub_(2).sqrt_() * 1

    model = InPlace()
    with ts.load(model).watch() as watch, torch.no_grad():
        model(torch.ones(3))
    assert list(watch.findings.op) == ["sqrt_"]


def test_results_that_the_loop_keeps_hold_a_bounded_log(monkeypatch):
    monkeypatch.setattr(preprocessing, "MAX_OPS", 20)
    monkeypatch.setattr(preprocessing, "MAX_BYTES", 100_000)
    model = nn.Linear(2, 2)
    with ts.load(model).watch() as watch:
        entries = watch_session_of(watch).watcher.log._log.preprocessing.entries
        kept = [torch.ones(2) + 1 for _ in range(50)]
        assert len(list(entries)) == 40
        kept += [torch.from_numpy(x.numpy()) * 2 for x in torch.empty(15, 4096)]
        assert 50_000 < sum(x.size for x in entries) <= 100_000


def test_kept_predictions_do_not_hold_a_model_once_the_loop_builds_the_next():
    def fold():
        model = nn.Linear(2, 2)
        with torch.no_grad():
            return model(torch.ones(2)), weakref.ref(model.weight)

    with ts.load(lambda: None).watch():
        predictions, dropped = fold()
        nn.Linear(2, 2)
        gc.collect()
        assert dropped() is None
        assert predictions.shape == (2,)
