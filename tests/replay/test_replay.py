"""`trace.value` gives the value that a step really had, or says why it cannot."""

import contextlib
import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import (
    Block,
    Lambda,
    Net,
    marks,
    noisy,
    ops,
    same,
    tiny_gpt,
    unseen_counter,
    witnessed,
)

either_way = pytest.mark.parametrize("stats", [True, False], ids=["stats", "no stats"])


def seed(number=1):
    torch.default_generator.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def check_values(trace, expected, stride=1):
    assert len(ops(trace)) == len(expected)
    for step in reversed(range(0, len(expected), stride)):
        same(trace.value(step), expected[step])


def writes(module, x):
    x.mul_(2)
    y = x.clone()
    y[0] = 7
    y[:, 1].neg_()
    return y.sort().values + x.chunk(2, 1)[0].sum()


def draws(module, x):
    return x * random.random() + float(np.random.rand()) + torch.randn(4)


def rebinds(module, x):
    module.total = module.total + x.sum()
    return x * module.total


MODELS = {
    "plain": Block,
    "dropout and batch norm": noisy,
    "writes": lambda: Lambda(writes),
    "three generators": lambda: Lambda(draws),
    "rebound buffer": lambda: Lambda(rebinds, total=nn.Buffer(torch.ones(()))),
    "lstm": lambda: nn.LSTM(4, 3, num_layers=2, dropout=0.5),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "non-finite": lambda: Lambda(lambda _, x: x.log().div(0).nan_to_num()),
}


@either_way
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_every_step_has_its_real_value_whatever_happened_since(build, stats):
    model, x = build(), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    seed()
    expected = witnessed(twin, x.clone())
    seed()
    trace = ts.load(model, stats=stats).run(x)
    model(x.add_(1))
    model.eval()
    check_values(trace, expected)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("during", ["run", "replay"])
def test_replay_uses_the_modes_of_the_run(mode, during):
    model, x = noisy(), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    with mode() if during == "run" else contextlib.nullcontext():
        seed()
        expected = witnessed(twin, x)
        seed()
        trace = ts.trace(model, x)
    with mode() if during == "replay" else contextlib.nullcontext():
        check_values(trace, expected)


INPUTS = {
    "transposed": lambda x: (x.T, x),
    "expanded": lambda x: (x[0].expand(4, 4), x),
    "one tensor twice": lambda x: (x, x),
    "overlapping windows": lambda x: (x.flatten()[:7].unfold(0, 4, 1), x),
    "not a leaf": lambda x: (x.requires_grad_() * 2, x * 3),
}


@either_way
@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_inputs_keep_their_strides_and_identity(make, stats):
    def model(a, b):
        return (a * (a is b) + a.stride(0)).sum() + b

    x = torch.randn(4, 4)
    check_values(ts.load(model, stats=stats).run(*make(x.clone())), witnessed(model, *make(x)))


def test_inputs_that_share_memory_do_so_in_the_replay():
    base = torch.zeros(4)
    trace = ts.trace(lambda a, b: (a.add_(1), b.sum()), base, base[:2])
    assert trace.value(1).item() == 2
    same(base, torch.ones(4))


def test_containers_that_the_model_consumes():
    batch = {"items": [torch.ones(1), torch.zeros(1)]}
    trace = ts.trace(lambda batch: batch.pop("items").pop(0) + 1, batch)
    assert trace.value(0).item() == trace.value(0).item() == 2
    assert batch == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_that_the_model_extends(mode):
    model, prompt, token = tiny_gpt(), torch.tensor([[1, 2, 3]]), torch.tensor([[4]])
    with mode():
        expected = witnessed(model, token, past_key_values=model(prompt).past_key_values)
        cache = model(prompt).past_key_values
        trace = ts.trace(model, token, past_key_values=cache)
    check_values(trace, expected, stride=5)
    assert cache.get_seq_length() == 4


@either_way
def test_a_recording_with_several_calls_and_ops_between(stats):
    def body(model, head):
        y = model(x)
        z = torch.cat([y, y.flip(0) + torch.randn(5, 2)], 1)
        row = z[0]
        z[:, 0] = 1
        row.mul_(2)
        head(model(z).relu_()).sum()
        model(x * y.max().item())

    model, head, x = noisy(), nn.Linear(2, 1), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    seed()
    expected = witnessed(body, twin, head)
    seed()
    with ts.load(model, stats=stats).record() as trace:
        body(model, head)
    x.zero_()
    check_values(trace, expected)


@either_way
def test_an_input_refilled_through_numpy_is_refused(stats):
    model, array = nn.Tanh(), np.zeros(2, np.float32)
    x = torch.from_numpy(array)
    with ts.load(model, stats=stats).record() as trace:
        model(x)
        array += 1
        model(x)
    with pytest.raises(ts.ReplayError, match="on replay the min"):
        trace.value(1)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_generate(options):
    model, prompt = tiny_gpt(), torch.tensor([[1, 2, 3]])
    seed()
    expected = witnessed(model.generate, prompt, max_new_tokens=3, **options)
    seed()
    with ts.load(model).record() as trace:
        model.generate(prompt, max_new_tokens=3, **options)
    check_values(trace, expected, stride=len(expected) // 12)
    for step in trace.steps.query("op == 'multinomial' or module == 'lm_head'").index:
        same(trace.value(step), expected[step])


def test_generate_as_the_model():
    model = tiny_gpt()
    trace = ts.trace(model.generate, torch.tensor([[1, 2, 3]]), max_new_tokens=3, do_sample=True)
    same(trace.value(trace.steps.query("op == 'cat' and dtype == 'int64'").index[-1]), trace.output)


@either_way
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [torch.add, torch.Tensor.add_], ids=["returned", "in place"])
@pytest.mark.parametrize(
    ("pattern", "on"), [("*.attn", "output"), ("*.mlp", "input"), ("*:add", "output")]
)
def test_replaced_values_are_replayed_without_the_callback(pattern, on, edit, mode, stats):
    scope, counter = ts.load(Net(), stats=stats), itertools.count(1)
    scope.hook(pattern, lambda name, x, layer: edit(x, torch.rand(4) + next(counter)), on=on)
    with mode():
        trace = scope.run(torch.randn(5, 4))
    fired = next(counter)
    same(trace.value(-1), trace.output)
    assert next(counter) == fired + 1


def test_a_callback_that_draws_random_numbers_does_not_shift_the_replay():
    scope = ts.load(noisy())
    scope.hook("0", lambda name, x, layer: x + torch.randn_like(x))
    trace = scope.run(torch.randn(5, 4))
    same(trace.value(-1), trace.output)


def test_a_replaced_step_keeps_its_own_value():
    scope = ts.load(lambda x: x.exp() + 1)
    scope.hook(":exp", lambda name, x, layer: x * 5)
    trace = scope.run(torch.zeros(1))
    scope.clear_hooks()
    assert [trace.value(0).item(), trace.value(1).item()] == list(trace.steps["max"]) == [1, 6]


@pytest.mark.parametrize("pattern", ["", ":mul"])
def test_a_value_replaced_in_a_recording_reaches_later_calls(pattern):
    scope, x = ts.load(nn.Tanh()), torch.ones(2)
    scope.hook(pattern, lambda name, x, layer: x + 1)
    with scope.record() as trace:
        last = scope.model(scope.model(x) * 2).neg()
    same(trace.value(-1), last)


def test_a_replacement_over_the_budget_refuses_the_replay():
    scope = ts.load(Block())
    scope.budget = 0
    scope.hook("attn", lambda name, x, layer: x * 0)
    with pytest.warns(ts.TensorscopeWarning, match="budget"):
        trace = scope.run(torch.ones(4))
    with pytest.raises(ts.ReplayError, match="budget"):
        trace.value(-1)


@either_way
def test_replay_leaves_the_model_the_generators_and_a_pending_backward_alone(stats):
    def outcome(replay):
        seed()
        model, x = noisy(), torch.randn(5, 4)
        trace = ts.load(model, stats=stats).run(x)
        seed(2)
        before = marks(model.eval()), [id(buffer) for buffer in model.buffers()]
        for step in trace.steps.index if replay else ():
            trace.value(step).zero_()
        assert (marks(model), [id(buffer) for buffer in model.buffers()]) == before
        trace.output.square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        numbers = torch.rand(1), random.random(), np.random.rand()
        return x, trace.output, model.state_dict(), gradients, numbers

    same(outcome(replay=True), outcome(replay=False))


def test_replay_takes_back_what_a_forward_does_to_attributes_and_outside_tensors():
    def forward(module, x):
        module.calls += 1
        module.history.append(x)
        module.tally.add_(1)
        outside.add_(1)
        return x + 1

    outside = torch.zeros(1)
    model = Lambda(forward, calls=0, history=[], tally=torch.zeros(1))
    trace = ts.trace(model, torch.ones(1))
    assert trace.value(2).item() == 2
    assert (model.calls, len(model.history), model.tally.item(), outside.item()) == (1, 1, 1, 1)


@either_way
def test_replay_of_a_training_step_leaves_the_gradients_alone(stats):
    def step(x):
        loss = model(x).sum()
        loss.backward()
        return loss * 2

    model = Block()
    trace = ts.load(step, stats=stats).run(torch.randn(5, 4))
    before = [parameter.grad.clone() for parameter in model.parameters()]
    same(trace.value(-1), trace.output)
    same([parameter.grad for parameter in model.parameters()], before)


def test_a_generator_of_the_users_is_left_alone():
    generator = torch.Generator().manual_seed(1)
    trace = ts.trace(lambda x: x + torch.randn(3, generator=generator), torch.ones(3))
    state = generator.get_state()
    same(trace.value(1), trace.output)
    same(generator.get_state(), state)


def test_replay_inside_another_recording_is_not_recorded():
    scope, x = ts.load(nn.Tanh()), torch.ones(2)
    first = scope.run(x)
    with scope.record() as second:
        scope.model(first.value(0))
    assert ops(second) == ["tanh"]
    same(second.value(0), x.tanh().tanh())


@either_way
def test_the_steps_before_an_error_have_values(stats):
    x = torch.randn(5, 4)
    trace = ts.load(nn.Sequential(nn.Tanh(), nn.Linear(7, 7)), stats=stats).run(x)
    same(trace.value(0), x.tanh())
    with pytest.raises(ts.UsageError, match="raised an error"):
        trace.value(1)


@pytest.mark.parametrize("step", [1, -2, "tanh", 0.5, None])
def test_a_step_that_does_not_exist(step):
    with pytest.raises(ts.UsageError, match="has 1 step"):
        ts.trace(torch.tanh, torch.ones(1)).value(step)


def optimise(model):
    model(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


CHANGES = {
    "optimiser": optimise,
    "load_state_dict": lambda model: model.load_state_dict(Block().state_dict()),
    "through data": lambda model: model.attn.weight.data.mul_(2),
    "new parameter": lambda model: setattr(model.attn, "bias", nn.Parameter(torch.ones(4))),
    "new layer": lambda model: setattr(model, "attn", nn.Linear(4, 4)),
    "other activation": lambda model: model.mlp.__setitem__(1, nn.ReLU()),
    "dtype": lambda model: model.double(),
    "torch hook": lambda model: model.attn.register_forward_hook(lambda m, x, y: y + 1),
}


@either_way
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_is_refused(change, stats):
    model = Block()
    trace = ts.load(model, stats=stats).run(torch.randn(5, 4))
    change(model)
    with pytest.raises(ts.ReplayError, match="has changed"):
        trace.value(4)


UNREPEATABLE = {
    "other numbers": lambda x, n: x + n,
    "other op": lambda x, n: x.cos() if n else x.sin(),
    "other shape": lambda x, n: x.repeat(n + 1),
    "fewer steps": lambda x, n: x if n else x + 1,
    "an error": lambda x, n: x + 1 / (1 - n),
    "other shift": lambda x, n: x.roll(n),
}


@either_way
@pytest.mark.parametrize("function", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_a_model_that_is_not_deterministic_is_refused(function, stats):
    count = unseen_counter()
    trace = ts.load(lambda x: function(x, count()), stats=stats).run(torch.arange(3.0))
    with pytest.raises(ts.ReplayError, match="is not deterministic"):
        trace.value(0)


def test_an_op_outside_the_model_is_refused_by_name_if_it_cannot_be_replayed():
    model = nn.Linear(2, 2)
    with ts.load(model).record() as trace:
        torch.autograd.grad(model(torch.ones(2)).sum(), model.weight)
    with pytest.raises(ts.ReplayError, match=r"Step 3 \(grad\)"):
        trace.value(3)


def test_an_interrupted_replay_leaves_the_model_alone():
    counter = itertools.count()

    def forward(module, x):
        y = module.inner(x)
        if next(counter) == 1:
            raise KeyboardInterrupt
        return y + 1

    model = Lambda(forward, inner=noisy())
    trace = ts.trace(model, torch.randn(5, 4))
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        trace.value(-1)
    same([model.state_dict(), torch.get_rng_state()], [state, generator])
    same(trace.value(-1), trace.output)
