import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts


@pytest.mark.parametrize(
    "call", [lambda model, x: model(x), lambda *x: checkpoint(*x, use_reentrant=True)]
)
def test_a_backward_step_has_the_memory_of_the_gradients_that_it_makes(call):
    model, x = nn.Linear(4, 2), torch.ones(3, 4, requires_grad=True)
    with ts.load(model).record() as trace:
        call(model, x).sum().backward()
        call(model, x).sum().backward()
        model.zero_grad()
        torch.autograd.backward([call(model, x).sum()])
    assert list(trace.steps.memory[trace.steps.op == "backward"]) == [40 + 48, 0, 40]


def test_a_custom_function_may_have_a_variable_like_a_leafs_node():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.variable = 2
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.variable

    x = torch.ones(3, requires_grad=True)
    trace = ts.trace(lambda x: Scale.apply(x).sum().backward(), x)
    trace.assert_ok()
    assert trace.steps.memory.iloc[-1] == 12
    ts.trace(Scale.apply, x).backward().assert_ok()
