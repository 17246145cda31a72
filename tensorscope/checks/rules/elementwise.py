"""What all elementwise ops have in common, and the dtypes that each of them takes."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Dtype, Operand
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import DTYPE_UNSUPPORTED, broadcast_together, same_dtype
from tensorscope.checks.rules.in_place import keeps_shape, owns_its_memory, takes_dtype
from tensorscope.checks.rules.promotion import (
    ANY,
    BITS,
    FLOAT,
    INEXACT,
    INTEGER,
    NUMERIC,
    ORDERED,
    REAL,
    by_op,
    is_number,
    kind_of,
    kinds_text,
    promoted,
)
from tensorscope.record.notation import dtype_text, listed

# Each table gives the kinds of dtype in which the operands of its ops may meet.
# fmt: off
_UNARY = by_op({
    ANY: "square sgn nan_to_num",
    NUMERIC: "abs absolute neg negative positive",
    ORDERED: "sign",
    REAL: "ceil floor round trunc",
    BITS: "bitwise_not",
    (FLOAT,): "frac",
})
_UNARY_TO_FLOAT = by_op({
    ANY: "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid "
         "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
    ORDERED: "logit erf erfc erfinv lgamma digamma",
})
_UNARY_TO_BOOL = by_op({ANY: "isnan isinf isfinite logical_not"})
_BINARY = by_op({
    ANY: "add mul multiply",
    ORDERED: "maximum minimum fmax fmin",
    INEXACT: "logaddexp",
    BITS: "bitwise_and bitwise_or bitwise_xor",
    (INTEGER,): "bitwise_left_shift bitwise_right_shift",
    (FLOAT,): "hypot",
})
_BINARY_TO_FLOAT = by_op({ANY: "true_divide", ORDERED: "atan2 copysign xlogy"})
_BINARY_TO_BOOL = by_op({
    ANY: "eq ne not_equal logical_and logical_or logical_xor",
    ORDERED: "lt le gt ge less less_equal greater greater_equal",
})
_WITH_OWN_RULES = by_op({
    ANY: "sub subtract rsub pow where",
    NUMERIC: "addcmul",
    ORDERED: "clamp clip clamp_min clamp_max",
    REAL: "floor_divide remainder fmod",
    INEXACT: "addcdiv lerp",
})
# fmt: on

UNARY = _UNARY | _UNARY_TO_FLOAT | _UNARY_TO_BOOL
BINARY = _BINARY | _BINARY_TO_FLOAT | _BINARY_TO_BOOL
_KINDS = UNARY | BINARY | _WITH_OWN_RULES
_TO_FLOAT = _UNARY_TO_FLOAT | _BINARY_TO_FLOAT
_TO_BOOL = _UNARY_TO_BOOL | _BINARY_TO_BOOL


def elementwise(op: str, arguments: Sequence[Any], out: Operand | None = None) -> Violations:
    """The arguments broadcast, meet in a dtype that the op takes, and fit what it writes to."""
    name = op.removesuffix("_")
    tensors = [x for x in arguments if isinstance(x, Operand)]
    if not tensors:
        return
    in_place = op != name and tensors[0] is arguments[0]
    target = tensors[0] if in_place else out
    clashes = [*broadcast_together(tensors)]
    yield from clashes
    if in_place and not clashes:
        yield from keeps_shape(tensors[0], tensors[1:])
    if target:
        yield from owns_its_memory(target, tensors)

    dtype = promoted(arguments)
    if dtype is None:
        yield from same_dtype(*tensors)
    elif kind_of(dtype) not in _KINDS[name]:
        yield from _unsupported(name, tensors, dtype)
    elif target and name not in _TO_BOOL:
        if name in _TO_FLOAT and kind_of(dtype) in BITS:
            dtype = torch.get_default_dtype()
        elif name in ("abs", "absolute"):
            dtype = dtype.to_real()
        elif name == "square" and dtype == torch.bool:
            dtype = torch.int64
        yield from takes_dtype(target, dtype, tensors)


def are_operands(*, numbers: bool = True, **arguments: Any) -> Violations:
    """Each is a tensor or a number. Arrays pass, because NumPy takes some operators over."""
    for name, argument in arguments.items():
        if isinstance(argument, Operand) or hasattr(argument, "__array__"):
            continue
        if not (numbers and is_number(argument)):
            yield not_a_tensor(name, argument)


def _unsupported(op: str, tensors: Sequence[Operand], dtype: torch.dtype) -> Violations:
    blamed = [x for x in tensors if kind_of(x.dtype) == kind_of(dtype)]
    found = listed(dict.fromkeys(x.is_dtype for x in blamed))
    yield DTYPE_UNSUPPORTED(
        f"{found or f'The constant makes the result {dtype_text(dtype)}'}; "
        f"expected {kinds_text(_KINDS[op])}.",
        *map(Dtype, blamed),
        hint="`~mask` inverts a mask." if op in ("neg", "negative") else "",
    )
