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
