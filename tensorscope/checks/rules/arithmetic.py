"""Arithmetic, comparisons, logic and functions of one element."""

import math
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Dtype, Operand, Suspect, Values
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import DTYPE_UNSUPPORTED, same_dtype
from tensorscope.checks.rules.elementwise import BINARY, UNARY, are_operands, elementwise
from tensorscope.checks.rules.promotion import (
    BITS,
    INTEGER,
    NUMERIC,
    has_kind,
    is_number,
    kind_of,
    kinds_text,
    promoted,
)
from tensorscope.record.notation import shape_text

INTEGER_ARITHMETIC = define(
    "integer-arithmetic", "Integers cannot be divided by zero or raised to a negative power."
)

_TAKES_NO_NUMBER = {"maximum", "minimum", "fmax", "fmin", "logaddexp", "hypot", "atan2"}
_TAKES_NO_NUMBER |= {"logical_and", "logical_or", "logical_xor"}


@rule(*UNARY)
def unary(input: Operand, *, op: str, out: Operand | None = None) -> Violations:
    yield from elementwise(op, [input], out)


@rule(*BINARY)
def binary(input: Any, other: Any, *, op: str, out: Operand | None = None) -> Violations:
    if op in ("eq", "ne") and any(are_operands(input=input, other=other)):
        return  # `x == None` is merely False
    numbers = op.removesuffix("_") not in _TAKES_NO_NUMBER
    wrong = [*are_operands(numbers=numbers, input=input, other=other)]
    yield from wrong or elementwise(op, [input, other], out)


@rule("sub", "subtract", "rsub")
def sub(input: Any, other: Any, *, op: str, out: Operand | None = None) -> Violations:
    yield from binary(input, other, op=op, out=out)
    # A bool is refused even where the other operand would promote it.
    for x in (input,) if other is input else (input, other):
        if isinstance(x, Operand):
            hint = "`~mask` inverts a mask, and `a & ~b` takes one mask from another."
            yield from has_kind(x, NUMERIC, hint)
        elif isinstance(x, bool):
            yield DTYPE_UNSUPPORTED(f"The constant is {x}; expected {kinds_text(NUMERIC)}.")


@rule("add", "sub", "subtract")
def scaled(input: Any, other: Any, *, alpha: Any = 1) -> Violations:
    tensors = [x for x in (input, other) if isinstance(x, Operand)]
    if isinstance(alpha, float) and tensors:
        dtype = promoted([input, other])
        if dtype and kind_of(dtype) in BITS:
            yield DTYPE_UNSUPPORTED(
                f"{tensors[0].is_dtype}, so `alpha` must be an integer; got {alpha}.",
                *(Dtype(x, wanted=torch.float32) for x in tensors),
            )


@rule("div", "divide")
def div(
    input: Any, other: Any, *, op: str, rounding_mode: Any = None, out: Operand | None = None
) -> Violations:
    in_place = "_" if op.endswith("_") else ""
    if rounding_mode is None:
        yield from binary(input, other, op=f"true_divide{in_place}", out=out)
    else:
        yield from rounded_division(input, other, op=f"floor_divide{in_place}", out=out)


@rule("floor_divide", "remainder", "fmod")
def rounded_division(input: Any, other: Any, *, op: str, out: Operand | None = None) -> Violations:
    yield from binary(input, other, op=op, out=out)
    # Only the CPU raises on a zero divisor; other devices return an arbitrary integer.
    tensors = [x for x in (input, other) if isinstance(x, Operand)]
    if not tensors or not all(x.numel and x.device.type == "cpu" for x in tensors):
        return
    dtype = promoted([input, other])
    if dtype is None or kind_of(dtype) != INTEGER:
        return
    if isinstance(other, Operand) and len(zeros := (other.elements == 0).nonzero()):
        place = f" at {shape_text(zeros[0].tolist())}" if other.ndim else ""
        # A range cannot leave out 0 alone, so with negative elements there is no trail.
        suspect = Suspect(other) if (other.elements < 0).any() else Values(other, 1, math.inf)
        yield INTEGER_ARITHMETIC(f"The divisor {other.is_dtype} and holds 0{place}.", suspect)
    elif is_number(other) and other == 0:
        yield INTEGER_ARITHMETIC(f"{input.is_dtype} and the divisor is 0.")


@rule("pow")
def power(input: Any, exponent: Any, *, op: str, out: Operand | None = None) -> Violations:
    yield from binary(input, exponent, op=op, out=out)
    if not isinstance(input, Operand):
        return
    if isinstance(exponent, Operand) and exponent.dtype == torch.bool:
        yield from has_kind(input, NUMERIC)
    elif isinstance(exponent, int) and exponent < 0 and kind_of(input.dtype) in BITS:
        yield INTEGER_ARITHMETIC(
            f"{input.is_dtype} and the exponent is {exponent}.",
            Dtype(input, wanted=torch.float32),
            hint=f"The exponent {exponent}.0 gives a floating-point result.",
        )


@rule("addcmul", "addcdiv")
def addcmul(
    input: Operand, tensor1: Any, tensor2: Operand, *, op: str, out: Operand | None = None
) -> Violations:
    if not isinstance(tensor1, Operand):  # a deprecated form has the factor second
        yield from are_operands(tensor1=tensor1)
        return
    yield from elementwise(op, [input, tensor1, tensor2], out)
    divides_integers = kind_of(tensor1.dtype) in BITS and kind_of(tensor2.dtype) in BITS
    if op.startswith("addcdiv") and divides_integers and kind_of(input.dtype) not in BITS:
        yield DTYPE_UNSUPPORTED(
            f"{tensor1.is_dtype} and {tensor2.is_dtype}; one of them must be floating-point.",
            Dtype(tensor1, wanted=input.dtype),
            Dtype(tensor2, wanted=input.dtype),
        )


@rule("lerp")
def lerp(
    input: Operand, end: Operand, weight: Any, *, op: str, out: Operand | None = None
) -> Violations:
    weights = [weight] if isinstance(weight, Operand) else []
    yield from same_dtype(input, end, *(x for x in weights if x.ndim))
    yield from are_operands(weight=weight)
    yield from elementwise(op, [input, end, *weights], out)
