"""Changes that no version counter shows, and a backward pass that leaves the user's graph alone."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tensorscope.tracing.outside_data import checksum
from tests.zoo import Lambda, noisy, same, unseen_counter

either_way = pytest.mark.parametrize("stats", [True, False], ids=["stats", "no stats"])


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), 1e-3, fused=True).step()


UNCOUNTED = {
    "fused optimizer": fused_step,
    "scaled through data": lambda model: model[0].weight.data.mul_(1.001),
    "rows swapped": lambda model: model[0].weight.data.copy_(model[0].weight.data.flip(0)),
    "one row zeroed": lambda model: model[0].weight.data[3].zero_(),
    "one column zeroed": lambda model: model[0].weight.data[:, 3].zero_(),
    "data assigned": lambda model: setattr(model[0].bias, "data", model[0].bias.data + 1e-3),
    "through NumPy": lambda model: model[0].weight.detach().numpy().fill(0.1),
}
ENDINGS = {
    "plain": lambda m, x: x,
    "masked": lambda m, x: x.masked_fill(torch.arange(x.shape[-1]) > 1, -1e9),
    "saturated": lambda m, x: (x * 1e4).tanh(),
}


@either_way
@pytest.mark.parametrize("width", [4, 200], ids=["whole", "sampled"])
@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("change", UNCOUNTED.values(), ids=UNCOUNTED)
def test_weights_that_changed_uncounted_are_refused(change, ending, width, stats):
    model = nn.Sequential(nn.Linear(width, width), Lambda(ending))
    trace = ts.load(model, stats=stats).run(torch.randn(3, width))
    change(model)
    for action in (lambda: trace.value(-1), trace.backward, lambda: trace.extract("0")):
        with pytest.raises(ts.ReplayError, match="The model has changed"):
            action()


def test_one_element_that_the_checksum_misses_shows_in_the_steps():
    model = nn.Sequential(nn.Linear(200, 200), Lambda(ENDINGS["masked"]))
    with torch.no_grad():
        trace = ts.trace(model, torch.randn(3, 200))
    model[0].weight.data[1, 1] += 1
    for action in (lambda: trace.value(-1), trace.backward):
        with pytest.raises(ts.ReplayError, match=r"of step 0 \(linear\)"):
            action()


@either_way
@pytest.mark.parametrize("wider", [lambda x: x.where(x < 3, -1e9), lambda x: x + 1e4])
def test_neither_a_mask_nor_an_offset_widens_the_tolerance(wider, stats):
    count, numbers = unseen_counter(), np.arange(4.0, dtype=np.float32)
    model = Lambda(lambda m, x: torch.from_numpy(wider(x).numpy() + 0.05 * count()).neg().neg())
    trace = ts.load(model, stats=stats).run(torch.from_numpy(numbers))
    with pytest.raises(ts.ReplayError, match="is not deterministic"):
        trace.value(-1)


@either_way
def test_a_layer_that_masks_its_own_weights_is_replayed(stats):
    def forward(module, x):
        module.inner.weight.data *= torch.ones(4, 4).tril()
        return module.inner(x)

    scope = ts.load(Lambda(forward, inner=nn.Linear(4, 4)), stats=stats)
    first, second = scope.run(torch.ones(4)), scope.run(torch.ones(4))
    same(second.value(-1), second.output)
    if stats:
        same(first.value(-1), first.output)
    else:
        with pytest.raises(ts.ReplayError, match="written to by the call itself"):
            first.value(-1)


def test_a_watch_does_not_replay_with_the_weights_of_a_later_fused_step():
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizers = [torch.optim.AdamW(x.parameters(), fused=True) for x in (first, second)]

    def train():
        hidden = first(torch.ones(2))
        first(torch.ones(2)).sum().backward()
        optimizers[0].step()
        (second(hidden) / 0).sum().backward()
        optimizers[1].step()

    with pytest.raises(ts.NonFiniteError), ts.load(first).watch() as watch:
        train()
    assert "The weights have changed" in repr(watch)


def norms(trace):
    return pytest.approx(list(trace.gradients.norm), rel=1e-4, abs=1e-6)


def own_norms(model, loss):
    return [x.norm().item() for x in torch.autograd.grad(loss, list(model.parameters()))]


def test_backward_has_the_running_statistics_of_the_run():
    model, x = noisy().eval(), torch.randn(5, 4)
    trace = ts.trace(model, x)
    expected = own_norms(model, model(x).square().sum())
    model.train()(x * 5)
    assert expected == norms(trace.backward(lambda y: y.square().sum()))


def raw(tensor):
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory)


class Overwriting(torch.autograd.Function):
    """As fused kernels do, it makes the gradient in the memory of what it saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.factor = [2]
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,), gradient = ctx.saved_tensors, gradient.contiguous()
        raw(x)[:] = ctx.factor.pop() * raw(x) * raw(gradient)
        return x


@pytest.mark.parametrize("way", ["plain", "replaced value", "not deterministic", "own loss"])
def test_the_users_graph_gives_the_same_gradient_afterwards(way):
    def gradient(looks):
        torch.manual_seed(0)
        count = unseen_counter() if way == "not deterministic" else int
        model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda m, x: Overwriting.apply(x + count())))
        scope = ts.load(model)
        if way == "replaced value":
            scope.hook("0", lambda name, x, layer: x * 2)
        trace = scope.run(torch.randn(3, 4))
        loss = trace.output.sum()
        if looks:
            trace.backward((lambda y: loss) if way == "own loss" else torch.sum)
        loss.backward()
        assert not looks or [x.grad.norm().item() for x in model.parameters()] == norms(trace)
        return model[0].weight.grad

    same(gradient(looks=True), gradient(looks=False))


def test_a_retained_gradient_of_the_users_is_left_alone():
    trace = ts.trace(nn.Linear(2, 2), torch.ones(2))
    trace.output.retain_grad()
    assert trace.backward().output.grad is None
    trace.output.sum().backward()
    same(trace.backward().output.grad, torch.ones(2))


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_through_a_checkpoint_leaves_its_buffers(reentrant):
    def forward(module, x):
        return checkpoint(module.inner, module.first(x), use_reentrant=reentrant)

    model = Lambda(forward, first=nn.Linear(4, 4), inner=noisy())
    trace = ts.trace(model, torch.randn(5, 4))
    before = [x.clone() for x in model.buffers()]
    assert set(trace.backward().gradients.status) <= {"ok", "zero"}
    same(list(model.buffers()), before)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda: nn.LazyLinear(2), torch.ones(3)),
        (lambda: nn.Embedding(4, 8, max_norm=0.1), torch.arange(2)),
    ],
    ids=["lazy", "max_norm"],
)
def test_a_call_that_makes_its_weights_has_gradients(model, x):
    trace = ts.trace(model := model(), x).backward(torch.sum)
    assert own_norms(model, trace.output.sum()) == norms(trace)


def test_an_input_that_was_refilled_unseen_is_taken_as_it_was():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    trace, expected = ts.trace(model, x), own_norms(model, model(x).sum())
    x.numpy()[:] = 7
    assert expected == norms(trace.backward(torch.sum))


def tied():
    model = Lambda(lambda m, x: m.inner(x) @ m.transposed, inner=nn.Linear(4, 4))
    model.transposed = model.inner.weight.t()
    return model


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_gradients_flow_through_an_attribute_that_has_a_graph(mode):
    model, x = tied(), torch.randn(3, 4)
    with mode():
        trace = ts.trace(model, x)
    assert norms(trace.backward(torch.sum)) == own_norms(model, model(x).sum())


def test_gradients_flow_through_an_input_that_has_a_graph_or_the_verdict_says_so():
    model = nn.Linear(4, 4)
    hidden = model(torch.randn(3, 4))
    trace = ts.trace(model, hidden).backward(torch.sum)
    assert own_norms(model, model(hidden).sum()) == norms(trace)
    with torch.no_grad():
        trace = ts.trace(model, hidden)
    assert "not fully checked" in trace.backward(torch.sum).report()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_loss_sees_the_present_and_what_the_call_left(mode):
    def forward(module, x):
        module.penalty = (y := module.inner(x)).square().sum()
        return y

    def loss(y):
        return norm(y * batch["y"]).square().sum() * model.weight + y.sum() + model.penalty

    model, norm = Lambda(forward, inner=nn.Linear(4, 4)), nn.BatchNorm1d(4).requires_grad_(False)
    batch = {"x": torch.randn(3, 4), "y": torch.zeros(3, 4)}
    with mode():
        trace = ts.trace(lambda: model(batch["x"]))
    batch["y"], model.weight = torch.randn(3, 4), 0.5
    found = norms(trace.backward(loss))
    assert norm.num_batches_tracked == 0
    assert own_norms(model, loss(model(batch["x"]))) == found


def test_backward_after_fused_attention_is_verified():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True).eval()
    count = unseen_counter()
    with torch.no_grad():
        trace = ts.trace(lambda x: layer(x) * (1 + count()), torch.randn(2, 3, 4))
    with pytest.raises(ts.ReplayError, match="is not deterministic"):
        trace.backward()


HANDED_OVER = {
    "list": lambda x, order: x[order.tolist()],
    "array": lambda x, order: x[order],
    "from_numpy": lambda x, order: x[torch.from_numpy(order)],
    "long list": lambda x, order: torch.tensor(order.repeat(600).tolist()),
}


@pytest.mark.parametrize("way", HANDED_OVER.values(), ids=HANDED_OVER)
def test_another_shuffle_is_refused_though_its_statistics_are_the_same(way):
    x, count = torch.arange(9.0), unseen_counter()
    steady = ts.trace(lambda x: way(x, np.roll(np.arange(9), 1)) * 2, x)
    same(steady.value(-1), steady.output)
    with pytest.raises(ts.ReplayError, match="was handed other data"):
        ts.trace(lambda x: way(x, np.roll(np.arange(9), count())) * 2, x).value(-1)


FILLED = {
    "zeroed": lambda x, buffer: x + buffer.zero_(),
    "out": lambda x, buffer: torch.add(x, 1, out=buffer),
    "like": lambda x, buffer: x + torch.ones_like(buffer),
    "its type": lambda x, buffer: (x * 2).long().type_as(buffer),
}


@pytest.mark.parametrize("way", FILLED.values(), ids=FILLED)
def test_what_a_numpy_buffer_held_before_does_not_count(way):
    x, count = torch.arange(9.0), unseen_counter()
    trace = ts.trace(lambda x: way(x, torch.from_numpy(np.full(9, count(), "f"))) * 2, x)
    same(trace.value(-1), trace.output)


def test_a_huge_broadcast_array_is_not_copied():
    huge = np.lib.stride_tricks.as_strided(np.arange(4.0), (2**40, 4), (0, 8))
    assert checksum(torch.from_numpy(huge)) == checksum(huge) != 0
