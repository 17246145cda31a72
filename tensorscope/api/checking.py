"""Asking the rules directly, and adding to them."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import pandas as pd
from torch import nn

from tensorscope.checks.custom import UserRule, add_rule
from tensorscope.checks.located import finding
from tensorscope.checks.operand_names import spell_arguments
from tensorscope.checks.prediction import predict
from tensorscope.checks.registry import Target, op_of
from tensorscope.errors import UsageError
from tensorscope.tracing.sites import users_site
from tensorscope.views.tables.trace_tables import findings_table

RuleT = TypeVar("RuleT", bound=UserRule)


def check(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """Why torch would refuse this call, without making it. Empty if torch would accept it.

    >>> ts.check(torch.matmul, a, b)
    """
    site = users_site(sys._getframe(1))
    call, violations = predict(op, args, kwargs, spell_arguments(site, args, kwargs))
    found = (finding(violation, call.all_operands()) for violation in violations)
    return findings_table([replace(one, op=call.op, site=site) for one in found])


def rule(
    *ops: Callable[..., Any] | str | type[nn.Module], code: str | None = None
) -> Callable[[RuleT], RuleT]:
    """Teach Tensorscope why an op, or a module class of yours, raises.

    The function takes the op's arguments and returns or yields a sentence for each thing that
    is wrong. Its name is the check's code, and its docstring the description.

    >>> @ts.rule(torch.linalg.cholesky)
    ... def square_matrix(input):
    ...     '''Only a square matrix can be factorised.'''
    ...     if input.shape[-1] != input.shape[-2]:
    ...         yield f"The matrix is {tuple(input.shape)}."
    """
    if not ops or not all(isinstance(op, str) or callable(op) for op in ops):
        raise UsageError("Say what the rule is for, as in @ts.rule(torch.matmul).")
    targets: list[Target] = [op if isinstance(op, type) else op_of(op).name for op in ops]

    def register(function: RuleT) -> RuleT:
        add_rule(function, targets, code)
        return function

    return register
