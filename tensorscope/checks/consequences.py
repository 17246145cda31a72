"""Leaves out the findings that follow from another. Only the dataflow can show that one does."""

from collections.abc import Callable, Collection

import torch

from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.numerics.wording import ABSORBED, NONFINITE, NONFINITE_SOURCE
from tensorscope.checks.rules.placement import META_TENSOR
from tensorscope.checks.silent.detectors import meta_violation
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Record, Step, Value


def without_consequences(findings: list[Finding], record: Record) -> list[Finding]:
    """The findings, in their order, less those that another of them explains."""
    return _without_gradients_of_nans(_without_old_memory(findings, record), record)


def _without_old_memory(findings: list[Finding], record: Record) -> list[Finding]:
    """An op makes old memory of a meta weight, and any NaN or overflow in that is chance."""
    if all(found.check != META_TENSOR.code for found in findings):
        return findings
    starts = {step.index for step in record.steps if meta_violation(step)}
    meaningless = _reached(record, starts, lambda value: True)
    computed = (NONFINITE.code, ABSORBED.code, NONFINITE_GRADIENT.code)
    return [x for x in findings if not (x.check in computed and x.step in meaningless)]


def _without_gradients_of_nans(findings: list[Finding], record: Record) -> list[Finding]:
    """The backward of a step that met a NaN gives NaN, and whatever reads `.grad` then sees one."""
    nonfinite = [x for x in findings if x.check in (NONFINITE.code, NONFINITE_SOURCE.code)]
    if not nonfinite:
        return findings
    reads = {id(x) for x in nonfinite if _is_read_of_grad(x, record)}
    forward = [x for x in nonfinite if id(x) not in reads]
    starts = {x.step for x in forward if x.step is not None} | _source_readers(forward, record)
    met = _reached(record, starts, _may_be_nonfinite)

    def is_explained(found: Finding) -> bool:
        if found.check != NONFINITE_GRADIENT.code:
            return False
        # With no step it is in the loss function, which was given the output.
        return bool(forward) if found.step is None else found.step in met

    has_better = any(x.check == NONFINITE_GRADIENT.code for x in findings) or any(
        record.steps[index].op == "backward" for index in met
    )
    return [x for x in findings if not (is_explained(x) or (has_better and id(x) in reads))]


def _reached(record: Record, starts: Collection[int], carries: Callable[[Value], bool]) -> set[int]:
    """These steps, and those that read from them by way of values that carry the fault."""
    reached = {index for index in starts if index < len(record.steps)}

    def is_faulty(value: Value) -> bool:
        is_after = value.step in reached or (value.before and value.before.step in reached)
        return bool(is_after) and carries(value)

    for step in record.steps[min(reached, default=len(record.steps)) :]:
        if any(map(is_faulty, step.operands)):
            reached.add(step.index)
    return reached


def _source_readers(findings: list[Finding], record: Record) -> set[int]:
    """A bad tensor from outside has its finding at one reader, and may have others."""
    sources = {
        value
        for found in findings
        if found.check == NONFINITE_SOURCE.code and (step := _step_of(found, record))
        for value in step.operands
        if value.step is None and value.origin == found.cause.origin and _may_be_nonfinite(value)
    }
    return {step.index for step in record.steps if not sources.isdisjoint(step.operands)}


def _is_read_of_grad(found: Finding, record: Record) -> bool:
    step = _step_of(found, record)
    return step is not None and step.op == "grad" and step.func is not torch.autograd.grad


def _step_of(found: Finding, record: Record) -> Step | None:
    return None if found.step is None else record.steps[found.step]


def _may_be_nonfinite(value: Value) -> bool:
    return value.can_be_nan if value.stats is None else value.is_nonfinite
