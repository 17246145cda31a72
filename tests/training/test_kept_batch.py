import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts

pytestmark = pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")


def failed(model, loss, error=FloatingPointError, **options):
    scope = options.pop("scope", None) or ts.load(model)
    with pytest.raises(error), scope.watch(**{"keep_batch": True, **options}) as watch:  # noqa: PT012
        loss().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return watch


def details(watch):
    return watch.findings.details[0]


@pytest.mark.parametrize("keep_batch", [True, False])
def test_the_batch_is_in_the_file_only_if_it_is_asked_for(tmp_path, keep_batch):
    model, images, labels = nn.Linear(3, 2), torch.randn(6, 3), torch.randint(2, (6,))
    images[[1, 4], 2] = torch.nan
    watch = failed(
        model,
        lambda: F.cross_entropy(model(images), labels),
        directory=tmp_path,
        keep_batch=keep_batch,
    )
    for trace in (watch.trace, ts.open(watch.path)):
        assert list(trace.tensors) == ["batch.images", "batch.labels"] * keep_batch
        assert ("Samples 1 and 4 of 6" in trace.findings.details[0]) == keep_batch
        if keep_batch:
            torch.testing.assert_close(trace.tensors["batch.images"], images, equal_nan=True)
            assert trace.tensors["batch.labels"].equal(labels)


def test_a_batch_of_python_numbers_is_not_in_the_file(tmp_path):
    class Tokenizing(nn.Embedding):
        def forward(self, text):
            ids = [ord(x) for x in text]
            return (super().forward(torch.tensor(ids)) - self.weight[ids]).log().sum()

    model, text = Tokenizing(128, 2), "private"
    watch = failed(model, lambda: model(text), directory=tmp_path, keep_batch=False)
    assert list(ts.open(watch.path).steps.op[:3]) == ["tensor", "embedding", "getitem"]
    with zipfile.ZipFile(watch.path) as file:
        assert b"112,114,105" not in file.read("tables.json")


def test_the_batch_is_kept_as_the_model_was_given_it():
    class Overwriting(nn.Linear):
        def forward(self, features):
            return super().forward(features.sub_(1).log_()).sum()

    model, batch = Overwriting(2, 1), {"features": torch.tensor([[2.0, 3], [0.5, 2]])}
    watch = failed(model, lambda: model(**batch))
    assert watch.trace.tensors["batch.features"].tolist() == [[2, 3], [0.5, 2]]
    assert "Sample 1 of 2 (`batch.features[1]`) is at fault" in details(watch)


def test_finite_samples_that_spoil_a_gradient_are_found_by_experiment():
    model, x = nn.Linear(3, 2, bias=False), torch.randn(7, 3)
    x[[2, 6]] = 0
    before = torch.get_rng_state()
    watch = failed(model, lambda: model(x).square().sum(1).sqrt().mean())
    assert "Samples 2 and 6 of 7 (`batch.x[[2, 6]]`) are at fault" in details(watch)
    assert torch.get_rng_state().equal(before)


def test_the_sample_whose_label_raises_is_found_among_flattened_labels():
    model, ids = nn.Embedding(5, 5), torch.randint(5, (4, 3))
    labels = ids.clone()
    labels[2, 1] = 5
    watch = failed(
        model, lambda: F.cross_entropy(model(ids).flatten(0, 1), labels.view(-1)), IndexError
    )
    assert "Sample 2 of 4" in details(watch)


def test_samples_lie_along_the_second_axis_for_a_sequence_first_model():
    model, x, weights = nn.GRU(2, 1), torch.randn(5, 3, 2), torch.ones(5, 3, 1)
    weights[4, 1] = 0
    watch = failed(model, lambda: (model(x)[0] / weights).sum())
    assert "Sample 1 of 3 (`batch.x[:, 1]`)" in details(watch)


@pytest.mark.parametrize(
    "loss", [lambda scores: (scores - 100).log().sum(), lambda scores: scores.sum() / 0]
)
def test_no_sample_is_blamed_for_a_fault_that_is_none_of_theirs(loss):
    model, x = nn.Linear(3, 2), torch.randn(12, 3)
    watch = failed(model, lambda: loss(model(x)))
    assert "ample" not in details(watch)
    assert watch.trace.tensors["batch.x"].equal(x)


def test_a_sample_is_not_blamed_for_what_its_copies_do_together():
    model, x, scale = nn.Linear(3, 2), torch.randn(5, 3), torch.ones(5, 1)
    scale[3] = 0

    def loss():
        scores = model(x)
        return (scores / (scores.amax(0) - scores.amin(0)) / scale).sum()

    assert "Sample 3 of 5" in details(failed(model, loss))


def test_a_batch_is_kept_where_there_can_be_no_replay():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    x[3, 0] = torch.inf

    def loss():
        total = model(x).sum()
        model.weight.data.mul_(2)
        return total

    watch = failed(model, loss)
    assert watch.trace.steps.empty
    assert watch.trace.tensors["batch.x"].equal(x)
    assert "Sample 3 of 4 (`batch.x[3]`) holds NaN or inf." in details(watch)


def test_a_batch_beyond_the_budget_is_said_to_be_missing():
    model, x = nn.Linear(3, 2), torch.full((4, 3), torch.nan)
    scope = ts.load(model)
    scope.budget = 8
    watch = failed(model, lambda: model(x).sum(), scope=scope)
    assert not watch.trace.tensors
    assert any("did not fit in the budget" in note for note in watch.trace.notes)


def test_the_sample_is_shown_in_the_tensor_that_is_bad():
    model, sizes = nn.Linear(3, 2), torch.rand(4, 2) + 1
    sizes[2, 0] = 0

    def loss():
        batch = {"pixels": torch.randn(4, 3), "target": sizes.log()}
        return F.l1_loss(model(batch["pixels"]), batch["target"])

    assert "Sample 2 of 4 (`batch.target[2]`) is at fault" in details(failed(model, loss))


def test_a_weight_that_is_no_parameter_is_no_part_of_the_batch():
    weight, x = torch.randn(3, 2, requires_grad=True), torch.randn(5, 3)
    x[1] = 0
    watch = failed(nn.Linear(1, 1), lambda: (x @ weight).square().sum(1).log().mean())
    assert list(watch.trace.tensors) == ["batch.x"]
    assert "Sample 1 of 5" in details(watch)


def test_a_class_is_not_taken_for_a_sample_where_there_are_as_many():
    model, x, labels = nn.Linear(3, 4), torch.randn(4, 3), torch.tensor([0, 2, 3, 1])
    weights = torch.tensor([1, torch.inf, 1, 1])
    watch = failed(model, lambda: F.cross_entropy(model(x), labels, weight=weights))
    assert "Sample 3 of 4" in details(watch)
