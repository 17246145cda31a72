"""Gives an error that a NaN or inf brought about that NaN's origin as its cause."""

from collections.abc import Sequence
from dataclasses import replace

from tensorscope.checks.crashes.value_checks import VALUE_REFUSED
from tensorscope.checks.lineage.wording import step_phrase
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Record

# A NaN can be why an op raises. It cannot be why shapes clash.
_CHECKS = ("unexplained", "loss-value-range", "sampling-weights", "linalg-not-finite")


def may_come_from_nan(crash: Finding) -> bool:
    """A check that refused a finite element has that element's cause already."""
    return crash.check in _CHECKS or (crash.check == VALUE_REFUSED.code and not crash.cause.text)


def with_nonfinite_cause(crash: Finding, nonfinite: Sequence[Finding], record: Record) -> Finding:
    """The finding of an error, with the cause of the one among these that reached it, if any."""
    if not may_come_from_nan(crash) or crash.cause.text:
        return crash
    steps = record.steps
    if crash.step is not None:
        read = set(steps[crash.step].sources)
    elif crash.check == VALUE_REFUSED.code:  # the last steps are its test
        read, pending = set(), [steps[-1]]
        for step in pending:  # grows as it goes
            new = set(step.sources) - read
            read |= new
            pending += [steps[x] for x in new if not any(y.can_be_nan for y in steps[x].outputs)]
    else:
        return crash
    for found in nonfinite:
        cause = found.cause
        if cause.chain and cause.chain[-1].step in read:
            if cause.step is not None:
                place = step_phrase(steps[cause.step], crash.step or len(steps))
                text = f"It was given a NaN or inf, which first appears at {place}."
                cause = replace(cause, text=text)
            return replace(crash, cause=cause)
    return crash
