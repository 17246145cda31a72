"""Finds the `assert`, or the `if` that raises, behind an error, and the clauses that decided it."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tensorscope.checks.crashes.variables import UNKNOWN, Activation, innermost
from tensorscope.checks.operand_names import text
from tensorscope.record.exceptions import exception_chain

_CHECKER = re.compile(r"(^|[._])(assert|check)\w*$")  # `torch._assert(condition, message)`


class Condition(NamedTuple):
    """A test, or one clause of it, and how it came out. Unless `is_certain`, it may not have."""

    frame: Activation
    test: ast.expr
    outcome: bool
    is_certain: bool = True

    def clauses(self) -> Iterator["Condition"]:
        """The parts that decided it, with no `and`, `or` or `not` left in them."""
        match self.test:
            case ast.UnaryOp(ast.Not(), inner):
                yield from self._replace(test=inner, outcome=not self.outcome).clauses()
            case ast.BoolOp(op, parts) if isinstance(op, ast.And) != self.outcome:
                for part in parts:  # any one was enough
                    yield from self._replace(test=part, is_certain=False).clauses()
            case ast.BoolOp(_, parts):  # those before the last only say when it applies
                for part in [x for x in parts if not _is_flag(x)][-1:]:
                    yield from self._replace(test=part).clauses()
            case _:
                yield self


def conditions(error: BaseException) -> Iterator[Condition]:
    """The test that led to the error. A handler may have raised it anew."""
    for link in exception_chain(error):
        if (frame := innermost(link)) is None:
            return
        match frame.statements():
            case [ast.Assert(test), *_] if isinstance(link, AssertionError):
                yield Condition(frame, test, False)
            case [ast.Raise() as statement, ast.If(test, body), *_]:
                yield Condition(frame, test, statement in body)
            case [ast.If(test, [ast.Raise(), *_]), *_] if isinstance(frame.running, ast.Raise):
                yield Condition(frame, test, True)
        for outer in list(frame.outwards())[1:4]:
            match outer.running:
                case ast.Call(func, [test, *_]) if _CHECKER.search(text(func)):
                    if isinstance(test, ast.Compare | ast.BoolOp):
                        yield Condition(outer, test, False)
        if not any(isinstance(x, ast.ExceptHandler) for x in frame.statements()) or not isinstance(
            frame.running, ast.Raise
        ):
            return


def users_name(tensor: torch.Tensor, name: str, frame: Activation) -> str:
    """What the user's own line calls a tensor that a library checked as `name`."""
    frames = list(frame.outwards())
    own = next((x for x in frames if x.site.own is x.site), frame)
    if own is frame or not isinstance(call := own.running, ast.Call):
        return name
    given = [*call.args, *(x.value for x in call.keywords)]
    if held := next((x for x in given if own.value(x) is tensor), None):
        return text(held)
    callee = frames[frames.index(own) - 1]
    for parameter in callee.parameters:  # the argument may be the result of a call
        passed = callee.argument(parameter)
        is_computed = isinstance(passed, ast.Call | ast.BinOp) and own.value(passed) is UNKNOWN
        if passed and is_computed and callee.frame.f_locals.get(parameter) is tensor:
            return name if callee.binding(parameter) else text(passed)
    return name


def _is_flag(node: ast.expr) -> bool:
    inner = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(inner, ast.Name | ast.Attribute)
