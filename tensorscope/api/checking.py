"""Asking the rules directly, and adding to them."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pandas as pd
from torch import nn

from tensorscope.checks.custom import UserRule, add_rule
from tensorscope.session.direct_checks import check_call, rule_targets
from tensorscope.views.tables.findings_table import findings_table

RuleT = TypeVar("RuleT", bound=UserRule)


def check(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """Say why torch would refuse a call, without making it.

    >>> ts.check(torch.matmul, a, b)

    Args:
        op: A torch function or its name.
        *args: The call's positional arguments.
        **kwargs: The call's keyword arguments.

    Returns:
        A table like `trace.findings`, which is empty if torch would accept the call.

    Raises:
        UsageError: There is no rule for that op, or none that takes these arguments.
    """
    return findings_table(check_call(op, args, kwargs, sys._getframe(1)))


def rule(
    *ops: Callable[..., Any] | str | type[nn.Module], code: str | None = None
) -> Callable[[RuleT], RuleT]:
    """Teach Tensorscope why an op, or a module class of yours, raises.

    The function takes the op's arguments and returns or yields a sentence for each thing that
    is wrong. Its docstring becomes the finding's description.

    >>> @ts.rule(torch.linalg.cholesky)
    ... def square_matrix(input):
    ...     '''Only a square matrix can be factorised.'''
    ...     if input.shape[-1] != input.shape[-2]:
    ...         yield f"The matrix is {tuple(input.shape)}."

    Args:
        *ops: What the rule is for: torch functions, their names, or module classes.
        code: The check's code. By default it is the function's name, with dashes. An earlier
            rule of yours with the same code is replaced.

    Returns:
        A decorator, which registers the function and returns it unchanged.

    Raises:
        UsageError: No op is given, or the code is that of a built-in check.
    """
    targets = rule_targets(ops)

    def register(function: RuleT) -> RuleT:
        add_rule(function, targets, code)
        return function

    return register
