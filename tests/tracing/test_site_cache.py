"""The runs of a scope share their sites. Each still has the lines that it really took."""

import gc
import warnings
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


def test_nothing_holds_a_parametrized_layer():
    """It has a class of its own, which refers to it."""
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    scope, layer = ts.load(model), weakref.ref(model[0])
    scope.run(torch.ones(2))
    model[0] = nn.Identity()
    scope.run(torch.ones(2))
    gc.collect()
    assert layer() is None


def test_code_that_is_run_in_two_namespaces_warns_in_each_and_keeps_neither():
    code = compile("def copy(): return torch.tensor(x)", "generated.py", "exec")
    scope, held = ts.load(lambda function: function()), []
    for name, count in ("quiet", 0), ("loud", 1):
        variables = {"__name__": name, "torch": torch, "x": torch.ones(2)}
        exec(code, variables)
        held.append(weakref.ref(variables["x"]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", module="quiet")
            scope.run(variables["copy"])
        assert len(caught) == count
    gc.collect()
    assert held[0]() is None


def test_only_the_runs_that_are_inside_compiled_code_say_so():
    scope, gaps = ts.load(nn.Tanh()), []

    def step(x):
        return scope.model(x)

    plain, compiled = torch.enable_grad()(step), torch.compile(step, backend="eager")
    for function in (plain, compiled, plain):
        with scope.record() as trace:
            function(torch.ones(2))
        gaps.append([gap.kind for gap in run_of(trace).record.gaps])
    assert gaps == [[], ["eager"], []]
