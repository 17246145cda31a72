"""Explains an `assert`, or an `if` that raises, which refused a dtype, a device or a layout."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.crashes.conditions import Condition, conditions, users_name
from tensorscope.checks.crashes.variables import UNKNOWN
from tensorscope.checks.operand_names import text
from tensorscope.checks.operands import Device, Dtype, Operand, Strides, Suspect
from tensorscope.record.notation import listed
from tensorscope.tracing.dataflow import Dataflow

TENSOR_REFUSED = define(
    "tensor-refused",
    "A check in the model's or a library's code refused a tensor's dtype, device or layout.",
)

_FLAGS = {"is_floating_point": "dtype", "is_complex": "dtype", "is_contiguous": "layout"}
_FLAGS |= {"is_cuda": "device", "is_cpu": "device"}


class _Refusal(NamedTuple):
    node: ast.expr  # the tensor
    quality: str  # "dtype", "device" or "layout"
    wanted: Any = None


def refused_property(error: BaseException, message: str, flow: Dataflow) -> Violation | None:
    """The dtypes, devices or layouts that the condition behind this error was about, if any.

    Args:
        error: What was raised, with its frames still alive.
        message: The error as a sentence, which the details begin with.
        flow: The run's dataflow.
    """
    for condition in conditions(error):
        facts: dict[str, Suspect] = {}
        for node, quality, wanted in (x for y in condition.clauses() for x in _refusals(y)):
            if isinstance(tensor := condition.frame.value(node), torch.Tensor):
                name = users_name(tensor, text(node), condition.frame)
                facts |= _fact(Operand(name, flow.read(tensor), tensor), quality, wanted)
        if facts:
            return TENSOR_REFUSED(f"{message} {listed(facts)}.", *facts.values())
    return None


def _refusals(clause: Condition) -> Iterator[_Refusal]:
    frame, test, outcome, _ = clause
    match test:
        case ast.Compare(left, [op], [right]):
            yield from _compared(left, op, right, clause)
            if not isinstance(op, ast.In | ast.NotIn):
                yield from _compared(right, op, left, clause)
        case (
            ast.Call(ast.Attribute(ast.Name("torch"), flag), [owner])
            | ast.Call(ast.Attribute(owner, flag), [], [])
            | ast.Attribute(ast.Attribute(owner, "dtype"), flag)
            | ast.Attribute(owner, flag)
        ) if flag in _FLAGS and isinstance(tensor := frame.value(owner), torch.Tensor):
            held = getattr(tensor, flag)
            if (held() if callable(held) else held) == outcome:
                yield _Refusal(owner, _FLAGS[flag])


def _compared(
    side: ast.expr, op: ast.cmpop, other: ast.expr, clause: Condition
) -> Iterator[_Refusal]:
    found, limit = clause.frame.value(side), clause.frame.value(other)
    allowed = list(limit) if isinstance(limit, tuple | list | set | frozenset) else [limit]
    if limit is UNKNOWN:
        is_refused = clause.is_certain
    else:
        is_refused = (found in allowed) == (
            isinstance(op, ast.Eq | ast.Is | ast.In) == clause.outcome
        )
    fitting = (x for x in allowed if isinstance(x, torch.dtype | torch.device))
    wanted = None if found in allowed else next(fitting, None)
    match side:
        case ast.Attribute(ast.Attribute(owner, "device" as quality), "type") | ast.Attribute(
            owner, "dtype" | "device" as quality
        ) if is_refused:
            yield _Refusal(owner, quality, wanted)


def _fact(x: Operand, quality: str, wanted: Any) -> dict[str, Suspect]:
    if quality == "dtype":
        return {x.is_dtype: Dtype(x, wanted)}
    if quality == "device":
        return {f"{x} is on {x.device}": Device(x, wanted)}
    return {} if x.tensor.is_contiguous() else {f"{x} is not contiguous": Strides(x)}
