"""Reads sizes and axes in any of the ways that torch lets them be written."""

import operator
from collections.abc import Sequence
from typing import Any

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import axes_exist, has_rank_at_least
from tensorscope.record.notation import shape_text

NOT_AN_INTEGER = define("size-not-integer", "A size must be an integer.")
NEGATIVE_SIZE = define("size-negative", "A size, length or count must not be negative.")


def integer(written: Any) -> int | None:
    """The value of an int, a NumPy integer or a one-element tensor; None for anything else."""
    try:
        return operator.index(written.elements if isinstance(written, Operand) else written)
    except (TypeError, RuntimeError):
        return None


def integers(written: Any) -> list[int] | None:
    """`2`, `(2, 3)` or varargs that hold `(2, 3)`, as a list; None unless all are integers."""
    values = [integer(item) for item in _items(written)]
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else None


def no_float_sizes(written: Any) -> Violations:
    """None of the sizes, however they are written, is a float."""
    for item in _items(written):
        if isinstance(item, float):
            hint = "`/` always gives a float; `//` gives an integer." if item.is_integer() else ""
            yield NOT_AN_INTEGER(f"The size {item} is a float.", hint=hint)


def valid_sizes(written: Any) -> Violations:
    """Each of the sizes is an integer and not negative."""
    yield from no_float_sizes(written)
    sizes = integers(written) or []
    if min(sizes, default=0) < 0:
        yield NEGATIVE_SIZE(f"The sizes {shape_text(sizes)} include {min(sizes)}.")


def names_axes(x: Operand, written: Any, extra: int = 0) -> Violations:
    """`axes_exist` for an argument as it was written, which may be None."""
    yield from axes_exist(x, integers(written) or (), extra)


def names_real_axes(x: Operand, written: Any) -> Violations:
    """`names_axes` for ops that read the axis's size, which a 0-d tensor does not have."""
    yield from names_axes(x, written) if x.ndim else has_rank_at_least(x, 1)


def _items(written: Any) -> Sequence[Any]:
    if not isinstance(written, list | tuple):
        return [written]
    return written[0] if len(written) == 1 and isinstance(written[0], list | tuple) else written
