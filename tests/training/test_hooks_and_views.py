import copy
import math

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.training import loops
from tests.training.loops import BAD_GRADIENT, BAD_LOSS, Net, batches


def test_a_callback_changes_training_as_torchs_own_hook_does():
    model, seen = Net(), []
    twin, scope = copy.deepcopy(model), ts.load(model)
    scope.hook("body.0", lambda name, x, layer: seen.append((name, layer)) or x * 0.5)
    scope.hook("gate", lambda name, gradient, layer: gradient * 2, on="grad")
    twin.body[0].register_forward_hook(lambda module, args, x: x * 0.5)
    twin.gate.register_forward_hook(
        lambda module, args, x: x.register_hook(lambda g: g * 2) and None
    )
    torch.manual_seed(2)
    loops.plain(twin, batches(3))
    torch.manual_seed(2)
    with scope.watch() as watch:
        loops.plain(model, batches(3))
    assert loops.same(model.state_dict(), twin.state_dict())
    assert seen == [("body.0", 0)] * 3
    assert {"body.0/std", "gate@grad/std"} <= set(watch.history)


def test_a_replay_keeps_hooked_tensors_and_repeats_only_callbacks_that_replace():
    model, seen = Net(), []
    scope = ts.load(model)
    scope.hook("head")
    scope.hook("body", lambda name, x, layer: seen.append(name))
    scope.hook("gate", lambda name, x, layer: x * math.nan if len(seen) == 3 else None)
    with pytest.raises(FloatingPointError), scope.watch() as watch:
        loops.plain(model, batches(5))
    assert len(seen) == 3
    assert watch.trace.tensors["head"].isnan().all()
    assert list(watch.history["head/nan"]) == [0, 0, 18]
    assert watch.trace.findings.check[0].startswith("nonfinite")


def test_taps_and_ops_fire_inside_and_outside_modules():
    class Tapped(nn.Linear):
        def forward(self, x):
            return ts.tap("inner", super().forward(x))

    layer = Tapped(4, 3)

    def model(x):
        return ts.tap("outer", layer(x).tanh() * 0 + 5)

    scope, optimizer = ts.load(model), torch.optim.SGD(layer.parameters(), 0.1)
    for pattern in ("inner", "outer", "*:tanh"):
        scope.hook(pattern)
    with scope.watch() as watch:
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    assert watch.history[":outer/mean"][0] == 5
    assert {"layer:inner/mean", ":tanh/mean"} <= set(watch.history)


def test_a_callbacks_error_is_the_hooks():
    scope = ts.load(Net())
    scope.hook("head", lambda name, x, layer: 1 / 0)
    with pytest.raises(ts.HookError), scope.watch() as watch:
        loops.plain(scope.model, batches(1))
    assert watch.trace is None


def test_a_hook_that_never_fires_is_reported():
    scope = ts.load(Net())
    scope.hook("*:softmax")
    with pytest.warns(ts.TensorscopeWarning, match="matched nothing"), scope.watch():
        loops.plain(scope.model, batches(1))


@pytest.mark.parametrize(
    ("expected", "check", "iteration"),
    [
        ({"range": (-5, 5), "on": "input"}, "expected-range", 2),
        ({"shape": ("batch", 4)}, "expected-shape", 0),
    ],
)
def test_a_broken_expectation_warns_once_and_is_traced(expected, check, iteration):
    scope = ts.load(Net())
    scope.expect("body", **expected)
    with pytest.warns(ts.TensorscopeWarning) as told, scope.watch() as watch:
        loops.plain(scope.model, batches(5, {2: 50, 3: 60}))
    (warning,) = told
    assert f"Iteration {iteration} broke an expectation. `body`" in str(warning.message)
    assert list(watch.trace.findings.check) == [check]
    assert len(watch.history) == 5


def test_a_failure_displaces_a_broken_expectation():
    scope = ts.load(Net())
    scope.expect("head", dtype="float16")
    with pytest.warns(ts.TensorscopeWarning), scope.watch(stop=False) as watch:
        loops.plain(scope.model, batches(3, {2: BAD_GRADIENT}))
    assert "sqrt" in set(watch.trace.findings.op)


@pytest.fixture
def failed():
    model = nn.Sequential()
    model.add_module("<b>net", Net())
    scope = ts.load(model)
    scope.hook(["*.body", "*.head"])
    with pytest.raises(FloatingPointError), scope.watch() as watch:
        loops.plain(model, batches(9, {4: BAD_LOSS}))
    return watch


def test_a_watch_reads_as_text_and_as_html(failed):
    assert repr(failed).startswith("Watch of Sequential: 5 iterations, loss from ")
    for shown in (repr(failed), failed._repr_html_()):
        assert "failed at iteration 4" in shown
        assert "torch.log" in shown
    assert "<b>net" not in failed._repr_html_()


def test_the_figure_has_layers_against_iterations(failed):
    loss, _, heat, bad = failed.plot().data
    assert list(loss.y[:4]) == list(failed.history.loss[:4])
    assert list(heat.y) == ["&lt;b&gt;net.body", "&lt;b&gt;net.head"]
    assert list(heat.customdata[0]) == pytest.approx(list(failed.history["<b>net.body/std"]))
    assert (bad.z == 1).tolist() == [[False] * 5, [False] * 4 + [True]]
    assert "&lt;b&gt;net.body.0" in failed.plot("grad_norm").data[2].y
    with pytest.raises(ts.UsageError, match="Choose 'min'"):
        failed.plot("median")


def test_a_watch_can_be_shown_before_it_has_run():
    watch = ts.load(Net()).watch()
    assert repr(watch) == "Watch of Net: 0 iterations, not fully checked (no iteration ran)."
    assert "no iteration ran" in watch._repr_html_()
    assert list(watch.history) == ["loss", "grad_norm", "skipped", "lr", "unclipped_grad_norm"]
    assert len(watch.plot().data) == 2
