"""When a model is walked over to see whether it has changed, and when it is not."""

import gc
import weakref

import pytest
from torch import nn

from tensorscope.jupyter import model_changes
from tensorscope.jupyter.model_changes import ModelChanges


class Result:
    def __init__(self, model):
        self.model = model


@pytest.fixture
def walks(monkeypatch):
    """It gains an item with each."""
    walks, walk = [], model_changes.fingerprint
    monkeypatch.setattr(model_changes, "fingerprint", lambda *x: walks.append(1) or walk(*x))
    return walks


@pytest.fixture
def followed():
    """Two results of one model."""
    changes, model = ModelChanges(), nn.Linear(2, 2)
    results = [Result(model), Result(model)]
    for result in results:
        changes.follow(result, lambda x: [[x.model]])
    return changes, results


def run_cell(changes, code=lambda: None):
    changes.before_users_code()
    code()
    changes.after_users_code()


def test_results_share_one_walk_between_two_cells(followed, walks):
    changes, results = followed
    assert (list(map(changes.changed_part, results)), walks) == (["", ""], [])
    run_cell(changes, results[0].model.eval)
    assert len(walks) == 1
    assert list(map(changes.changed_part, results * 2)) == ["modes"] * 4
    assert len(walks) == 2
    run_cell(changes, results[0].model.train)
    assert changes.changed_part(results[0]) == ""


def test_a_large_model_gets_no_all_clear_until_its_one_late_walk(followed, walks, monkeypatch):
    changes, (result, _) = followed
    monkeypatch.setattr(model_changes, "MAX_AT_ONCE", 0)
    for _ in range(5):
        run_cell(changes, result.model.eval)
        assert changes.changed_part(result) is None
    assert (len(walks), changes.is_behind) == (1, True)
    assert changes.catch_up()
    assert (changes.changed_part(result), len(walks)) == ("modes", 2)
    assert not changes.is_behind


def test_a_cell_can_free_a_model_that_was_just_walked_over(followed):
    changes, results = followed
    changes.catch_up()
    alive = weakref.ref(results[0].model)
    changes.before_users_code()
    results.clear()
    gc.collect()
    assert alive() is None
