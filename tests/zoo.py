"""Small models, and plain torch as the oracle for what a trace should say."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

STATISTICS = ["min", "max", "mean", "std", "nan", "inf"]

ATTENTIONS = ["h.0.attn", "h.1.attn", "h.2.attn"]
BLOCK_OPS = ["linear", "add", "linear", "tanh", "linear", "add"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.Linear(4, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for block in self.h:
            x = block(x)
        return self.head(x)


class Lambda(nn.Module):
    """A module whose forward is `function(module, ...)`, with the given members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def noisy():
    """Its output depends on the generator, and each call changes its buffers."""
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(8, 2))


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 64, "vocab_size": 50}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()


class Witness(TorchFunctionMode):
    """Copies every tensor that a torch function returns."""

    def __init__(self):
        super().__init__()
        self.values = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = args[0] if func is torch.Tensor.__setitem__ else result
        items = made if isinstance(made, tuple | list) else [made]
        if copies := [x.detach().clone() for x in items if isinstance(x, torch.Tensor)]:
            self.values.append(copies[0] if len(copies) == 1 else tuple(copies))
        return result


def witnessed(function, *args, **kwargs):
    """The value of each op in an untraced call."""
    with Witness() as witness:
        function(*args, **kwargs)
    return witness.values


def seen_by_torch(model, *args, **kwargs):
    """Each module's last output, from torch's own hooks."""
    outputs, names = {}, {module: name for name, module in model.named_modules()}
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, output: outputs.update({names[module]: output})
    ):
        model(*args, **kwargs)
    return outputs


def same(actual, expected):
    """Bit for bit, through any containers."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def marks(model):
    """The attributes and hooks of every module and parameter."""
    found = {}
    for name, module in model.named_modules():
        sizes = {k: len(v) if isinstance(v, dict) else None for k, v in vars(module).items()}
        found[name] = (type(module), module.training, sizes)
    for name, tensor in model.named_parameters():
        found[name] = (id(tensor), set(vars(tensor)), len(tensor._backward_hooks or ()))
    return found


def statistics_of(tensor):
    numbers = (tensor.abs() if tensor.is_complex() else tensor).detach().cpu().double().flatten()
    finite = numbers[numbers.isfinite()]
    moments = [finite.min(), finite.max(), finite.mean()] if len(finite) else [math.nan] * 3
    std = finite.std() if len(finite) > 1 else math.nan
    return [float(x) for x in (*moments, std, numbers.isnan().sum(), numbers.isinf().sum())]


def check_statistics(found, tensor):
    """`found` is a row of a table, or the six numbers."""
    low, high, mean, std, nan, inf = found[STATISTICS] if hasattr(found, "loc") else found
    expected = statistics_of(tensor)
    exact = pytest.approx(expected[:2] + expected[4:], rel=1e-6, abs=0, nan_ok=True)
    assert [low, high, nan, inf] == exact
    slack = 1e-5 * expected[3] if expected[3] > 0 else 0
    assert mean == pytest.approx(expected[2], rel=1e-5, abs=slack, nan_ok=True)
    assert std == pytest.approx(expected[3], rel=1e-4, abs=0, nan_ok=True)


def zeroed(name, tensor, layer):
    return tensor * 0


def ops(trace):
    assert trace.error is None, repr(trace.error)
    return list(trace.steps.op)


def noted(trace, words):
    return any(words in note for note in trace.notes)


def unseen_counter():
    """A function that counts its calls from 0, where no snapshot can put that back."""
    return itertools.count().__next__
