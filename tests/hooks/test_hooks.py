"""Callbacks: their order, their replacements and their errors."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import Lambda, noted, ops, same, tiny_gpt, zeroed


def test_callbacks_get_the_name_and_layer_index_in_the_order_added(scope, x):
    calls = []
    scope.hook(["h.2.mlp.0", "head"], lambda name, x, layer: calls.append((name, layer)))
    scope.hook(["head", "h.1:add"], lambda name, x, layer: calls.append((name.upper(), layer)))
    trace = scope.run(x)
    assert calls == [("H.1:ADD", 1), ("H.1:ADD", 1), ("h.2.mlp.0", 2), ("head", -1), ("HEAD", -1)]
    assert not trace.tensors
    same(trace.output, scope.model(x))


def test_each_hook_sees_what_the_last_one_returned(scope, x):
    scope.hook("head", lambda name, x, layer: x + 1)
    scope.hook("head")
    scope.hook("head", lambda name, x, layer: x * 2)
    scope.hook("head", lambda name, x, layer: x.sum().item())
    trace = scope.run(x)
    same([trace.tensors["head"], trace.output], [scope.model(x) + 1, (scope.model(x) + 1) * 2])


def test_two_hooks_that_keep_one_tensor_make_one_entry(scope, x):
    scope.hook("head")
    scope.hook("*")
    assert len(scope.run(x).tensors.all("head")) == 1


def test_hooks_fire_only_in_runs_and_until_removed(scope, x):
    expected = scope.model(x)
    with scope.hook("head", zeroed) as handle:
        assert scope.has_hooks
        same([scope.model(x), scope.run(x).output], [expected, expected * 0])
        same(ts.trace(scope.model, x).output, expected)
    handle.remove()
    assert not scope.has_hooks
    scope.hook("head", zeroed)
    scope.clear_hooks()
    same(scope.run(x).output, expected)


def test_a_callback_can_remove_its_own_hook(scope, x):
    names = []
    handle = scope.hook("*.attn", lambda name, x, layer: names.append(name) or handle.remove())
    scope.run(x)
    assert names == ["h.0.attn"]


@pytest.mark.parametrize("pattern", ["h.1.attn", "h.1.attn:linear"])
@pytest.mark.parametrize("edit", [lambda x: x * 3, lambda x: x.mul_(3), lambda x: [x.mul_(3)]])
def test_a_replacement_acts_like_torchs_own_forward_and_backward(scope, x, pattern, edit):
    model = scope.model
    with model.h[1].attn.register_forward_hook(lambda module, args, output: output * 3):
        expected = model(x)
    scope.hook(pattern, lambda name, x, layer: edit(x))
    trace = scope.run(x)
    same(trace.output, expected)
    same(*(torch.autograd.grad(y.sum(), model.parameters()) for y in (trace.output, expected)))
    assert ops(trace) == ops(ts.trace(model, x))
    assert noted(trace, "replaced")


@pytest.mark.parametrize("op", ["setitem", "add_"])
def test_replacing_the_result_of_a_write_reaches_the_tensor_written_to(op):
    def model(x):
        y = x.clone()
        y[0] = 5
        y.add_(1)
        return y

    scope = ts.load(model)
    scope.hook(f":{op}", lambda name, x, layer: x * 2)
    assert scope.run(torch.ones(2)).output.tolist() == {"setitem": [11, 3], "add_": [12, 4]}[op]


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Result:
    first: torch.Tensor
    second: torch.Tensor


CONTAINERS = {
    "tuple": (lambda a, b: (None, a, b), lambda y: y[1:]),
    "list": (lambda a, b: [[a], b], lambda y: (y[0][0], y[1])),
    "dict": (lambda a, b: {"n": 1, "a": a, "b": b}, lambda y: (y["a"], y["b"])),
    "namedtuple": (Pair, lambda y: (y.first, y.second)),
    "dataclass": (Result, lambda y: (y.first, y.second)),
    "torch's": (lambda a, b: torch.return_types.max((a, b)), lambda y: (y.values, y.indices)),
}


@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("every", [False, True])
def test_hooks_reach_the_first_or_every_tensor_in_a_container(x, pack, unpack, every):
    scope = ts.load(nn.Sequential(Lambda(lambda _, x: pack(x + 1, x + 2))))
    scope.hook("0", every=every)
    scope.hook("0", lambda name, x, layer: -x, every=every)
    trace = scope.run(x)
    assert type(trace.output) is type(pack(x, x))
    same(unpack(trace.output), (-(x + 1), -(x + 2) if every else x + 2))
    same(dict(trace.tensors), {"0": x + 1} | ({"0[1]": x + 2} if every else {}))


def test_replacing_inside_a_model_output():
    model, ids = tiny_gpt(), torch.tensor([[1, 2, 3]])
    scope = ts.load(model)
    scope.hook("transformer", lambda name, x, layer: x * 2)
    scope.hook("", lambda name, x, layer: -x)
    output, plain = scope.run(ids).output, model(ids)
    assert type(output) is type(plain)
    same([output.logits, output["logits"], output[0]], [plain.logits * -2] * 3)
    assert output.past_key_values.get_seq_length() == 3


@pytest.mark.parametrize("pattern", ["inner", "inner:sub"])
@pytest.mark.parametrize("every", [False, True])
def test_inputs_are_kept_and_replaced(x, pattern, every):
    inner = Lambda(lambda _, a, b: torch.sub(a, other=b))
    scope = ts.load(Lambda(lambda m, x: m.inner(x, b=x * 3), inner=inner))
    scope.hook(pattern, on="input", every=every)
    scope.hook(pattern, lambda name, x, layer: x * 2, on="input", every=every)
    trace = scope.run(x)
    same(dict(trace.tensors), {pattern: x} | ({f"{pattern}[1]": x * 3} if every else {}))
    same(trace.output, x * 2 - x * 3 * (2 if every else 1))


def test_an_input_hook_does_not_fire_for_calls_that_are_no_steps(x):
    scope = ts.load(lambda x: x.sum().item())
    scope.hook(":*", on="input")
    assert list(scope.run(x).tensors) == [":sum"]


def swallowing(module, x):
    try:
        return module.inner(x)
    except BaseException:
        return x


def translating(module, x):
    try:
        return module.inner(x)
    except Exception:
        raise ValueError("the model's") from None


@pytest.mark.parametrize("forward", [lambda m, x: m.inner(x), swallowing, translating])
@pytest.mark.parametrize("pattern", ["inner", "inner:tanh"])
def test_a_callbacks_error_is_the_hooks_whatever_the_model_does(x, forward, pattern):
    scope = ts.load(Lambda(forward, inner=nn.Tanh()))
    scope.hook(pattern, lambda name, x, layer: x.view(7))
    with pytest.raises(ts.HookError, match=pattern) as caught:
        scope.run(x)
    assert "invalid for input" in str(caught.value.__cause__)
    with pytest.raises(ts.HookError), scope.record() as trace:
        scope.model(x)
    assert trace.error is None
    assert trace.findings.empty


def test_a_gradient_callbacks_error_is_the_hooks(scope, x):
    scope.hook("head", lambda name, x, layer: 1 / 0, on="grad")
    with pytest.raises(ts.HookError, match="ZeroDivisionError"):
        scope.run(x).output.sum().backward()
