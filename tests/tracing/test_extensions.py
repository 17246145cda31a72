"""Torch's own means of extension: transforms, custom functions, subclasses and modes."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tensorscope as ts
from tests.zoo import BLOCK_OPS, Block, Lambda, check_statistics, noted, ops, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")


def halved(model):
    return {name: parameter / 2 for name, parameter in model.named_parameters()}


TRANSFORMS = {
    "vmap": lambda m, x: torch.vmap(m)(x),
    "grad": lambda m, x: torch.func.grad(lambda x: m(x).sum())(x),
    "per-sample grad": lambda m, x: torch.vmap(torch.func.grad(lambda x: m(x).sum()))(x),
    "jacrev": lambda m, x: torch.func.jacrev(m)(x),
    "jvp": lambda m, x: torch.func.jvp(m, (x,), (x,)),
    "hessian": lambda m, x: torch.func.hessian(lambda x: m(x).sum())(x[0]),
    "functionalize": lambda m, x: torch.func.functionalize(lambda x: m(x).add_(1))(x),
    "functional_call": lambda m, x: torch.func.functional_call(m, halved(m), x),
    "autograd.grad": lambda m, x: torch.autograd.grad(m(x).sum(), m.attn.weight, create_graph=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("recorded", [False, True])
def test_function_transforms(transform, recorded):
    block, x = Block(), torch.randn(2, 4)
    if recorded:
        with ts.load(block).record() as trace:
            output = transform(block, x)
    else:
        trace = ts.trace(Lambda(lambda m, x: transform(m.block, x), block=block), x)
        output = trace.output
    same(output, transform(block, x))
    assert ops(trace).count("tanh") == 1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("grad", [False, True])
def test_cond(sign, grad):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) * 2

    x = torch.full((2,), float(sign), requires_grad=grad)
    expected, trace = model(x), ts.trace(model, x)
    same([trace.output, trace.value(-1)], [expected] * 2)
    if grad:
        same(torch.autograd.grad(trace.output.sum(), x), torch.autograd.grad(expected.sum(), x))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_custom_autograd_functions_keep_their_backward():
    x = torch.ones(2, requires_grad=True)
    trace = ts.trace(lambda x: Reverse.apply(x).sum(), x)
    assert (ops(trace), list(trace.steps.inputs)) == (["mul", "Reverse", "sum"], [(), (0,), (1,)])
    trace.output.backward()
    same(x.grad, -torch.ones(2))


def test_a_tensor_subclass_sees_only_the_models_calls():
    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    model, x = Block(), torch.randn(2, 4).as_subclass(Logged)
    expected = model(x)
    plain_calls, calls = calls, []
    trace = ts.trace(model, x)
    assert calls == plain_calls
    assert (type(trace.output), ops(trace)) == (Logged, BLOCK_OPS)
    check_statistics(trace.steps.iloc[-1], expected)


def test_a_wrapper_subclass_runs_without_statistics():
    from torch.testing._internal.two_tensor import TwoTensor

    model, x = Block(), torch.randn(2, 4)
    trace = ts.trace(model, TwoTensor(x, x + 1))
    same([trace.output.a, trace.output.b], [model(x), model(x + 1)])
    assert ops(trace) == BLOCK_OPS
    assert noted(trace, "no statistics")


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    __torch_dispatch__ = FunctionLog.__torch_function__


@pytest.mark.parametrize("kind", [FunctionLog, DispatchLog])
@pytest.mark.parametrize("inside", [False, True])
def test_the_users_modes_see_only_the_models_calls(kind, inside):
    def logged(function, *args):
        mode.calls = []
        with mode:
            return function(*args)

    model, x, mode = Block(), torch.randn(2, 4), kind()
    logged(model, x)
    expected, scope = mode.calls, ts.load(logged if inside else model)
    trace = scope.run(model, x) if inside else logged(scope.run, x)
    assert ops(trace) == BLOCK_OPS
    assert mode.calls == expected


@pytest.mark.parametrize("inside", [False, True])
def test_a_default_device_applies(inside):
    def on_meta(function, *args):
        with torch.device("meta"):
            return function(*args)

    def model():
        return torch.ones(2) + 1

    trace = ts.trace(on_meta, model) if inside else on_meta(ts.trace, model)
    assert list(trace.steps.device) == ["meta", "meta"]
