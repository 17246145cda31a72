"""Asks the rules about a call without making it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorscope.checks import rules as rules
from tensorscope.checks.catalog import Violation
from tensorscope.checks.registry import RULES, Call, apply, apply_general, op_call, rules_for
from tensorscope.errors import UsageError
from tensorscope.record.notation import suggestion
from tensorscope.tracing.dataflow import describe


def predict(
    func: Callable[..., Any] | str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    names: Mapping[int, str],
) -> tuple[Call, list[Violation]]:
    """Ask the rules about a call without making it.

    Args:
        func: A torch function, or its name.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        names: What the user's line calls the arguments, by their ids.

    Returns:
        The call as the rules saw it, and every reason why torch would refuse it.

    Raises:
        UsageError: If no rule takes this op in this form.
    """
    call = op_call(func, (tuple(args), dict(kwargs)), describe, names)
    if not rules_for(call):
        known = (target for target in RULES if isinstance(target, str))
        raise UsageError(f"There is no rule for {call.op!r}.{suggestion(call.op, known)}")
    results = [apply(function, call) for function in rules_for(call)]
    if all(result is None for result in results):
        raise UsageError(f"The rules for {call.op!r} do not take these arguments.")
    return call, [*apply_general(call), *(found for x in results for found in x or ())]
