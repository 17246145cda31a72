"""Comparisons, truth values and bits."""

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.onnx.ops.arithmetic import operands
from tensorscope.onnx.ops.unsigned import WIDE_UNSIGNED, in_int64

_COMPARISONS = {
    "Equal": "==",
    "Less": "<",
    "LessOrEqual": "<=",
    "Greater": ">",
    "GreaterOrEqual": ">=",
}
_CONNECTIVES = {"And": "&", "Or": "|", "Xor": "^"}


@operator(*_COMPARISONS)
@in_int64(ordered=True, converts_back=False)
def compare(node: OpNode, a: Symbol, b: Symbol) -> str:
    return f" {_COMPARISONS[node.op_type]} ".join(operands(a, b))


@operator(*_CONNECTIVES, *(f"Bitwise{name}" for name in _CONNECTIVES))
@in_int64()
def connect(node: OpNode, a: Symbol, b: Symbol) -> str:
    return f" {_CONNECTIVES[node.op_type.removeprefix('Bitwise')]} ".join(operands(a, b))


@operator("Not", "BitwiseNot")
@in_int64()
def invert(node: OpNode, x: Symbol) -> str:
    return f"~{x}"


@operator("BitShift")
def bit_shift(node: OpNode, x: Symbol, by: Symbol) -> str:
    sign = node.choose("direction", {"LEFT": "<<", "RIGHT": ">>"})
    if x.dtype == torch.uint64 and sign == ">>":
        return node.call(shift_uint64_right, x, by)
    if x.dtype in WIDE_UNSIGNED:
        return f"({x}.long() {sign} {by}.long()).to({x.dtype})"
    return f"{x} {sign} {by}"


def shift_uint64_right(x: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    """As int64 the top bit would spread, so the first step clears it."""
    bits, steps = x.long(), by.long()
    shifted = ((bits >> 1) & (2**63 - 1)) >> (steps - 1)
    return torch.where(steps == 0, bits, shifted).to(x.dtype)


@operator("Where")
@in_int64()
def where(node: OpNode, condition: Symbol, a: Symbol, b: Symbol) -> str:
    return node.call("torch.where", condition, *operands(a, b))
