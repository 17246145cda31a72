"""A replacement inside a checkpoint gives the gradients that it does without the checkpoint."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts

saving = functools.partial(checkpoint, use_reentrant=False)
WAYS = {
    "plain": lambda part, x: part(x),
    "checkpoint": saving,
    "nested": lambda part, x: saving(lambda y: saving(part, y.sin()).sin(), x),
    "no early stop": functools.partial(saving, early_stop=False),
    "debug": functools.partial(saving, debug=True),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}


class Model(nn.Module):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.first = WAYS[way], nn.Linear(4, 4)
        self.part = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return self.way(self.part, self.first(x)).square().sum()


def steer(x):
    return 3 * x.square() + 1


def gradients(model):
    return [x.grad for x in model.parameters()]


def hooked(way):
    scope = ts.load(Model(way))
    scope.hook("part.1", lambda name, x, layer: steer(x))
    return scope


def expected(way):
    model = Model("plain")
    if way == "nested":
        model.way = lambda part, x: part(x.sin()).sin()
    model.part[1].register_forward_hook(lambda module, args, output: steer(output))
    model(torch.ones(2, 4)).backward()
    return gradients(model)


@pytest.mark.parametrize("way", ["checkpoint", "nested", "no early stop", "debug"])
def test_backward_after_the_run(way):
    scope = hooked(way)
    scope.run(torch.ones(2, 4)).output.backward()
    torch.testing.assert_close(gradients(scope.model), expected(way))


@pytest.mark.parametrize("block", ["record", "watch"])
def test_backward_inside_a_block(block):
    scope = hooked("checkpoint")
    optimizer = torch.optim.SGD(scope.model.parameters(), 0.1)
    with getattr(scope, block)() as seen:
        scope.model(torch.ones(2, 4)).backward()
        optimizer.step()
    torch.testing.assert_close(gradients(scope.model), expected("checkpoint"))
    assert seen.findings.empty


def test_a_write_through_data_in_the_debugger():
    found = []
    for model in map(Model, ("checkpoint", "plain")):
        with ts.load(model).debug(torch.ones(2, 4)) as debugger:
            debugger.break_at("part.0:linear")
            debugger.resume()
            debugger.output.data.add_(1)
            debugger.resume()
            debugger.trace.output.backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found)


def test_an_edit_in_the_debugger():
    model = Model("checkpoint")
    with ts.load(model).debug(torch.ones(2, 4)) as debugger:
        debugger.break_at("part.1:tanh")
        debugger.resume()
        debugger.output = steer(debugger.output)
        debugger.resume()
        debugger.trace.output.backward()
    torch.testing.assert_close(gradients(model), expected("checkpoint"))


def test_a_reentrant_checkpoint_refuses_backward_but_not_forward():
    output = hooked("reentrant").run(torch.ones(2, 4)).output
    assert output == hooked("plain").run(torch.ones(2, 4)).output
    with pytest.raises(ts.HookError, match=r"'part\.1' was replaced inside a reentrant"):
        output.backward()


@pytest.mark.parametrize("way", ["checkpoint", "reentrant"])
def test_backward_by_replay(way):
    steps = [hooked(x).run(torch.ones(2, 4)).backward().steps for x in (way, "plain")]
    ours, plain = (x.filter(like="grad")[x.op.isin(["linear", "tanh"])] for x in steps)
    assert ours.tail(2).to_numpy().tolist() == plain.tail(2).to_numpy().tolist()


UNRETURNED = {"a draw": lambda x: torch.rand(3), "a write to .data": lambda x: x.data.add_(1)}


@pytest.mark.parametrize("action", UNRETURNED.values(), ids=UNRETURNED)
def test_a_callback_that_returns_nothing(action):
    found = []
    for way in ("checkpoint", "plain"):
        model = Model(way)
        model.part[1] = nn.Dropout()
        scope = ts.load(model)
        scope.hook("part.0", lambda name, x, layer: [action(x)].clear())
        scope.run(torch.ones(2, 4)).output.backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found)


reentrant = WAYS["reentrant"]
ROUND_DRAWS = {
    "reentrant": lambda part, x: reentrant(lambda y: part(part(y)), x),
    "nested": lambda part, x: reentrant(lambda y: reentrant(part, part(y)), x),
    "round a saving one": lambda part, x: reentrant(lambda y: saving(part, part(y)), x),
    "inside a saving one": lambda part, x: saving(lambda y: reentrant(part, part(y)), x),
}


@pytest.mark.parametrize("block", ["record", "watch"])
@pytest.mark.parametrize("way", ROUND_DRAWS.values(), ids=ROUND_DRAWS)
def test_a_reentrant_checkpoint_draws_the_same_dropout_after_a_callbacks_draw(way, block):
    found = []
    for run in (way, lambda part, x: part(part(x))):
        model = Model("plain")
        model.way, model.part[1], model.part[3] = run, nn.Dropout(0.2), nn.Dropout(0.2)
        scope, optimizer = ts.load(model), torch.optim.SGD(model.parameters(), 0.1)
        scope.hook("part.[012]", lambda name, x, layer: [torch.rand(3)].clear())
        with getattr(scope, block)():
            model(torch.ones(8, 4)).backward()
            optimizer.step()
        found.append([*gradients(model), torch.rand(1)])
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_draw_that_backward_cannot_follow_is_refused():
    model = Model("reentrant")
    model.part = torch.jit.script(nn.Sequential(nn.Dropout(), nn.Tanh(), nn.Dropout()))
    scope = ts.load(model)
    scope.hook("*:tanh", lambda name, x, layer: [torch.rand(3)].clear())
    with pytest.raises(ts.HookError, match="drew random numbers inside a reentrant"):
        scope.run(torch.ones(2, 4)).output.backward()
