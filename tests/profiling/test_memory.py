"""Saved bytes are held against autograd's own hooks, and peaks against torch.profiler."""

import itertools

import accelerate
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo import Lambda


def saved_by_autograd(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        model(x)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def allocators_peak(call):
    with torch.profiler.profile(profile_memory=True) as profiler:
        call()
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def writes_to_a_view(m, x):
    y = m.a(x)
    y[:, :32].mul_(x[:, 32:].exp())
    return y.relu_().t()[:3].sin()


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.a(m.a(x).relu())


def convolutional():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout()
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers)


def with_linear(function):
    return lambda: Lambda(function, a=nn.Linear(64, 64))


MODELS = {
    "convolutional": convolutional,
    "encoder": lambda: nn.TransformerEncoderLayer(64, 2, 128),
    "recurrent": lambda: Lambda(lambda m, x: m.a(x)[0], a=nn.GRU(64, 16)),
    "tied": with_linear(lambda m, x: m.a(m.a(x).tanh() * 2) @ m.a.weight.T),
    "copied gradient": with_linear(lambda m, x: x[0] + m.a.weight.sum(0)),
    "views": with_linear(writes_to_a_view),
    "autocast": with_linear(under_autocast),
    "checkpoint": with_linear(
        lambda m, x: checkpoint(lambda y: m.a(y).sin().cos(), x.exp(), use_reentrant=False)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_saved_bytes_and_the_peak(name, profiled):
    model, x = MODELS[name](), torch.randn(32, 64)
    profile = profiled(model, x, backward=True)
    assert profile.gaps == []
    assert profile.saved_bytes == saved_by_autograd(model, x) == profile.steps.saved_bytes.sum()

    def train():
        output = model(x)
        output.sum().backward()

    assert profile.peak_bytes == pytest.approx(allocators_peak(train), abs=64)
    assert profile.peak_bytes == profile.alive.bytes.sum() == profile.memory.peak_bytes.max()
    assert profile.modules.bytes_at_peak[0] == profile.peak_bytes


@pytest.mark.parametrize("has_graph", [False, True])
def test_a_backward_pass_to_the_inputs_frees_as_it_goes(has_graph, profiled):
    def model(x):
        return x.sin().sin().sin().sin()

    def train():
        output = model(leaf)
        output.sum().backward()

    leaf = torch.ones(1024, requires_grad=True)
    profile = profiled(model, leaf * 2 if has_graph else leaf.detach(), backward=True)
    assert not any("from before the call" in x for x in profile.notes)
    assert profile.peak_bytes == pytest.approx(allocators_peak(train), abs=64)


def test_offloaded_weights_count_once(profiled):
    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(4, 4)), torch.device("cpu"))
    assert profiled(model, torch.ones(4)).parameter_bytes == 4 * 20


def test_a_mapped_file_is_not_in_the_peak(profiled, tmp_path):
    save_file({"small": torch.ones(4), "large": torch.ones(4096)}, path := tmp_path / "weights")
    assert profiled(lambda x: x * load_file(path)["small"], torch.ones(4)).peak_bytes == 16


def test_buffers_come_on_top_and_a_lazy_module_that_is_not_reached_has_no_size(profiled):
    model = Lambda(lambda m, x: x * m.levels, spare=nn.LazyLinear(2))
    model.register_buffer("levels", torch.ones(64, dtype=torch.int8))
    assert "on top of 64 B of buffers and the inputs" in repr(profiled(model, torch.ones(64)))


def test_without_gradients_nothing_is_saved_and_the_peak_is_lower(profiled):
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), torch.ones(32, 64)
    assert (profiled(model, x).saved_bytes, profiled(model, x).peak_bytes) == (4 * x.nbytes,) * 2
    with torch.no_grad():
        profile = profiled(model, x)
    assert (profile.saved_bytes, profile.peak_bytes) == (0, 2 * x.nbytes)


def test_a_storage_is_charged_to_the_first_step_that_keeps_it(profiled):
    def model(x):
        x.sigmoid()  # its graph is dropped at once
        y = x.exp()
        return y[:2].sin() + y[2:].cos()

    steps = profiled(model, torch.ones(4, requires_grad=True)).steps
    assert dict(steps.saved_bytes[steps.saved_bytes > 0]) == {1: 16}


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x + 1)
        ctx.mask = x > 0
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


def test_a_custom_function_keeps_its_attributes_too(profiled):
    steps = profiled(Stashing.apply, torch.ones(10, requires_grad=True), backward=True).steps
    assert (steps.op.iloc[-1], steps.saved_bytes.iloc[-1]) == ("Stashing", 40 + 10)
    assert steps.backward_seconds.iloc[-1] > 0


def test_what_the_models_own_hooks_pack_is_what_counts(profiled):
    def model(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
            return x.sin()

    assert profiled(model, torch.ones(10, requires_grad=True)).saved_bytes == 20


def test_calls_that_differentiate_inside(profiled):
    x = torch.ones(10, requires_grad=True)
    assert profiled(lambda x: x.exp().sum().backward(), x).saved_bytes == 40
    transformed = profiled(torch.func.grad(lambda x: (x @ x).sin()), x, backward=True)
    assert (transformed.flops, transformed.gaps) == (20, [])
    assert transformed.saved_bytes >= 40
    assert x.grad is None


def test_what_is_alive_at_the_peak(profiled):
    model = nn.Sequential(nn.Linear(8, 100, bias=False), nn.Tanh(), nn.Linear(100, 300, bias=False))
    alive = profiled(model, torch.ones(5, 8), backward=True).alive
    first = alive.iloc[0]
    assert (first.kind, first.parameter, first["shape"]) == ("gradient", "2.weight", (300, 100))
    saved = alive[alive.kind == "saved"]
    assert saved[["op", "module", "bytes"]].to_numpy().tolist() == [["tanh", "1", 2000]]


def test_a_kernels_own_buffer_is_a_temporary(profiled):
    profile = profiled(lambda x: x.t().logsumexp(0), torch.ones(100, 100))
    assert (profile.alive.kind[0], profile.alive.bytes[0]) == ("temporary", 40_000)
    assert list(profile.memory.bytes) == [0, 400]


def test_a_model_on_the_meta_device_has_all_but_times(profiled):
    def build(device):
        model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
        return profiled(model, torch.ones(32, 64), backward=True)

    real, meta = build("cpu"), build("meta")
    assert (meta.flops, meta.backward_flops) == (real.flops, real.backward_flops)
    assert (meta.saved_bytes, meta.seconds) == (real.saved_bytes, None)
    assert meta.peak_bytes == pytest.approx(real.peak_bytes, rel=0.1)
    assert meta.steps.seconds.isna().all()
    assert "Nothing was timed" in repr(meta)


def test_a_model_on_the_meta_device_may_write_to_its_buffers_and_its_input(profiled):
    def build(device):
        model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 16), nn.BatchNorm1d(16))
        return profiled(model.to(device), torch.ones(4, 8, device=device))

    real, meta = build("cpu"), build("meta")
    assert (meta.flops, meta.saved_bytes) == (real.flops, real.saved_bytes)


def test_torchs_profiler_is_not_disturbed(profiled, capfd):
    profiled(nn.Linear(2, 2), torch.ones(2))
    assert capfd.readouterr() == ("", "")
    with torch.profiler.profile() as profiler:
        profile = profiled(nn.Linear(2, 2), torch.ones(2))
        torch.ones(1).erf()
    assert "aten::erf" in {event.name for event in profiler.events()}
    assert (profile.peak_bytes, profile.saved_bytes) == (None, 8)
    assert profile.gaps == [
        "Peak memory was not measured, since torch.profiler is running already."
    ]


def test_a_slice_of_a_data_set_keeps_all_of_it(profiled):
    model, x = nn.Linear(8, 2), torch.ones(100, 8)[:4]
    assert profiled(model, x).saved_bytes == saved_by_autograd(model, x) == 3200
