"""Explains `b, t, c = x.shape` and `x.shape[2]` on a tensor of another rank. Neither is an op."""

import ast

from tensorscope.checks.catalog import Violation
from tensorscope.checks.crashes.size_reads import size_read
from tensorscope.checks.crashes.variables import Activation, innermost
from tensorscope.checks.operands import Operand
from tensorscope.checks.rules.conditions import axes_exist, has_rank
from tensorscope.tracing.dataflow import Dataflow


def misread_shape(error: BaseException, flow: Dataflow) -> tuple[str, Violation] | None:
    """The attribute that the user read, `shape` or `size`, and what is wrong with it."""
    if (frame := innermost(error)) is None:
        return None
    match error, frame.running, frame.statements():
        case IndexError(), ast.Subscript(sizes, index), _:
            if isinstance(axis := frame.value(index), int) and (
                found := _owner(sizes, frame, flow)
            ):
                return next(((found[0], x) for x in axes_exist(found[1], [axis])), None)
        case ValueError(), ast.Tuple(names), [ast.Assign(value=sizes), *_]:
            is_exact = not any(isinstance(x, ast.Starred) for x in names)
            if is_exact and (found := _owner(sizes, frame, flow)):
                return next(((found[0], x) for x in has_rank(found[1], len(names))), None)
    return None


def _owner(sizes: ast.expr, frame: Activation, flow: Dataflow) -> tuple[str, Operand] | None:
    """The tensor, if the expression is its whole shape."""
    read = None if isinstance(sizes, ast.Subscript) else size_read(sizes, frame)
    if read is None or read.axes != tuple(range(read.tensor.ndim)):
        return None
    op = "size" if isinstance(sizes, ast.Call) else "shape"
    return op, Operand(read.name, flow.read(read.tensor), read.tensor)
