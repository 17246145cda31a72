"""Gives a watch the warnings that a trace has, from each audit."""

import re
from dataclasses import replace

from tensorscope.checks.catalog import CHECKS
from tensorscope.checks.silent.detectors import DOUBLE_ACTIVATION, silent_findings
from tensorscope.checks.silent.producers import line_of
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.record.steps import Record
from tensorscope.training.detectors.detector import Detector
from tensorscope.training.events import Audit

_STEP_NUMBER = re.compile(r"\bstep [\d,]*\d,? ")
_CODES = ("outer-broadcast", "probabilities-as-logits", "dropout-in-eval", "causal-mask-misaligned")


class SingleCalls(Detector):
    """One finding for each line, in however many modules it runs."""

    checks = tuple(CHECKS[code] for code in _CODES)

    def audited(self, audit: Audit) -> None:
        if audit.record.steps:
            self.loop.checked.update(_CODES)
        by_line: dict[tuple[str, object], list[Finding]] = {}
        for found in silent_findings(audit.record, audit.names):
            by_line.setdefault((found.check, _key(found, audit.record)), []).append(found)
        for (_, key), (found, *others) in by_line.items():
            count = len({x.module for x in others} - {found.module})
            also = f" The same happens in {counted(count, 'other module')}." * bool(count)
            found = replace(found, details=found.details + also)
            self.loop.findings.add(from_audit(found, audit), key)


def _key(found: Finding, record: Record) -> object:
    """One softmax too many is one fault, however many losses take its result."""
    if found.check != DOUBLE_ACTIVATION.code or found.cause.step is None:
        return line_of(found.site)
    maker = record.steps[found.cause.step]
    return maker.module if maker.call and maker.call.builtin else line_of(maker.site)[:2]


def from_audit(found: Finding, audit: Audit) -> Finding:
    """The finding with the audit's iteration, and no numbers of steps that its user cannot see."""
    cause = replace(found.cause, text=_STEP_NUMBER.sub("", found.cause.text))
    return replace(found, step=None, cause=cause, iteration=audit.iteration)
