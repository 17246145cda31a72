"""Layers with each kind of state that a forward pass can change, and a way to read all of it."""

import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Cache:
    def __init__(self):
        self.layers = [SimpleNamespace(keys=torch.zeros(0, 4))]

    def __call__(self, x):
        self.layers[0].keys = torch.cat([self.layers[0].keys, x.detach()])
        return len(self.layers[0].keys)


def counter(m, x):
    m.calls += 1
    return x * m.calls


def ema_buffer(m, x):
    m.ema.lerp_(x.detach().mean(0), 0.1)
    return x - m.ema


def rebound_buffer(m, x):
    m.total = m.total + x.detach().sum()
    return x + m.total


def unseen_write(m, x):
    m.raw.numpy()[0] += 1
    return x + m.raw


def tensor_attribute(m, x):
    m.table[0] += x[0].detach()
    return x + m.table[0]


def aliased_buffers(m, x):
    m.whole.add_(1)
    return x * m.part


def carried_tuple(m, x):
    m.hidden = (m.hidden[0] + x.detach().mean(), m.hidden[1].add_(1))
    return x + m.hidden[0] * m.hidden[1]


def nested_containers(m, x):
    m.cache["keys"].append(x.detach())
    m.cache["by"][len(m.cache["keys"])].append(1)
    return x * len(m.cache["keys"]) + len(m.cache["by"])


def set_and_deque(m, x):
    m.seen.add(len(m.seen))
    m.window.append(len(m.seen))
    return x * sum(m.window)


def lru_order(m, x):
    m.lru.move_to_end(first := next(iter(m.lru)))
    return x * m.lru[first]


def plain_objects(m, x):
    m.slotted.count += 1
    return x * m.cache(x) + m.slotted.count


def numpy_array(m, x):
    m.counts[0] += 1
    return x * float(m.counts[0])


def generators(m, x):
    numbers = m.python.random() + m.modern.random() + m.legacy.rand()
    return x * numbers + torch.randn(4, generator=m.torch)


def global_generators(m, x):
    return x * (random.random() + np.random.rand()) + torch.randn(4)


def first_call_setup(m, x):
    if not m.is_ready:
        m.is_ready = True
        m.inner.register_forward_hook(lambda module, args, y: y * 2)
        m.register_buffer("scale", x.detach().abs().mean())
    return m.inner(x) / m.scale


def own_gradients(m, x):
    m.inner.zero_grad()
    with torch.enable_grad():
        m.inner(x.detach()).square().sum().backward()
    return x + m.inner.bias.grad


def decayed_weight(m, x):
    with torch.no_grad():
        m.inner.weight.mul_(0.5)
    return m.inner(x)


def builtin(m, x):
    return m.inner(x)


class Layer(nn.Module):
    def __init__(self, step, buffers=(), **members):
        super().__init__()
        self.step = step
        for name, member in members.items():
            (self.register_buffer if name in buffers else self.__setattr__)(name, member)

    def forward(self, x):
        return self.step(self, x)


def _aliased():
    whole = torch.ones(8)
    return Layer(aliased_buffers, ["whole", "part"], whole=whole, part=whole[2:6])


KINDS = {
    "counter": lambda: Layer(counter, calls=0),
    "buffer": lambda: Layer(ema_buffer, ["ema"], ema=torch.zeros(4)),
    "rebound buffer": lambda: Layer(rebound_buffer, ["total"], total=torch.zeros(())),
    "write through NumPy": lambda: Layer(unseen_write, ["raw"], raw=torch.zeros(4)),
    "tensor attribute": lambda: Layer(tensor_attribute, table=torch.zeros(2, 4)),
    "aliased buffers": _aliased,
    "tuple": lambda: Layer(carried_tuple, hidden=(torch.zeros(()), torch.zeros(()))),
    "containers": lambda: Layer(nested_containers, cache={"keys": [], "by": defaultdict(list)}),
    "set and deque": lambda: Layer(set_and_deque, seen=set(), window=deque(maxlen=2)),
    "order": lambda: Layer(lru_order, lru=OrderedDict(a=1, b=2, c=3)),
    "objects": lambda: Layer(plain_objects, cache=Cache(), slotted=Slotted()),
    "array": lambda: Layer(numpy_array, counts=np.zeros(2)),
    "own generators": lambda: Layer(
        generators,
        python=random.Random(1),
        modern=np.random.default_rng(1),
        legacy=np.random.RandomState(1),
        torch=torch.Generator().manual_seed(1),
    ),
    "global generators": lambda: Layer(global_generators),
    "first call": lambda: Layer(first_call_setup, is_ready=False, inner=nn.Tanh()),
    "gradients": lambda: Layer(own_gradients, inner=nn.Linear(4, 4)),
    "batch norm": lambda: Layer(builtin, inner=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}


def seed(number):
    torch.default_generator.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def everything(model):
    """The model's whole state and the global generators', as plain data that `==` compares."""
    return dump([model, torch.default_generator, random.getstate(), np.random.get_state()])


def dump(item):
    if isinstance(item, torch.Tensor):
        gradient = dump(item.grad) if item.is_leaf else "has a graph"
        return repr(item.tolist()), item.requires_grad, gradient
    if isinstance(item, np.ndarray):
        return item.tobytes()
    if isinstance(item, torch.Generator | np.random.RandomState):
        return dump(item.get_state())
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    if isinstance(item, random.Random):
        return item.getstate()
    if isinstance(item, nn.Module):  # hooks are numbered as they are made
        return {k: len(x) if "hooks" in k else dump(x) for k, x in vars(item).items()}
    if isinstance(item, dict):
        return [(key, dump(x)) for key, x in item.items()]
    if isinstance(item, list | tuple | deque):
        return [dump(x) for x in item]
    return dump(vars(item)) if isinstance(item, Cache | SimpleNamespace) else repr(item)
