"""Models under accelerate's hooks behave as the same model does without them."""

import copy

import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.jupyter.fingerprint import fingerprint
from tensorscope.loading.placement import device_of
from tests.zoo import Lambda, same

accelerate = pytest.importorskip("accelerate")

X = torch.linspace(-1, 1, 12).view(3, 4)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())

    def forward(self, x):
        return self.head(self.block(self.block(self.embed(x))))


WAYS = {
    "memory": lambda m, device, folder: accelerate.cpu_offload(m, device),
    "blocks and buffers": lambda m, device, folder: accelerate.cpu_offload(
        m, device, offload_buffers=True, preload_module_classes=["Sequential"]
    ),
    "device map": lambda m, device, folder: accelerate.dispatch_model(
        m, {"embed": str(device), "block": "disk", "head": "cpu"}, offload_dir=folder
    ),
}


@pytest.fixture
def plain(device):
    return Twice().eval().to(device)


@pytest.fixture(params=WAYS)
def model(request, plain, device, tmp_path):
    return WAYS[request.param](copy.deepcopy(plain).cpu(), device, tmp_path)


def test_its_trace_is_that_of_the_plain_model(model, plain, device):
    x = X.to(device)
    trace, expected = ts.trace(model, x), ts.trace(plain, x)
    trace.assert_ok()
    columns = ["op", "module", "line", "max"]
    assert trace.steps[columns].equals(expected.steps[columns])
    same(model(x), trace.output)  # which replaces its parameters
    same([trace.value(n) for n in range(8)], [expected.value(n) for n in range(8)])
    assert model.block[0].weight.is_meta
    assert "offloaded" in repr(ts.load(model, device=device))


@pytest.mark.parametrize("grad", [True, False])
def test_gradients(grad, model, plain):
    with torch.set_grad_enabled(grad):
        found, expected = (ts.trace(x, X) for x in (model, plain))
    found, expected = found.backward().gradients, expected.backward().gradients
    assert list(found.parameter) == list(expected.parameter)
    assert list(found.norm) == pytest.approx(list(expected.norm), rel=1e-4)


def test_the_debugger_goes_back(model):
    debugger = ts.load(model).debug(X)
    debugger.goto(5)
    debugger.goto(1)
    debugger.resume()
    same(debugger.trace.output, model(X))


def test_the_model_can_be_called_while_a_pass_is_paused_in_a_layer():
    model = accelerate.cpu_offload(
        Lambda(lambda m, x: x.tanh() @ m.w, w=nn.Parameter(X.T.clone())), "cpu"
    )
    with ts.load(model).debug(X) as debugger:
        expected = model(X)
        debugger.resume()
        same(debugger.trace.output, expected)
    assert model.w.is_meta


def test_a_pass_that_ends_inside_a_layer_leaves_its_weights_offloaded(model):
    scope, before = ts.load(model), [x.device for x in model.parameters()]
    with scope.debug(X) as debugger:
        debugger.goto(1)
    assert [x.device for x in model.parameters()] == before
    scope.run(X).value(1)
    scope.run(torch.ones(3, 5))
    assert [x.device for x in model.parameters()] == before


@pytest.mark.parametrize("model", ["device map"], indirect=True)
def test_experiments(model, plain, device):
    scope, x = ts.load(model), X.to(device)
    scope.probe(x).assert_ok()
    assert scope.profile(x).flops == ts.load(plain).profile(x).flops
    trace = scope.run(x)
    same(trace.extract(inputs=[0], outputs=[7])(trace.value(0)), trace.output)
    ts.compare(plain, model, x, gradients=True).assert_close()
    plain.block[0].weight.data.mul_(2)
    assert "`block.0.weight` differs" in repr(ts.compare(plain, model, x))


def test_a_bisection_finds_the_layer():
    reference = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    candidate = copy.deepcopy(reference)
    candidate[1][0].weight.data.mul_(2)
    sides = (accelerate.cpu_offload(x, "cpu") for x in (reference, candidate))
    assert ts.bisect(*sides, X).modules == ["1.0"]


def test_an_extracted_module_has_weights_of_its_own(model, plain, device):
    function = ts.trace(model, X).extract("block")
    same(list(function.state_dict().values()), list(plain.block.state_dict().values()))
    x = torch.randn(5, 8, device=device)
    same(function(x), plain.block(x))


def test_a_call_is_no_change_of_the_model():
    model = accelerate.cpu_offload(Twice().eval(), "cpu")
    model(X)
    before, resting = fingerprint(model), list(model.parameters())
    model(X)
    assert resting[0] is not next(model.parameters())
    assert fingerprint(model) == before


def test_a_failure_names_the_weight_and_spoils_no_later_run(model):
    scope = ts.load(model)
    assert "embed.weight" in scope.run(torch.ones(3, 5)).report()
    trace = scope.run(X)
    same(trace.value(len(trace.steps) - 1).cpu(), trace.output.cpu())


def test_changed_values_are_not_replayed():
    model = Twice().eval()
    weights = model.state_dict()
    trace = ts.trace(accelerate.cpu_offload(model, "cpu", state_dict=weights), X)
    weights["embed.weight"].mul_(2)
    with pytest.raises(ts.ReplayError, match="has changed"):
        trace.value(3)


def test_a_move_between_devices_is_a_step():
    model = nn.Sequential(nn.Tanh(), nn.ReLU())
    accelerate.hooks.add_hook_to_module(model[1], accelerate.hooks.AlignDevicesHook("meta"))
    steps = ts.trace(model, X).steps
    assert (list(steps.op), list(steps.device)) == (["tanh", "to", "relu"], ["cpu", "meta", "meta"])


def test_moving_a_whole_model_is_no_step(plain):
    expected = ts.trace(plain, X)
    trace = ts.trace(accelerate.cpu_offload_with_hook(plain, expected.output.device)[0], X)
    assert [x for x in trace.steps.op if x != "to"] == list(expected.steps.op)
    assert len(trace.steps) <= len(expected.steps) + 1


def test_it_is_not_moved():
    with pytest.raises(ts.LoadError, match="offloaded, and runs on cpu"):
        ts.load(accelerate.cpu_offload(Twice(), "cpu"), device="meta")


@pytest.mark.filterwarnings("ignore::tensorscope.TensorscopeWarning")
@pytest.mark.parametrize("frozen", [True, False])
def test_a_watch_says_that_offloaded_weights_do_not_learn(frozen):
    model, head = accelerate.cpu_offload(Twice().requires_grad_(not frozen), "cpu"), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    with ts.load(model).watch() as watch:
        for _ in range(5):
            optimizer.zero_grad()
            head(model(torch.randn(6, 4))).square().mean().backward()
            optimizer.step()
    assert [x.split()[0] for x in watch.findings.details] == ([] if frozen else ["Offloaded"])


class Roaming(nn.Module):
    """With `second_device`, float64 stands for a GPU, and a dtype mismatch for one of devices."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("table", torch.randn(4, 4))

    def to(self, device):
        return self.double() if torch.device(device).index else self.float()

    def forward(self, x):
        return (x.double() @ self.weight @ self.table).tanh()


@pytest.fixture
def second_device(monkeypatch):
    second = torch.device("cpu", 1)
    device = property(lambda x: second if x.dtype is torch.float64 else torch.device("cpu"))
    monkeypatch.setattr(nn.Parameter, "device", device, raising=False)
    return second


def test_a_model_that_moves_as_a_whole_is_replayed_wherever_it_is(second_device):
    model, hook = accelerate.cpu_offload_with_hook(Roaming(), second_device)
    for trace in [ts.trace(model, X), ts.trace(model, X)]:
        model(X)
        same(trace.value(len(trace.steps) - 1), trace.output)
        assert model.weight.dtype is model.table.dtype is torch.float64
        hook.offload()
        same(trace.value(len(trace.steps) - 1), trace.output)
        assert model.weight.dtype is model.table.dtype is torch.float32


def test_an_experiment_leaves_such_a_model_where_it_was(second_device):
    model, _ = accelerate.cpu_offload_with_hook(Roaming(), second_device)
    assert not ts.load(model).profile(X, repeats=1).gaps
    assert model.weight.dtype is model.table.dtype is torch.float32
    with ts.load(model).debug(X) as debugger:
        debugger.goto(3)
        debugger.goto(0)
        debugger.resume()
        same(debugger.trace.output, model(X))


def test_the_inputs_of_such_a_model_stay_where_they_are():
    model, _ = accelerate.cpu_offload_with_hook(nn.Linear(4, 2), "meta")
    assert device_of(model) is None
