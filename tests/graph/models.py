"""Small models with the shapes of real ones: repeats, residuals, faults and control flow."""

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import tensorscope as ts
from tests.onnx.files import graph, node, value, write

HOSTILE = "<img src=x onerror=alert(1)>"


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, depth=6):
        super().__init__()
        self.embed, self.position = nn.Embedding(10, 4), nn.Embedding(5, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(4, 3)

    def forward(self, ids):
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x).softmax(dim=-1)


def ids():
    return torch.tensor([[1, 2, 3, 4, 5], [5, 6, 7, 8, 9]])


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2).relu()


def healthy(depth=6):
    return ts.trace(Net(depth), ids())


def failing():
    """The axes that are swapped in `blocks.4.mlp.1` fail in the layer after it."""
    net = Net()
    net.blocks[4].mlp[1] = Swap()
    return ts.trace(net, ids())


def hostile():
    """Markup as the name of the model, of a class and of a module, which a finding mentions."""
    model = type(HOSTILE, (nn.Sequential,), {})()
    model.add_module(HOSTILE, type(f"{HOSTILE}$x$\x01</script>", (Swap,), {})())
    model.add_module(f"{HOSTILE}2", nn.Linear(4, 4))
    return ts.trace(model, torch.ones(2, 3, 4))


def chain(steps):
    def repeated(x):
        for _ in range(steps // 2):
            x = x.sin().neg()
        return x

    return ts.trace(repeated, torch.ones(2))


def recurrent():
    """One value is read at every turn, and one op reads the results of all the turns."""

    def unrolled(x):
        states = [x]
        for _ in range(50):
            states.append((states[-1] + x).tanh())
        return torch.stack(states)

    return ts.trace(unrolled, torch.ones(2))


def control_flow(folder):
    """A Loop whose body has an If, and whose branches read a value and a weight from outside."""
    yes = graph([node("Add", "state w", "sum", name="add")], [], "sum")
    no = graph([node("Mul", "state start", "product", name="mul")], [], "product")
    choice = node("If", "go", "next", then_branch=yes, else_branch=no, name="choose")
    flags = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL)]
    body = graph([choice], [*flags, value("state", ["n", 2])], "go next")
    nodes = [
        node("Relu", "x", "start", name="/first/Relu"),
        helper.make_node("Loop", ["count", "", "start"], ["last"], body=body, name="loop"),
        node("LeakyRelu", "last", "y", name="end", alpha=0.5),
    ]
    inputs = [value("x", ["n", 2]), value("count", [], TensorProto.INT64)]
    weight = numpy_helper.from_array(np.ones(2, np.float32), "w")
    return ts.load(write(folder, graph(nodes, inputs, initializer=[weight]))).graph
