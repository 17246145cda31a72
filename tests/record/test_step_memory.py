"""A step's `memory` is what it allocated, and nothing that was there before."""

import pytest
import torch
from torch import nn

import tensorscope as ts


@pytest.mark.parametrize(
    "function",
    [
        torch.atleast_3d,
        torch.asarray,
        lambda x: torch.asarray(x, copy=True),
        lambda x: torch.asarray(x, dtype=torch.float64),
        lambda x: torch.einsum("ab->ba", x),
        lambda x: torch.einsum("ab->b", x),
        lambda x: x.sum_to_size(2, 3),
        lambda x: x.sum_to_size(1, 3),
        lambda x: x.to_dense(),
        lambda x: x.resolve_conj(),
        lambda x: x.conj_physical(),
        lambda x: x.unsafe_chunk(2)[0],
    ],
)
def test_an_op_that_hands_on_its_operands_memory_takes_none(function):
    trace = ts.trace(function, x := torch.ones(2, 3))
    is_shared = trace.output.data_ptr() == x.data_ptr()
    assert list(trace.steps.memory) == [0 if is_shared else trace.output.nbytes]


def test_reading_a_gradient_takes_none_and_computing_one_does():
    model = nn.Linear(4, 2)
    model.weight.grad = torch.ones(2, 4)
    with ts.load(model).record() as trace:
        assert model.weight.grad is not None
        torch.autograd.grad(model(torch.ones(4)).sum(), model.weight)
    assert list(trace.steps.memory[trace.steps.op == "grad"]) == [0, 32]
