"""Explains an `assert`, or an `if` that raises, which refused some elements of a tensor.

Such a test is made of ops, so the record shows it, be it the user's or a distribution's.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.crashes.conditions import Condition, conditions
from tensorscope.checks.operand_names import operand_names
from tensorscope.checks.operands import Element, Operand, Suspect, element_text
from tensorscope.checks.rules.linalg_values import is_positive_definite
from tensorscope.record.notation import shape_text
from tensorscope.record.op_traits import CASTS, RESHAPES
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.internals import ALL_TRUE
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.dataflow import Dataflow
from tensorscope.tracing.sites import is_users
from tensorscope.tracing.statistics import first_position, is_readable

VALUE_REFUSED = define(
    "value-refused", "A check in the model's or a library's code refused a tensor's elements."
)

_TEST_STEPS = 4  # from a factorisation to the one flag that says whether all passed
_TESTS = {"isnan", "isinf", "isfinite", "isclose", "eq", "ne", "lt", "le", "gt", "ge"}
# What an element has to give, to decide such a result by itself.
_DECIDERS = {"all": False, ALL_TRUE: False, "any": True, "sum": True}
_CONNECTIVES = {"bitwise_and", "bitwise_or", "logical_and", "logical_or"}
_EXTREMES = {"max": torch.amax, "min": torch.amin}


class _Offenders(NamedTuple):
    test: Step  # its first operand holds them
    where: torch.Tensor


def refused_values(
    error: BaseException, message: str, record: Record, flow: Dataflow
) -> Violation | None:
    """The first element that failed the condition behind this error, if that tested any.

    Args:
        error: What was raised, with its frames still alive.
        message: The error as a sentence, which the details begin with.
        record: The run, which ends with the ops of the test.
        flow: The run's dataflow.
    """
    last = record.steps[-1] if record.steps and record.complete else None
    if last is None or not last.outputs or last.outputs[0].numel != 1:
        return None
    if (condition := next((x for x in conditions(error) if _is_part_of(last, x)), None)) is None:
        return None
    live = {value: x for x, value in flow.live() if flow.read(x) is value and _is_plain(x)}
    for step in record.steps[-_TEST_STEPS:]:
        if step.op == "cholesky_ex" and step.site == last.site:
            return _not_definite(step, live)
    found = next((x for x in _offenders(last, None, record, live) if x.where.any()), None)
    if found is None:
        return None
    value, position = found.test.operands[0], first_position(found.where)
    # The line that called torch's own check does not show which argument was tested.
    is_written_out = is_users(condition.frame.site.file)
    x = Operand(operand_names(found.test)[0] if is_written_out else "value", value, live[value])
    element, count = x.elements[position], int(found.where.sum())
    details = f"{message} {x} holds {element_text(element.item())}"
    details += f" at {shape_text(position)}" * bool(position)
    details += f" (the first of {count:,} such elements)" * (count > 1)
    # A NaN or inf has a tracker of its own.
    is_followed = bool(element.isfinite()) or value.step is None
    return VALUE_REFUSED(f"{details}.", Element(x, position) if is_followed else Suspect(x))


def _not_definite(factorising: Step, live: Mapping[Value, torch.Tensor]) -> Violation | None:
    """A distribution tests its covariance by the status of this op."""
    if (value := factorising.operands[0]) not in live:
        return None
    matrix = Operand(value.name or "value", value, live[value])
    return next(iter(is_positive_definite(matrix, upper=False)), None)


def _is_part_of(step: Step, condition: Condition) -> bool:
    """Inside torch's own code, a step has the line that called it."""
    frame, test = condition.frame, condition.test
    if not is_users(frame.site.file):
        caller = next((x.site for x in frame.outwards() if is_users(x.site.file)), None)
        return caller is None or (caller.file, caller.line) == (step.site.file, step.site.line)
    is_inside = test.lineno <= step.site.line <= (test.end_lineno or 0)
    return is_inside and step.site.file == frame.site.file


def _offenders(
    step: Step | None, outcome: bool | None, record: Record, live: Mapping[Value, torch.Tensor]
) -> Iterator[_Offenders]:
    """The elements for which this step gave `outcome`. None is for the test's one result."""
    if step is None or not step.operands:
        return
    makers, op = list(map(record.producer, step.operands)), step.op.rstrip("_")
    if _counts_flags(step):
        yield from _offenders(makers[0], _DECIDERS[op], record, live)
    elif op in ("bitwise_not", "logical_not"):
        yield from _offenders(makers[0], None if outcome is None else not outcome, record, live)
    elif op in RESHAPES | CASTS | _CONNECTIVES:
        for maker in makers:
            yield from _offenders(maker, outcome, record, live)
    elif op in _TESTS and (inner := makers[0]) and _counts_flags(inner):  # `isnan(x).sum() > 0`
        yield from _offenders(inner, None, record, live)
    elif op in _TESTS and (inner := makers[0]) and inner.op in _EXTREMES and outcome is None:
        x = live.get(inner.operands[0])
        if x is not None and len(inner.args) == 1 and not inner.kwargs:
            yield _Offenders(inner, x.isnan() | (x == _EXTREMES[inner.op](x)))
    elif op in _TESTS and all(x in live for x in step.operands):
        args, kwargs = mapped((step.args, step.kwargs), Value, live.__getitem__, objects=False)
        result = step.func(*args, **kwargs)
        if result.shape == step.operands[0].shape:
            yield _Offenders(
                step, torch.ones_like(result) if outcome is None else result == outcome
            )


def _counts_flags(step: Step) -> bool:
    return step.op in _DECIDERS and step.operands[0].dtype == torch.bool


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_complex())
    return is_dense and is_readable(tensor) and torch.func.debug_unwrap(tensor) is tensor
