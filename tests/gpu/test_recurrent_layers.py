"""cuDNN's recurrent layers. On the CPU, a mode gives torch's own the same two habits."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode

import tensorscope as ts
from tensorscope.torch_compat import cudnn_rnn, devices
from tests.zoo import Lambda, noted, same


class DeviceGenerator:
    """As CUDA's, it notes that its state was set, unless that went through an alias."""

    device = torch.device("cuda")

    def __init__(self):
        self.inner, self.was_set = torch.Generator().manual_seed(0), True

    def get_state(self):
        return self.inner.get_state()

    def set_state(self, state):
        self.inner.set_state(state)
        self.was_set = True

    def graphsafe_get_state(self):
        return self.inner


class Cudnn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.generator, self.hidden = DeviceGenerator(), torch.Generator()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.lstm:
            return func(*args, **(kwargs or {}))
        at = [type(x) for x in args].index(float)
        output, *states = func(*args[:at], 0.0, *args[at + 1 :])
        if args[at + 1] and args[at]:
            if self.generator.was_set:
                seed = torch.randint(1 << 30, (), generator=self.generator.inner)
                self.hidden.manual_seed(int(seed))
                self.generator.was_set = False
            output = output * (torch.rand(output.shape, generator=self.hidden) > args[at])
        if not args[at + 1] and output.requires_grad:
            output.register_hook(refuse)
        return output, *states


def refuse(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


@pytest.fixture
def cudnn(device, monkeypatch):
    if device.type == "cuda":
        yield device
        return
    with Cudnn() as mode:
        monkeypatch.setattr(cudnn_rnn, "_runs_on_cudnn", lambda module: True)
        monkeypatch.setattr(devices, "generators", lambda: (mode.generator,))
        yield device


def twice(device):
    rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.5)
    return Lambda(lambda m, x: m.rnn(m.rnn(x)[0].exp())[0], rnn=rnn).to(device)


def seed(device):
    generator = devices.generators()[device.index or 0]
    generator.set_state(generator.get_state())


def test_dropout_is_replayed_after_a_seed(cudnn):
    model, x = twice(cudnn), torch.randn(5, 3, 4, device=cudnn)
    seed(cudnn)
    trace = ts.trace(model, x)
    model(x)
    same(trace.value(trace.steps.query("op == 'lstm'").index[-1])[0], trace.output)


def test_with_no_seed_a_trace_gives_the_plain_result_and_refuses_to_replay(cudnn):
    model, x = twice(cudnn), torch.randn(5, 3, 4, device=cudnn)
    generator = devices.generators()[cudnn.index or 0]
    generator.set_state(state := generator.get_state())
    _, expected = model(x), model(x)
    generator.set_state(state)
    _, trace = model(x), ts.trace(model, x)
    same(trace.output, expected)
    assert noted(trace, "cuDNN's dropout")
    with pytest.raises(ts.ReplayError, match="not deterministic"):
        trace.value(trace.steps.query("op == 'lstm'").index[-1])


def test_after_a_seed_a_trace_and_a_debugger_give_the_plain_result(cudnn):
    model, x = twice(cudnn), torch.randn(5, 3, 4, device=cudnn)
    generator = devices.generators()[cudnn.index or 0]
    generator.set_state(seed := generator.get_state())
    expected = model(x)
    generator.set_state(seed)
    trace = ts.trace(model, x)
    same(trace.output, expected)
    generator.set_state(seed)
    debugger = ts.load(model).debug(x)
    debugger.goto(len(trace.steps) - 2)
    debugger.back()
    debugger.resume()
    same(debugger.trace.output, expected)


@pytest.mark.parametrize("is_packed", [False, True])
def test_backward_in_eval_mode(is_packed, cudnn):
    rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.5)
    model = Lambda(lambda m, x: m.rnn(pack_sequence([x]) if is_packed else x)[0], rnn=rnn)
    trace = ts.trace(model.to(cudnn).eval(), torch.randn(5, 4, device=cudnn)).backward()
    assert trace.findings.empty
    assert set(trace.gradients.status) == {"ok"}


def test_the_users_own_backward_in_eval_mode_still_fails(cudnn):
    scope = ts.load(twice(cudnn).eval())
    with pytest.raises(RuntimeError, match="training mode"), scope.record():
        scope.model(torch.randn(5, 3, 4, device=cudnn)).sum().backward()
