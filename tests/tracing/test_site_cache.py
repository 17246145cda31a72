"""The runs of a scope share their sites. Each still has the lines that it really took."""

import gc
import weakref

import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of


def inner(x):
    return x + 1


def outer(x):
    return inner(x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x, way):
        if way == 0:
            return self.layer(outer(x))
        if way == 1:
            return self.layer(outer(x))
        return self.layer.forward(inner(x))


def paths(trace):
    steps = run_of(trace).record.steps
    return [[(x.file, x.line, x.offset) for x in step.site.path()] for step in steps]


def test_a_used_scope_gives_the_paths_that_a_fresh_one_does():
    model, x = Branching(), torch.ones(2)
    used, seen = ts.load(model), []
    for way in (0, 1, 2, 0):
        cached, fresh = (paths(scope.run(x, way)) for scope in (used, ts.load(model)))
        assert cached == fresh
        seen.append(cached)
    assert seen[0] != seen[1] != seen[2]


def test_every_run_of_compiled_code_says_that_it_ran_eagerly():
    compiled = torch.compile(outer, backend="eager")
    scope = ts.load(lambda x: compiled(x))
    for _ in range(2):
        assert [gap.kind for gap in run_of(scope.run(torch.ones(2))).record.gaps] == ["eager"]


def test_a_scope_holds_no_layer_that_the_model_has_dropped():
    model = Branching()
    scope, layer = ts.load(model), weakref.ref(model.layer)
    scope.run(torch.ones(2), 0)
    model.layer = nn.Sequential(nn.Linear(2, 3))
    gc.collect()
    assert layer() is None
    assert list(scope.run(torch.ones(2), 0).steps.module) == ["", "layer.0"]
