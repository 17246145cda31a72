"""Habits of real architectures that once misled a replay, each in a few lines."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import tensorscope as ts
from tests.architectures.trials import TRIALS, Case, assert_healthy
from tests.zoo import Lambda, marks, same


def installs_a_hook(module, x):
    """As transformers collects hidden states."""
    if not getattr(module, "installed", False):
        module.layer.register_forward_hook(lambda _, args, output: output + 1)
        module.installed = True
    return module.layer(x).tanh()


def caches_an_attribute(module, x):
    if module.scale is None:
        module.scale = torch.tensor(4.0).sqrt()
    return module.layer(x) / module.scale


def caches_in_a_dict(module, x):
    if len(x) not in module.tables:
        module.tables[len(x)] = torch.arange(len(x)).unsqueeze(1)
    return module.layer(x) + module.tables[len(x)]


def caches_in_a_buffer(module, x):
    if not hasattr(module, "table"):
        module.register_buffer("table", torch.arange(4.0), persistent=False)
    return module.layer(x) + module.table


def fills_through_views(module, x):
    joined = x.new_empty(len(x), 8)
    joined[:, :4].copy_(module.layer(x))
    joined[:, 4:].copy_(x)
    return joined.tanh()


def fills_row_by_row(module, x):
    rows = torch.empty_like(x)
    for number, row in enumerate(module.layer(x)):
        rows[number] = row
    return rows.tanh()


def fills_by_index(module, x):
    rows = torch.empty_like(x)
    for part in torch.arange(len(x)).chunk(3):
        rows.index_copy_(0, part, module.layer(x[part]))
    return rows.tanh()


FIRST_CALLS = [installs_a_hook, caches_an_attribute, caches_in_a_dict, caches_in_a_buffer]
FILLS = [fills_through_views, fills_row_by_row, fills_by_index]


def model_with(habit):
    return Lambda(habit, layer=nn.Linear(4, 4), scale=None, tables={})


class Junk(TorchFunctionMode):
    """Fresh memory is different each time, as it may be, with NaN among the numbers."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.new_empty, torch.empty_like) and result.is_floating_point():
            result.normal_(generator=self.generator).log_()
        return result


@pytest.mark.parametrize("habit", FIRST_CALLS + FILLS)
def test_every_trial_passes(habit):
    with Junk():
        for trial in TRIALS:
            trial(Case(model_with(habit), (torch.randn(5, 4),), {}))


@pytest.mark.parametrize("habit", FIRST_CALLS + FILLS)
def test_every_step_has_a_value_and_the_model_is_left_alone(habit):
    model, x = model_with(habit), torch.randn(5, 4)
    with Junk():
        trace = ts.trace(model, x)
        before = marks(model)
        values = [trace.value(step) for step in trace.steps.index]
    same(values[-1], trace.output)
    assert marks(model) == before
    same(model(x), trace.output)


@pytest.mark.parametrize("habit", FIRST_CALLS + FILLS)
def test_a_probe_finds_nothing(habit):
    with Junk():
        assert_healthy(ts.load(model_with(habit)).probe(torch.randn(5, 4)))


@pytest.mark.parametrize("habit", FIRST_CALLS)
def test_a_comparison_does_not_change_the_next_result(habit):
    model, x = model_with(habit), torch.randn(5, 4)
    expected = copy.deepcopy(model)(x)
    ts.compare(model, copy.deepcopy(model), x)
    same(model(x), expected)


class Reversible(torch.autograd.Function):
    """Keeps no activation, and differentiates its layer inside its own backward, as Reformer."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.save_for_backward(x)
        ctx.layer = layer
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return x.grad, None


def test_a_backward_pass_inside_the_backward_pass_is_seen_and_touches_no_grad():
    model = model_with(lambda module, x: Reversible.apply(module.layer(x), module.inner))
    model.inner, x = nn.Linear(4, 4), torch.randn(5, 4)
    model(x).sum().backward()
    before = [weight.grad.clone() for weight in model.parameters()]
    gradients = ts.trace(model, x).backward(torch.sum).gradients
    same([weight.grad for weight in model.parameters()], before)
    assert list(gradients["norm"]) == pytest.approx([x.norm().item() for x in before], rel=1e-4)


def test_a_replay_does_not_differentiate_targets_beside_an_input_that_asks():
    rates, counts = torch.rand(4, requires_grad=True) + 1, torch.zeros(4)
    trace = ts.trace(nn.PoissonNLLLoss(full=True), rates, counts)  # no slope at a count of 0
    trace.output.backward()
    assert_healthy(trace.backward())


def lazy():
    torch.manual_seed(1)
    return nn.Sequential(nn.Tanh(), nn.LazyLinear(3), nn.LazyBatchNorm1d())


def test_a_lazy_module_has_the_same_steps_from_its_first_call():
    model, x = lazy(), torch.randn(5, 4)
    first, second = ts.trace(model, x), ts.trace(model, x)
    assert list(first.steps["op"]) == list(second.steps["op"])
    with pytest.raises(ts.ReplayError, match=r"since the run began: 1\.weight .* Run it again"):
        first.value(1)
    same(second.value(-1), second.output)


def test_going_back_keeps_the_weights_that_a_lazy_module_made():
    x, plain = torch.randn(5, 4), lazy()
    expected, model = plain(x), lazy()
    same(ts.load(model).debug(x).resume().goto(0).resume().output, expected)
    same(model.state_dict(), plain.state_dict())


def test_lazy_modules_can_be_compared():
    x = torch.randn(5, 4)
    assert ts.compare(lazy(), lazy(), x).first is None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("apply", [Rounded.apply, lambda x: Rounded.apply(x)], ids=["bound", "not"])
def test_an_extracted_custom_function_keeps_its_gradient(apply):
    x, forward = torch.randn(4, requires_grad=True), vars(Rounded)["forward"]
    function = ts.trace(lambda x: apply(x * 3) + 1, x).extract()
    same(torch.autograd.grad(function(x).sum(), x)[0], torch.full((4,), 3.0))
    assert vars(Rounded)["forward"] is forward
