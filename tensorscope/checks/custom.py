"""Rules that users add."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorscope.checks.catalog import CHECKS, Check
from tensorscope.checks.operands import Operand
from tensorscope.checks.registry import RULES, Rule, RuleTarget, Violations
from tensorscope.errors import UsageError
from tensorscope.torch_compat.nesting import mapped

UserRule = Callable[..., str | Iterable[str] | None]

_ADDED: dict[str, Rule] = {}


def add_rule(function: UserRule, targets: Sequence[RuleTarget], code: str | None) -> None:
    """Register a user's rule. One of the same code is replaced, so its cell can run again.

    Args:
        function: Takes the op's arguments, and returns or yields a sentence for each fault.
        targets: The names of ops, or module classes.
        code: The check's code; None for the function's name.

    Raises:
        UsageError: If the code is built in.
    """
    code = code or function.__name__.strip("_").replace("_", "-")
    if code in CHECKS:
        raise UsageError(f"The check code {code!r} is built in. Pass another as `code`.")
    docstring = inspect.getdoc(function) or f"The rule {code} was broken."
    description = docstring.partition("\n\n")[0]
    check = Check(code, " ".join(description.split()))

    def user_rule(*args: Any, **kwargs: Any) -> Violations:
        args, kwargs = mapped((args, kwargs), Operand, lambda x: x.tensor, objects=False)
        problems = function(*args, **kwargs) or ()
        yield from (check(str(x)) for x in ([problems] if isinstance(problems, str) else problems))

    # The registry binds arguments by this signature. The user's annotations mean nothing to it.
    signature = inspect.signature(function)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    user_rule.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    for rules in RULES.values():
        rules[:] = [rule for rule in rules if rule is not _ADDED.get(code)]
    _ADDED[code] = user_rule
    for rules in (RULES[target] for target in targets):
        rules.insert(sum(map(bool, map(user_code, rules))), user_rule)  # before the built-in ones


def user_code(rule: Rule) -> str:
    """The code under which a user added this rule; "" for a built-in one."""
    return next((code for code, added in _ADDED.items() if added is rule), "")
