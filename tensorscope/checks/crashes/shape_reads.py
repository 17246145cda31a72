"""Explains `b, t, c = x.shape` and `x.shape[2]` on a tensor of another rank. Neither is an op."""

import ast

import torch

from tensorscope.checks.catalog import Violation
from tensorscope.checks.operands import Operand
from tensorscope.checks.rules.conditions import axes_exist, has_rank
from tensorscope.tracing.dataflow import Dataflow
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.source import expression, line_text


def misread_shape(failure: Failure, flow: Dataflow) -> tuple[str, Violation] | None:
    """The attribute that the user read, `shape` or `size`, and what is wrong with it."""
    match failure.error, expression(failure.raised_at):
        case IndexError(), ast.Subscript(read, ast.Constant(int(axis))):
            if found := _owner(read, failure, flow):
                return next(((found[0], x) for x in axes_exist(found[1], [axis])), None)
        case ValueError(), ast.Tuple(names) if not any(isinstance(x, ast.Starred) for x in names):
            if found := _owner(_assigned(line_text(failure.raised_at)), failure, flow):
                return next(((found[0], x) for x in has_rank(found[1], len(names))), None)
    return None


def _assigned(line: str) -> ast.expr | None:
    try:
        statement = ast.parse(line).body[0]
    except (SyntaxError, IndexError):  # the statement has more lines
        return None
    return statement.value if isinstance(statement, ast.Assign) else None


def _owner(read: ast.expr | None, failure: Failure, flow: Dataflow) -> tuple[str, Operand] | None:
    match read:
        case ast.Attribute(ast.Name(name), "shape" as op) | ast.Call(
            ast.Attribute(ast.Name(name), "size" as op), []
        ):
            tensor = failure.frame.f_locals.get(name) if failure.frame else None
            if isinstance(tensor, torch.Tensor):
                return op, Operand(name, flow.read(tensor), tensor)
    return None
