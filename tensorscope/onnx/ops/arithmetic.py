"""Arithmetic on operands that broadcast."""

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol, literal
from tensorscope.onnx.ops.unsigned import WIDE_UNSIGNED, in_int64

_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*"}


def operands(a: Symbol, b: Symbol) -> tuple[Code, Code]:
    """Both as expressions, one of them a plain number if it is a constant scalar."""
    if b.is_number:
        return literal(a), b.item()
    if a.is_number:
        return a.item(), literal(b)
    return literal(a), literal(b)


@operator(*_SIGNS)
@in_int64()
def add_sub_mul(node: OpNode, a: Symbol, b: Symbol) -> str:
    return f" {_SIGNS[node.op_type]} ".join(operands(a, b))


@operator("Div")
def div(node: OpNode, a: Symbol, b: Symbol) -> str:
    dtype = a.dtype or b.dtype
    if dtype is None or dtype in WIDE_UNSIGNED:
        return node.call(divide, a, b)
    # A number on the left would multiply by the reciprocal, which rounds twice.
    right = operands(a, b)[1]
    if dtype.is_floating_point:
        return f"{a} / {right}"
    return node.call(f"{a}.div", right, rounding_mode="trunc")


def divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Divide in any dtype. Integers round towards zero."""
    if a.is_floating_point():
        return a / b
    if a.dtype != torch.uint64:
        return a.long().div(b.long(), rounding_mode="trunc").to(a.dtype)
    # As int64 the top bit is a sign: divide half of `a`, double that, and correct by one.
    x, y = a.long(), b.long()
    quotient = torch.where(y < 0, 0, ((x >> 1) & (2**63 - 1)) // y * 2)
    fits_again = ((x - quotient * y) ^ -(2**63)) >= (y ^ -(2**63))
    return (quotient + fits_again).to(a.dtype)


@operator("Mod")
def mod(node: OpNode, a: Symbol, b: Symbol) -> str:
    if a.dtype in WIDE_UNSIGNED:
        return f"({a}.long() - {node.call(divide, a, b)}.long() * {b}.long()).to({a.dtype})"
    right = operands(a, b)[1]
    return f"{a}.fmod({right})" if node["fmod"] else f"{a} % {right}"


@operator("Pow")
def pow_(node: OpNode, x: Symbol, exponent: Symbol) -> str:
    if x.is_floating and (exponent.is_number or exponent.dtype == x.dtype):
        return f"{x} ** {operands(x, exponent)[1]}"
    return node.call(power, x, exponent)


def power(x: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """A power in the dtype of its base, whatever that of the exponent."""
    if x.is_floating_point() or exponent.is_floating_point():
        return (x.double() ** exponent.double()).to(x.dtype)
    return (x.long() ** exponent.long()).to(x.dtype)


@operator("Sum", "Mean")
def sum_mean(node: OpNode, first: Symbol, *others: Symbol) -> str | Symbol:
    if not others:
        return first
    total = " + ".join(map(str, (first, *others)))
    return total if node.op_type == "Sum" else f"({total}) / {1 + len(others)}"


@operator("Max", "Min")
@in_int64(ordered=True)
def max_min(node: OpNode, first: Symbol, *others: Symbol) -> str | Symbol:
    result: str | Symbol = first
    for other in others:
        result = f"torch.{node.op_type.lower()}imum({result}, {other})"
    return result


@operator("Clip", since=11)
@in_int64(ordered=True)
def clip(
    node: OpNode, x: Symbol, low: Symbol | None = None, high: Symbol | None = None
) -> str | Symbol:
    given = {name: bound for name, bound in (("min", low), ("max", high)) if bound}
    if not given:
        return x
    if all(bound.is_number for bound in given.values()):
        return node.call(f"{x}.clamp", **{name: bound.item() for name, bound in given.items()})
    scalars = {name: b if b.rank == 0 else Code(f"{b}.squeeze()") for name, b in given.items()}
    return node.call(f"{x}.clamp", **scalars)


@operator("Clip", until=10)
def clip_by_attributes(node: OpNode, x: Symbol) -> str:
    largest = torch.finfo(x.dtype or torch.float32).max  # the defaults overflow a float16
    return node.call(f"{x}.clamp", max(node["min"], -largest), min(node["max"], largest))
