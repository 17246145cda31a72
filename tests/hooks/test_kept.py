"""The outputs and gradients that hooks keep, and their budget."""

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import ATTENTIONS, Lambda, noted, same, seen_by_torch, zeroed


def test_input_output_and_gradient_under_one_name(scope, x):
    for side in "grad", "input", "output":
        scope.hook("head", on=side)
    trace = scope.run(x)
    (trace.output * 3).sum().backward()
    before = seen_by_torch(scope.model, x)["h.2"]
    expected = {"head": trace.output, "head@input": before, "head@grad": torch.full((5, 2), 3.0)}
    same(dict(trace.tensors), expected)


@pytest.mark.parametrize("inside", [False, True])
def test_gradients_in_a_recording_or_by_a_later_backward(scope, x, inside):
    outputs = seen_by_torch(scope.model, x)
    expected = torch.autograd.grad(outputs[""].square().sum(), [outputs[n] for n in ATTENTIONS])
    scope.hook("*.attn", on="grad")
    with scope.record() as trace:
        loss = scope.model(x).square().sum()
        if inside:
            loss.backward()
    if not inside:
        trace.output.square().sum().backward()
    same([trace.tensors.all(name) for name in ATTENTIONS], [[one] for one in expected])


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4)])
@pytest.mark.parametrize("in_place", [False, True])
def test_gradients_are_kept_and_replaced_through_a_relu(shape, in_place):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU(in_place)), torch.randn(shape)
    (expected,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    scope = ts.load(model)
    scope.hook("0", on="grad")
    scope.hook("0", lambda name, gradient, layer: gradient * 2, on="grad")
    trace = scope.run(x)
    trace.output.sum().backward()
    same(trace.tensors.all("0"), [(model[0](x) > 0).float()])
    same(model[0].weight.grad, expected * 2)


def test_a_gradient_hook_on_an_input_ends_with_the_run():
    scope, x = ts.load(nn.Identity()), torch.ones(2, requires_grad=True)
    scope.hook("", zeroed, on="grad")
    with scope.record():
        scope.model(x).sum().backward()
    x.sum().backward()
    same(x.grad, torch.ones(2))


def test_a_gradient_hook_without_gradients_leaves_a_note(scope, x):
    scope.hook("head", on="grad")
    with torch.no_grad():
        assert noted(scope.run(x), "do not require gradients")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_kept_tensors_are_detached_and_safe_from_later_writes(x, mode):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    scope = ts.load(model)
    scope.hook("0")
    scope.hook("1", on="input")
    with mode():
        tensors = scope.run(x).tensors
    same([tensors["0"], tensors["1"]], [model[0](x)] * 2)
    assert not tensors["0"].requires_grad


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|Sparse)")
@pytest.mark.parametrize(
    ("convert", "back"),
    [
        (torch.Tensor.to_sparse, torch.Tensor.to_dense),
        (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
        (lambda x: torch.nested.as_nested_tensor(x), lambda x: torch.stack(x.unbind())),
    ],
    ids=["coo", "csr", "nested"],
)
def test_other_layouts_are_kept(x, convert, back):
    scope = ts.load(nn.Identity())
    scope.hook("")
    same(back(scope.run(convert(x)).tensors[""]), x)


def test_a_tensor_kept_under_vmap_is_usable(x):
    scope = ts.load(Lambda(lambda m, x: torch.vmap(m.inner)(x), inner=nn.Tanh()))
    scope.hook("inner")
    same(scope.run(x).tensors["inner"], x.tanh())


def test_what_was_kept_before_an_error_is_there(x):
    scope = ts.load(nn.Sequential(nn.Tanh(), nn.Linear(7, 7), nn.ReLU()))
    scope.hook("?")
    same(dict(scope.run(x).tensors), {"0": x.tanh()})


def test_the_budget_refuses_tensors_and_never_the_run(scope, x):
    assert scope.budget == 2 << 30
    scope.budget = 2 * x.nbytes
    scope.hook("*.attn")
    for _ in range(2):
        with pytest.warns(ts.TensorscopeWarning, match="1 tensor did not fit"):
            trace = scope.run(x)
        assert list(trace.tensors) == ATTENTIONS[:2]
    same(trace.output, scope.model(x))
    with pytest.raises(KeyError, match="budget"):
        trace.tensors["h.2.attn"]


@pytest.mark.parametrize(
    ("size", "count"), [("4GiB", 4 << 30), ("1.5 kB", 1500), (1e9, 10**9), (0, 0)]
)
def test_a_budget_is_read_as_people_write_it(scope, size, count):
    scope.budget = size
    assert scope.budget == count


@pytest.mark.parametrize("size", [-1, "lots", None])
def test_a_senseless_budget_is_refused(scope, size):
    with pytest.raises(ts.UsageError, match="4GiB"):
        scope.budget = size
