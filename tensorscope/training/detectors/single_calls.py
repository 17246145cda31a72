"""Gives a watch the warnings that a trace has, from each audit."""

import re
from dataclasses import replace

from tensorscope.checks.catalog import CHECKS
from tensorscope.checks.silent.detectors import silent_findings
from tensorscope.checks.silent.producers import line_of
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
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
            by_line.setdefault((found.check, line_of(found.site)), []).append(found)
        for (_, key), (found, *others) in by_line.items():
            also = f" The same happens in {counted(len(others), 'other module')}." * bool(others)
            found = replace(found, details=found.details + also)
            self.loop.findings.add(from_audit(found, audit), key)


def from_audit(found: Finding, audit: Audit) -> Finding:
    """The finding with the audit's iteration, and no numbers of steps that its user cannot see."""
    cause = replace(found.cause, text=_STEP_NUMBER.sub("", found.cause.text))
    return replace(found, step=None, cause=cause, iteration=audit.iteration)
