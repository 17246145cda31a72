"""Uses the rules outside a run: for `ts.check` and `ts.rule`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from tensorscope.checks.located import finding
from tensorscope.checks.operand_names import names_in_call
from tensorscope.checks.prediction import predict
from tensorscope.checks.registry import RuleTarget, op_of
from tensorscope.errors import UsageError
from tensorscope.record.findings import Finding
from tensorscope.tracing.sites import users_site


def check_call(
    op: Callable[..., Any] | str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    caller: FrameType,
) -> list[Finding]:
    """The operands are named as `caller` wrote them."""
    site = users_site(caller)
    call, violations = predict(op, args, kwargs, names_in_call(site, args, kwargs))
    found = (finding(violation, call.all_operands()) for violation in violations)
    return [replace(one, op=call.op, site=site) for one in found]


def rule_targets(ops: Sequence[Callable[..., Any] | str]) -> list[RuleTarget]:
    if not ops or not all(isinstance(op, str) or callable(op) for op in ops):
        raise UsageError("Say what the rule is for, as in @ts.rule(torch.matmul).")
    return [op if isinstance(op, type) else op_of(op).name for op in ops]
