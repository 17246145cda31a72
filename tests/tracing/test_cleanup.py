"""A run leaves nothing on the model and holds no activations.

That it leaves nothing in torch is checked after every test, by a fixture in `conftest.py`.
"""

import contextlib
import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.conftest import torch_state
from tests.zoo import Block, Lambda, Net, marks, ops, same, tiny_gpt


class Raises(nn.Module):
    error = None

    def forward(self, x):
        if self.error:
            raise self.error
        return x


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("place", ["model", "hook", "fusable layer"])
@pytest.mark.parametrize("recorded", [False, True])
def test_nothing_is_left_however_the_run_ends(error, place, recorded, monkeypatch):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation=Raises())
    model = nn.Sequential(Block(), layer if place == "fusable layer" else Raises())
    x = torch.randn(2, 4, requires_grad=True)
    expected, before, scope = model(x), marks(model), ts.load(model)
    scope.hook("*")
    scope.hook("*:*", on="grad")
    if place == "hook":
        scope.hook("*:tanh", lambda name, x, layer: Raises().forward(x))
    monkeypatch.setattr(Raises, "error", error)
    passes = error in (KeyboardInterrupt, SystemExit) or (error and (recorded or place == "hook"))
    wrapped = ts.HookError if place == "hook" and error is ValueError else error
    with pytest.raises(wrapped) if passes else contextlib.nullcontext():
        if recorded:
            with scope.record():
                model(x)
        else:
            assert isinstance(scope.run(x).error, error or type(None))
    monkeypatch.undo()
    assert marks(model) == before
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        same(twin(x), expected)
    same(scope.run(x).output, expected)


def test_an_interrupt_at_any_call_while_the_model_runs_leaves_torch_clean():
    def run(countdown):
        def interrupt(frame, event, argument):
            nonlocal countdown
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

        def forward(module, x):
            sys.settrace(interrupt)
            try:
                return module.attention(x, x, x)
            finally:
                sys.settrace(previous)

        scope = ts.load(Lambda(forward, attention=attention))
        scope.hook("attention")
        with torch.no_grad(), contextlib.suppress(KeyboardInterrupt):
            scope.run(torch.ones(1, 2, 4))
        return countdown > 0

    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    previous, before = sys.gettrace(), torch_state()
    for countdown in range(1, 5000):
        finished = run(countdown)
        assert torch_state() == before, f"after an interrupt at call {countdown}"
        if finished:
            break
    assert 20 < countdown < 4999


def test_a_copy_made_during_a_run_carries_nothing_of_it():
    model, x = Block(), torch.randn(2, 4)
    scope = ts.load(model)
    scope.hook("attn", lambda name, x, layer: x * 0)
    with scope.record():
        model(x)
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    same([twin(x) for twin in twins], [model(x)] * 2)


def test_parameters_can_be_swapped_while_the_trace_lives():
    model = nn.Linear(2, 2)
    with torch.no_grad():
        trace = ts.trace(model, torch.ones(2))
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(2, 2)))
    same(model.weight, torch.zeros(2, 2))
    assert ops(trace) == ["linear"]


@pytest.fixture
def no_collector():
    """Memory must come back at once, not at some later collection."""
    gc.disable()
    yield
    gc.enable()


def watched(model):
    """Weak references to the storage of each module's output."""
    storages = []
    for module in model.modules():
        module.register_forward_hook(lambda m, x, y: storages.append(storage_of(y)))
    return storages


def storage_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def alive(storages):
    return len({id(storage()) for storage in storages if storage() is not None})


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_trace_holds_only_its_output_and_frees_that_when_deleted(stats, hooked):
    model = Net()
    storages, scope = watched(model), ts.load(model, stats=stats)
    if hooked:
        scope.hook("*.attn")
        scope.hook("*.mlp", lambda name, x, layer: x * 2)
    with torch.no_grad():
        trace = scope.run(torch.randn(2, 4))
    assert alive(storages) == 1
    trace.value(7), trace.steps, trace.modules, repr(trace), trace._repr_html_()
    assert alive(storages) == 1
    storages += [storage_of(tensor) for tensor in trace.tensors.values()]
    del trace
    assert alive(storages) == 0


@pytest.mark.usefixtures("no_collector")
def test_naming_the_modules_of_a_function_holds_no_activations():
    first, second = nn.Tanh(), nn.Tanh()
    storages = watched(first)
    trace = ts.trace(lambda x: second(first(x)), torch.ones(2))
    assert list(trace.steps.module) == ["first", "second"]
    assert alive(storages) == 0


@pytest.mark.usefixtures("no_collector")
def test_deleting_a_trace_frees_the_autograd_graph_despite_gradient_hooks():
    model = Net()
    storages, scope = watched(model), ts.load(model)
    scope.hook("*.attn", on="grad")
    trace = scope.run(torch.randn(2, 3, 4))
    assert alive(storages) > 1
    del trace
    assert alive(storages) == 0


@pytest.mark.usefixtures("no_collector")
def test_activations_die_during_the_run_as_they_do_untraced():
    model = nn.Sequential(*(nn.Tanh() for _ in range(10)))
    storages, counts = watched(model), []
    model[-1].register_forward_hook(lambda *_: counts.append(alive(storages)))
    model(torch.ones(2))
    ts.trace(model, torch.ones(2))
    assert counts == [2, 2]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("last", [nn.Linear(7, 7), nn.BatchNorm2d(2)], ids=["op", "own check"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_failed_run_holds_no_activations(last, mode):
    model = nn.Sequential(Net(), last)
    storages = watched(model[0])
    with mode():
        trace = ts.trace(model, torch.randn(2, 4))
    assert list(trace.findings.module) == ["1"]
    assert storages
    assert alive(storages) == 0


def test_a_deleted_scope_and_trace_free_the_model():
    model = Net()
    scope = ts.load(model)
    scope.hook("*.attn")
    traces = scope.run(torch.ones(4)), scope.run(torch.ones(3))
    traces[0].value(3)
    weight = weakref.ref(model.head.weight)
    del model, scope, traces
    gc.collect()
    assert weight() is None


def test_a_trace_of_generate_holds_no_cache_per_token():
    def caches():
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
        return sum(x.ndim == 4 and x.shape[1::2] == (2, 8) for x in tensors)

    model, before = tiny_gpt(), caches()
    with ts.load(model).record() as trace:
        model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=6)
    assert (trace.modules.module == "").sum() == 6
    assert caches() - before == 4  # the keys and values of two layers, in the last output
