"""Functions of one number."""

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.unsigned import WIDE_UNSIGNED

_METHODS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
    *("Ceil", "Floor", "Round", "Exp", "Expm1", "Log1p", "Reciprocal", "Sqrt"),
    *("Sigmoid", "Tanh"),
)


@operator(*_METHODS)
def same_name(node: OpNode, x: Symbol) -> str:
    return f"torch.{node.op_type.lower()}({x})"


@operator("Log")
def log(node: OpNode, x: Symbol) -> str:
    """In a log-softmax that is spelled out, the largest term is 1 and would swallow the rest."""
    total = node.maker(x, "ReduceSum")
    exp = total and node.maker(total.inputs[0], "Exp")
    shift = exp and node.maker(exp.inputs[0], "Sub")
    if total and shift and node.maker(shift.inputs[1], "ReduceMax") and (axes := total.axes):
        return node.call(log_of_sum, x, total.inputs[0], axes)
    return f"torch.log({x})"


def log_of_sum(total: torch.Tensor, terms: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """The log of `total`, with what rounding took from that sum of `terms` put back."""
    terms = terms.detach()
    rounded = terms.sum(dims)
    lost = terms.frac().sum(dims) - (rounded - terms.trunc().sum(dims))
    return total.log() + (lost / rounded.clamp(min=1)).nan_to_num(0).reshape_as(total)


@operator("Neg")
def neg(node: OpNode, x: Symbol) -> str:
    return f"-{x}"


@operator("Abs")
def abs_(node: OpNode, x: Symbol) -> str | Symbol:
    return x if x.dtype in WIDE_UNSIGNED else f"{x}.abs()"


@operator("Sign")
def sign(node: OpNode, x: Symbol) -> str:
    if x.dtype in WIDE_UNSIGNED:
        return f"{x}.bool().to({x.dtype})"
    return f"torch.where({x}.isnan(), {x}, {x}.sign())"  # torch gives a NaN the sign 0


@operator("Erf")
def erf(node: OpNode, x: Symbol) -> str:
    return f"torch.erf({x})" if x.is_floating else f"torch.erf({x}).to({x}.dtype)"


@operator("IsNaN")
def is_nan(node: OpNode, x: Symbol) -> str:
    return f"{x}.isnan()"


@operator("IsInf")
def is_inf(node: OpNode, x: Symbol) -> str:
    test = {(1, 1): "isinf", (1, 0): "isposinf", (0, 1): "isneginf"}.get(
        (bool(node["detect_positive"]), bool(node["detect_negative"]))
    )
    if test is None:
        return f"torch.zeros_like({x}, dtype=torch.bool)"
    return f"{x}.float().{test}()" if x.dtype and x.dtype.itemsize == 1 else f"{x}.{test}()"
