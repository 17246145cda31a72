import copy
import warnings

import onnx
import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), eps

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.scale = width**-0.5

    def forward(self, x):
        scores = self.q(x) @ self.k(x).transpose(1, 2) * self.scale
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, torch.finfo(scores.dtype).min)
        return self.out(scores.softmax(-1) @ self.v(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attn, self.rms = nn.LayerNorm(width), Attention(width), RMSNorm(width)
        self.up, self.act = nn.Linear(width, 2 * width), nn.GELU()
        self.down, self.drop = nn.Linear(2 * width, width), nn.Dropout(0.2)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.drop(self.down(self.act(self.up(self.rms(x)))))


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 3)

    def forward(self, x, gain=None):
        for block in self.blocks:
            x = block(x)
        return self.head(x) if gain is None else self.head(x) * gain


class Port(nn.Module):
    """`Net` by another author: other names, q, k and v in another order, and functional code."""

    def __init__(self, net):
        super().__init__()
        net = copy.deepcopy(net)
        self.layers = nn.Sequential(*(PortedLayer(block) for block in net.blocks))
        self.classifier = net.head

    def forward(self, x):
        return self.classifier(self.layers(x))


class PortedLayer(nn.Module):
    def __init__(self, block):
        super().__init__()
        attn = block.attn
        self.ln, self.wq, self.wk, self.wv, self.wo = block.norm, attn.q, attn.k, attn.v, attn.out
        self.ln2, self.fc1, self.fc2, self.activation = block.rms, block.up, block.down, F.gelu

    def forward(self, x):
        h = self.ln(x)
        v, k, q = self.wv(h), self.wk(h), self.wq(h)
        x = self.wo(F.scaled_dot_product_attention(q, k, v, is_causal=True)) + x
        return self.fc2(self.activation(self.fc1(self.ln2(x)))) + x


def convnet():
    layers = []
    for width in (3, 4):
        norm = nn.BatchNorm2d(4)
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.01, 2)
        layers += [nn.Conv2d(width, 4, 3, padding=1), norm, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()


def changed(model, path, **members):
    """A copy with other attributes in one module."""
    twin = copy.deepcopy(model)
    for name, member in members.items():
        setattr(twin.get_submodule(path), name, member)
    return twin


def transposed(model, path):
    weight = model.get_submodule(path).weight.detach().transpose(0, 1).contiguous()
    return changed(model, path, weight=nn.Parameter(weight))


def exported(model, args, path, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, args, path, dynamo=dynamo, verbose=False, **options)
    return path


def written(path, text, opset=20):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} {text}"), path)
    return path


def headline(diff):
    return repr(diff).splitlines()[0].partition(": ")[2].removesuffix(".")


def blamed(diff):
    """The modules of the rows that add error."""
    return list(diff.table.query("status == 'new'").module)
