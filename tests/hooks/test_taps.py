"""`ts.tap` names a tensor inside a forward."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import ops, same


class Tapped(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, x):
        return ts.tap(f"k_{self.number}", ts.tap("q", x * 2) + 1)


@pytest.fixture
def scope():
    return ts.load(nn.Sequential(Tapped(0), Tapped(1)))


def test_an_unhooked_tap_returns_its_tensor_and_is_no_step(scope):
    x = torch.ones(1)
    assert ts.tap("q", x) is x
    assert ts.trace(lambda x: ts.tap("q", x), x).output is x
    assert ops(scope.run(x)) == ["mul", "add"] * 2


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("q", {"0:q": 2, "1:q": 6}),
        ("*.q", {"0:q": 2, "1:q": 6}),
        ("*:q", {"0:q": 2, "1:q": 6}),
        ("1:q", {"1:q": 6}),
        ("k_1", {"1:k_1": 7}),
        ("k_*", {"0:k_0": 3, "1:k_1": 7}),
    ],
)
def test_taps_match_bare_or_by_path(scope, pattern, kept):
    handle = scope.hook(pattern)
    tensors = scope.run(torch.ones(1)).tensors
    assert {name: x.item() for name, x in tensors.items()} == kept
    assert handle.names == list(kept)


def test_a_bare_name_finds_every_call(scope):
    scope.hook("q")
    tensors = scope.run(torch.ones(1)).tensors
    assert ([x.item() for x in tensors.all("q")], tensors["q"].item()) == ([2, 6], 6)


def test_a_tap_is_replaced_by_layer_and_replayed(scope):
    scope.hook("q", lambda name, x, layer: x + 10 * layer, exclude="0")
    trace = scope.run(torch.ones(1))
    assert trace.output.item() == trace.value(3).item() == 17


def test_the_gradient_at_a_tap(scope):
    scope.hook("q", on="grad")
    trace = scope.run(torch.ones(1, requires_grad=True))
    trace.output.backward()
    assert (trace.tensors["0:q"].item(), trace.tensors["1:q"].item()) == (2, 1)


def test_a_tap_in_a_function_or_a_recorded_block():
    scope = ts.load(lambda x: ts.tap("inner", x + 1))
    scope.hook(["inner", "outer"])
    with scope.record() as trace:
        ts.tap("outer", scope.model(torch.ones(1)) * 2)
    assert (trace.tensors["inner"].item(), trace.tensors["outer"].item()) == (2, 4)


def test_a_tap_passes_on_what_is_no_tensor():
    scope = ts.load(lambda x: (ts.tap("mask", None), ts.tap("mask", x)))
    scope.hook("mask")
    trace = scope.run(torch.ones(1))
    assert trace.output[0] is None
    same(trace.tensors.all("mask"), [torch.ones(1)])


def test_a_mistyped_tap_is_refused_or_warned_of(scope):
    with pytest.raises(ts.UsageError, match="No module matches"):
        scope.hook("query")
    scope.hook("k_9")
    with pytest.warns(ts.TensorscopeWarning, match="matched nothing.*k_"):
        scope.run(torch.ones(1))


def test_swapped_arguments_are_refused():
    with pytest.raises(ts.UsageError, match="name first"):
        ts.tap(torch.ones(1), "q")


def test_a_tap_does_not_break_a_compiled_graph(scope):
    compiled = torch.compile(Tapped(0), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 3
    scope = ts.load(compiled)
    scope.hook("q")
    assert scope.run(torch.ones(1)).tensors["q"].item() == 2
