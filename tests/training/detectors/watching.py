"""Runs a small loop under a watch. A line that ends in `# culprit` is the one to be named."""

import contextlib
import linecache
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 3))


def data(count=6, size=8):
    generator = torch.Generator().manual_seed(count)
    return [(x, x[:, :3].argmax(1)) for x in torch.randn(count, size, 4, generator=generator)]


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def fit(model, optimizer, count=6):
    for batch in data(count):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def watched(loop, model, error=()):
    """The watch, and what it warned of."""
    watch = ts.load(model).watch()
    warned = warnings.catch_warnings(record=True, action="always")
    with warned as told, contextlib.suppress(error), watch:
        loop(model)
    return watch, [str(x.message) for x in told if x.category is ts.TensorscopeWarning]


def only_finding(loop, model, check):
    """It has been warned of once, and is at the culprit's line."""
    watch, told = watched(loop, model)
    assert list(watch.findings.check) == [check]
    assert [f"[{check}]" in x for x in told] == [True]
    return at_the_culprit(watch)


def at_the_culprit(watch):
    found = watch.findings.iloc[0].copy()
    assert linecache.getline(found.user_file, found.user_line).endswith("# culprit\n")
    found["text"] = " ".join([found.details, found.cause, found.hint])
    return found


def assert_silent(loop, model):
    watch, told = watched(loop, model)
    assert [x for x in told if "No optimizer stepped" not in x] == []
    assert watch.findings.empty
    return watch


def each(*loops):
    """For `parametrize`: loops, or tuples that begin with one."""
    rows = [x if isinstance(x, tuple) else (x,) for x in loops]
    return [pytest.param(*row, id=row[0].__name__.strip("_")) for row in rows]
