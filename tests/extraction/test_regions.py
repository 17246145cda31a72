"""Code written from recorded ops agrees with the function that was traced, on other inputs too."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tensorscope.torch_compat.nesting import first_tensor
from tests.checks.sketches import noise
from tests.zoo import Net, same

X, Y = noise(4, 4), noise(4, 4).cos() - 0.5
TABLE = noise(4)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * 1, x.sign()

    @staticmethod
    def backward(ctx, gradient, _):
        return -ctx.scale * gradient, None


reverse = Reverse.apply


def through_views(x):
    y = x * 2
    top, left = y[0], y[:, 0]
    top.mul_(3)
    left += x[1]
    y[2, 1:] = 7
    y.T[3].neg_()
    return y + top


def through_out(x):
    out = torch.empty(4, 4)
    torch.add(x.detach(), 1, out=out)
    return out * x


def partly_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale


def in_two_precisions(x):
    with torch.autocast("cpu", torch.bfloat16):
        low = x @ x
        with torch.autocast("cpu", enabled=False):
            high = x @ x
    return low + high


FUNCTIONS = {
    "operators": lambda x: (1 - x) / (2 / x) + (-2.0) ** x.detach().ceil() - -x % 3 + x**2 @ x,
    "logic": lambda x: x * (~(x > 0) | (x <= -1) & (x != 2) ^ (x == x)) + x.detach() // 2,
    "indices": lambda x: x[..., None, ::2][[0, 2]][(1,)] + x[x.argmax(0), 1:3][-1] + x[()][0, 0],
    "getters": lambda x: x.T + x.mT + x.data,
    "literals": lambda x: x.clamp(-math.inf, np.float32(0.3)).nan_to_num(math.nan) + (x * 1j).imag,
    "several results": lambda x: x.max(1).values + x.chunk(2)[1][0] + x[:1].unbind()[0],
    "namespaces": lambda x: torch.linalg.norm(torch.fft.rfft(x).abs()) + torch.special.expit(x),
    "functional": lambda x: F.logsigmoid(F.pad(F.threshold(x, 0, 1), (1, 1))) + F.gelu(x).sum(),
    "pools": lambda x: F.max_pool1d(x, 2, return_indices=True)[0] + F.avg_pool1d(x, 2),
    "einsum": lambda x: torch.einsum("ij,jk->ki", x, x).clone(memory_format=torch.preserve_format),
    "aten": lambda x: torch.ops.aten.add.Tensor(x, torch.ops.aten.relu(x), alpha=2),
    "constants": lambda x: x * TABLE + torch.tensor(np.arange(4.0)) + torch.tensor([1] * 5000)[0],
    "seeded": lambda x: x + torch.rand(4, generator=torch.Generator().manual_seed(3)),
    "views": through_views,
    "out": through_out,
    "no_grad": partly_without_gradient,
    "autocast": in_two_precisions,
    "custom function": lambda x: reverse(x.sin(), 3.0)[0].exp(),
    "checkpoint": lambda x: checkpoint(torch.sin, x + 1, use_reentrant=False) * 2,
}  # fmt: skip


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_output_and_gradient_on_another_input(name, grad):
    original = FUNCTIONS[name]
    with torch.set_grad_enabled(grad):
        trace = ts.trace(original, X)
    for function in (trace.extract(), trace.extract(outputs=[-1])):
        y = Y.clone().requires_grad_()
        found, expected = function(y), original(y)
        same(found, expected)
        same(*(torch.autograd.grad(x.square().sum(), y) for x in (found, expected)))
    assert "apply" not in vars(torch.autograd.Function.__base__)


def test_a_wrapped_builtin_is_a_node_of_the_graph():
    assert ts.trace(lambda x: x**2, X).graph.nodes.op.tolist() == ["pow"]


def test_any_region_gives_the_values_of_its_steps():
    trace, draw = ts.trace(Net(), X), random.Random(0)
    for _ in range(15):
        first, *outputs = sorted(draw.sample(range(len(trace.steps)), 3))
        function = trace.extract(inputs=[first], outputs=outputs)
        same(function.example_inputs[0], trace.value(first))
        same(function(*function.example_inputs), tuple(map(trace.value, outputs)))


def test_a_path_round_the_inputs_is_a_further_input_but_a_constant_is_not():
    trace = ts.trace(lambda x: (x.sin() + torch.ones(4).exp()) * x.cos(), X)
    function = trace.extract(inputs=[0])
    assert [x.name for x in function.signature.inputs] == ["sin", "cos"]
    same(function(X, Y), (X + math.e) * Y)


def test_inputs_and_outputs_keep_the_order_given():
    trace = ts.trace(lambda x: (x.sin() - x.cos()).max(0), X)
    function = trace.extract(inputs=np.array([1, 0]), outputs=[3, 2])
    same(function(X, Y), (*(Y - X).max(0), Y - X))


def test_an_output_that_is_overwritten_later():
    function = ts.trace(lambda x: (x + 1).relu_(), X).extract(outputs=[0, 1])
    same(function(Y), (Y + 1, (Y + 1).relu()))


def test_a_result_that_was_written_through_a_view():
    def original(x):
        y = x + 1
        y[0].zero_()
        return y

    same(ts.trace(original, X).extract(inputs=[0])(Y + 1), original(Y))


def test_inputs_that_share_written_memory_are_refused():
    def original(x):
        y = x + 1
        y[0].zero_()
        return y * 2

    with pytest.raises(ts.UsageError, match="would share"):
        ts.trace(original, X).extract(inputs=[0, 1])


def test_a_write_through_numpy_is_refused():
    def original(x):
        y = x + 1
        y.numpy().fill(0)
        return y + 1

    with (
        pytest.warns(ts.TensorscopeWarning),
        pytest.raises(ts.ReplayError, match="do not reproduce"),
    ):
        ts.trace(original, X).extract(outputs=[-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_and_exported_models(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.GELU(), nn.LayerNorm(4)))
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "model.pt2")
    exported = ts.load(tmp_path / "model.pt2", trust=True).run(X)
    same(exported.extract("1")(Y), model[1](Y))
    scripted = torch.jit.script(model)  # it takes another path once it is warm
    for trace in (exported, ts.trace(scripted, X), ts.trace(scripted, X)):
        for function in (trace.extract(), trace.extract(outputs=[-1])):
            torch.testing.assert_close(first_tensor(function(Y)), model(Y))


def test_a_function_called_f_does_not_hide_the_import():
    def f(x):
        return F.gelu(x)

    assert torch.equal(ts.trace(f, X).extract()(-X), f(-X))
