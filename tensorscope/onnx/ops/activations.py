"""Activation functions."""

import math
from collections.abc import Callable

import numpy as np
import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.unsigned import WIDE_UNSIGNED

_FUNCTIONS = {
    "Relu": "F.relu",
    "HardSwish": "F.hardswish",
    "Mish": "F.mish",
    "Softplus": "F.softplus",
    "Softsign": "F.softsign",
}
_WITH_ALPHA = {"Celu": "F.celu", "Elu": "F.elu", "LeakyRelu": "F.leaky_relu"}


@operator(*_FUNCTIONS)
def activation(node: OpNode, x: Symbol) -> str:
    return node.call(_FUNCTIONS[node.op_type], x)


@operator(*_WITH_ALPHA)
def activation_with_alpha(node: OpNode, x: Symbol) -> str:
    return node.call(_WITH_ALPHA[node.op_type], x, node["alpha"])


@operator("Gelu")
def gelu(node: OpNode, x: Symbol) -> str:
    options = node.choose("approximate", {"none": {}, "tanh": {"approximate": "tanh"}})
    return node.call("F.gelu", x, **options)


@operator("GeGLU")
def geglu(node: OpNode, gate: Symbol, x: Symbol) -> str:
    approximate = node.choose("approximate", {"none": "none", "tanh": "tanh"})
    # In float32, torch's GELU has three digits at -4, and the standard asks for more here.
    opened = node.call("F.gelu", Code(f"{gate}.double()"), approximate=approximate)
    return f"({opened} * {x}).to({x}.dtype)"


@operator("Selu")
def selu(node: OpNode, x: Symbol) -> str:
    if np.allclose((node["alpha"], node["gamma"]), (1.6732632, 1.050701), rtol=1e-7, atol=0):
        return f"F.selu({x})"
    return f"{node.call('F.elu', x, node['alpha'])} * {literal(node['gamma'])}"


@operator("HardSigmoid")
def hard_sigmoid(node: OpNode, x: Symbol) -> str:
    if math.isclose(node["alpha"], 1 / 6, rel_tol=1e-7) and node["beta"] == 0.5:
        return f"F.hardsigmoid({x})"
    return f"({x} * {literal(node['alpha'])} + {literal(node['beta'])}).clamp(0, 1)"


@operator("Swish")
def swish(node: OpNode, x: Symbol) -> str:
    alpha = node["alpha"]
    return f"F.silu({x})" if alpha == 1 else f"{x} * torch.sigmoid({x} * {literal(alpha)})"


@operator("ThresholdedRelu")
def thresholded_relu(node: OpNode, x: Symbol) -> str:
    return f"torch.where({x} > {literal(node['alpha'])}, {x}, 0)"


@operator("PRelu")
def prelu(node: OpNode, x: Symbol, slope: Symbol) -> str | Symbol:
    return x if x.dtype in WIDE_UNSIGNED else f"torch.where({x} < 0, {x} * {slope}, {x})"


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OpNode, x: Symbol) -> str:
    function = _ALONG_AN_AXIS[node.op_type]
    axis = node["axis"]
    if node.opset >= 13 or axis == -1 or axis + 1 == x.rank:
        return node.call(function, x, dim=axis)
    # Before opset 13, all the axes from `axis` on count as one.
    return f"{node.call(function, Code(f'{x}.flatten({literal(axis)})'), dim=-1)}.reshape_as({x})"


def hardmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    """1 at the first maximum along `dim`, and 0 elsewhere."""
    zeros = torch.zeros_like(x)
    return zeros.scatter(dim, x.argmax(dim, keepdim=True), 1) if x.numel() else zeros


def log_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    """`F.log_softmax`, but the log of a probability near 1 is not rounded to 0."""
    if not x.numel():
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    largest, place = wide.max(dim, keepdim=True)
    shifted = wide - largest
    others = shifted.exp().scatter(dim, place, 0).sum(dim, keepdim=True)
    return (shifted - others.log1p()).to(x.dtype)


_ALONG_AN_AXIS: dict[str, str | Callable[..., torch.Tensor]] = {
    "Softmax": "F.softmax",
    "LogSoftmax": log_softmax,
    "Hardmax": hardmax,
}
