"""Gives a violation its place and its diagram, which makes it a finding."""

from collections.abc import Sequence
from dataclasses import replace

from tensorscope.checks.catalog import Violation
from tensorscope.checks.operands import Device, Dtype, Operand, Size, Suspect
from tensorscope.record.findings import Cause, Finding, Sketch
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Step

_MAX_SKETCHES = 6
_NO_CAUSE = Cause()


def finding(
    violation: Violation, operands: Sequence[Operand] = (), cause: Cause = _NO_CAUSE
) -> Finding:
    """Make a violation a finding, which has no step yet.

    Args:
        violation: What was broken. The diagram shows its suspects.
        operands: For the diagram, if there are no suspects.
        cause: Its hint displaces the rule's, which could only treat the symptom.
    """
    check, suspects = violation.check, violation.suspects
    shown = dict.fromkeys([suspect.operand for suspect in suspects] or operands)
    return Finding(
        check.severity,
        check.code,
        check.description,
        violation.details,
        hint=cause.hint or violation.hint,
        operands=tuple(_sketch(operand, suspects) for operand in list(shown)[:_MAX_SKETCHES]),
        cause=cause,
    )


def at_step(found: Finding, step: Step) -> Finding:
    """The finding with this step's number, op, module and line."""
    return replace(found, step=step.index, op=step.op, module=step.module, site=step.site)


def _sketch(operand: Operand, suspects: Sequence[Suspect]) -> Sketch:
    marked: set[int | str] = set()
    for suspect in suspects:
        if suspect.operand is operand:
            if isinstance(suspect, Size) and operand.ndim:
                marked.add(suspect.axis % operand.ndim)
            elif isinstance(suspect, Dtype | Device):
                marked.add("dtype" if isinstance(suspect, Dtype) else "device")
    shape = None if operand.value.shape is None else operand.shape
    dtype, device = dtype_text(operand.dtype), str(operand.device)
    return Sketch(operand.name, shape, dtype, device, frozenset(marked))
