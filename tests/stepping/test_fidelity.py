"""However the pass moves, it ends as one plain call would."""

import contextlib
import contextvars
import copy
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tensorscope as ts
from tests.stepping.models import Net, same


def seed():
    torch.manual_seed(7)
    random.seed(7)
    np.random.seed(7)


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.mark.parametrize(
    "mode",
    [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
)
def test_output_buffers_attributes_and_generators_end_as_after_a_plain_call(net, x, mode):
    twin = copy.deepcopy(net)
    seed()
    with mode():
        expected = twin(x)
    following = draws()
    seed()
    with mode():
        dbg = ts.load(net).debug(x)
    output = dbg.goto(15).goto(3).resume().back().resume().output
    same(output, expected)
    assert (output.requires_grad, output.is_inference()) == (
        expected.requires_grad,
        expected.is_inference(),
    )
    same(net.state_dict(), twin.state_dict())
    assert (net.calls, draws()) == (1, following)


def test_the_pass_and_other_cells_each_have_their_own_random_numbers():
    def model(x):
        return x + 1 + torch.rand(1) + random.random() + np.random.rand()

    seed()
    expected = model(torch.ones(1))
    torch.manual_seed(3)
    outside = torch.rand(3)
    seed()
    dbg = ts.load(model).debug(torch.ones(1))
    draws()
    torch.manual_seed(3)
    drawn = [torch.rand(1)]
    dbg.goto(3).back()
    drawn.append(torch.rand(1))
    same(dbg.resume().output, expected)
    same(torch.cat([*drawn, torch.rand(1)]), outside)


def test_an_input_that_the_model_writes_to_is_written_to_once():
    x = torch.ones(2)
    dbg = ts.load(lambda x: x.add_(1)[:1].mul_(3) + 1).debug(x)
    assert dbg.resume().goto(0).resume().output == 7
    assert x.tolist() == [6, 2]


@pytest.mark.parametrize("clearing", ["kept", "zeroed", "dropped"])
def test_a_pass_with_its_own_backward_accumulates_once(x, clearing):
    def train(layer):
        if clearing != "kept":
            layer.zero_grad(set_to_none=clearing == "dropped")
        layer(x).sum().backward()
        return layer.weight.grad + 1

    layer = nn.Linear(4, 2)
    twin = copy.deepcopy(layer)
    layer.weight.grad, twin.weight.grad = torch.ones(2, 4), torch.ones(2, 4)
    own = layer.weight.grad
    dbg = ts.load(lambda: train(layer)).debug().resume().goto(0).resume()
    same(dbg.output, train(twin))
    same([layer.weight.grad, layer.bias.grad], [twin.weight.grad, twin.bias.grad])
    assert (layer.weight.grad is own) == (clearing != "dropped")


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_an_array_that_the_model_writes_to_is_written_to_once(size):
    def model(batch):
        batch.pixels *= 2
        return torch.as_tensor(batch.pixels).mean() + 1

    batch = types.SimpleNamespace(pixels=(array := np.ones(size, "float32")))
    assert ts.load(model).debug(batch).resume().goto(0).resume().output == 3
    assert (array == 2).all()

    def needs_a_tensor(x):
        x *= 2
        return torch.relu(x).mean()

    assert ts.trace(needs_a_tensor, np.ones(size, "float32")).output == 2


def test_a_kv_cache_grows_once(pretrained):
    model, ids = pretrained("distilbert/distilgpt2"), torch.tensor([[10, 20, 30, 40]])
    plain, ours = (model(ids[:, :3]).past_key_values for _ in range(2))
    expected = model(ids[:, 3:], past_key_values=plain)
    dbg = ts.load(model).debug(ids[:, 3:], past_key_values=ours)
    output = dbg.goto(150).back().resume().goto(60).resume().output
    same(output.logits, expected.logits)
    assert output.past_key_values is ours
    same([layer.keys for layer in ours.layers], [layer.keys for layer in plain.layers])


def test_the_fused_path_survives_pauses():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        dbg = ts.load(model).debug(x, src_key_padding_mask=padding)
        expected = model(x, src_key_padding_mask=padding)
    while not dbg.done:
        dbg.step()
    same(dbg.output, expected)


def test_thread_local_state_is_carried_over():
    scale, packed = contextvars.ContextVar("scale", default=1), []
    layer = nn.Linear(2, 2)
    with contextlib.ExitStack() as stack:
        counter = stack.enter_context(FlopCounterMode(display=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(packed.append, lambda x: x))
        stack.callback(scale.reset, scale.set(5))
        x = torch.ones(3, 2)
        stack.enter_context(torch.device("meta"))
        dbg = ts.load(lambda x: (layer(x + 1), torch.ones(scale.get()))).debug(x)
        dbg.step()
        assert counter.get_total_flops() == 24
    made = dbg.resume().output[1]
    assert (made.device.type, len(made), len(packed)) == ("meta", 5, 1)


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("change", ["path", "value", "length"])
def test_a_replay_that_differs_is_reported(stats, change):
    calls, weight = itertools.count(), torch.ones(1)

    def model(x):
        again = next(calls) > 0
        weight.data.numpy()[0] = 1 + (again and change == "value")
        y = x.sin() if again and change == "path" else x * weight
        return y if again and change == "length" else y + 1 + 2

    dbg = ts.load(model, stats=stats).debug(torch.ones(1))
    dbg.step().step().step()
    with pytest.raises(ts.ReplayError, match="is not deterministic"):
        dbg.back()
    assert "not the run that you stepped through" in repr(dbg)
    assert dbg.resume().done


@pytest.mark.parametrize("case", range(12))
def test_random_commands_against_a_plain_run(case):
    rng, net, x = random.Random(case), Net(), torch.randn(5, 4)
    start, edits = copy.deepcopy(net), {}

    def plain():
        """Each step's value, from torch alone, with the edits that should be in force."""
        twin, values = copy.deepcopy(start), []

        class Editor(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                if isinstance(result, torch.Tensor):
                    if len(values) in edits:
                        result = result.copy_(edits[len(values)])
                    values.append(result.clone())
                return result

        with torch.random.fork_rng():
            torch.manual_seed(case)
            with Editor():
                return twin(x), values, twin

    with torch.no_grad():
        torch.manual_seed(case)
        dbg = ts.load(net).debug(x)
        dbg.break_at(rng.choice(["*:dropout", "*:add", "*:batch_norm"]))
        commands = [dbg.step, dbg.step, dbg.next, dbg.out, dbg.back, dbg.resume]
        commands += [lambda: dbg.resume(backwards=True), lambda: dbg.goto(rng.randrange(21))]
        for _ in range(30):
            rng.choice(commands)()
            torch.rand(rng.randrange(3))
            edits = {step: value for step, value in edits.items() if step <= dbg.position}
            if not dbg.done:
                same(dbg.output, plain()[1][dbg.position])
            if repr(dbg).startswith("Step") and dbg.op in ("linear", "add") and rng.random() < 0.5:
                dbg.output = edits[dbg.position] = dbg.output + 1
                dbg.step()
        dbg.breakpoints[0].remove()
        expected, _, twin = plain()
    same(dbg.resume().output, expected)
    same(net.state_dict(), twin.state_dict())
