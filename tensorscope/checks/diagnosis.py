"""Gathers the findings of one run from every kind of check."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorscope.checks.catalog import CHECKS
from tensorscope.checks.consequences import without_consequences
from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.guard import guarded
from tensorscope.checks.numerics.findings import numerical_findings
from tensorscope.checks.numerics.nonfinite_tracker import NonfiniteTracker
from tensorscope.checks.numerics.refused_nans import may_come_from_nan, with_nonfinite_cause
from tensorscope.checks.numerics.wording import NONFINITE, NONFINITE_SOURCE
from tensorscope.checks.silent.detectors import silent_findings
from tensorscope.checks.silent.evidence import Evidence
from tensorscope.errors import UsageError
from tensorscope.hooks.patterns import Selector
from tensorscope.record.findings import Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.notation import listed
from tensorscope.record.steps import Record
from tensorscope.replay.replayer import Replayer


@dataclass(frozen=True)
class Exemption:
    """Warnings that the user has switched off."""

    check: str  # a glob over codes
    where: Selector

    def __post_init__(self) -> None:
        codes = [code for code, check in CHECKS.items() if check.severity == "warning"]
        if not fnmatch.filter(codes, self.check):
            raise UsageError(
                f"No warning has the code {self.check!r}, and errors cannot be switched off. "
                f"The warnings are {listed(sorted(codes), most=20)}."
            )

    def covers(self, found: Finding) -> bool:
        if found.severity != "warning" or not fnmatch.fnmatchcase(found.check, self.check):
            return False
        where = self.where
        return where.matches("module", found.module) or where.matches(
            "op", f"{found.module}:{found.op}"
        )


@dataclass
class Diagnosis:
    """The findings of one run. Those that need its finished record are made on first use.

    That can add gaps to the record, so ask for the findings before reading those.
    """

    replayer: Replayer
    tracker: NonfiniteTracker
    exemptions: Sequence[Exemption]  # the scope's own list, so later ones apply too
    inspect: Callable[[Record], list[Finding]]  # by the rules of the model's format
    crash: list[Finding] = field(default_factory=list)
    observed: list[Finding] = field(default_factory=list)  # by expectations and probes
    gradients: Gradients | None = None
    evidence: Evidence = field(default_factory=Evidence)

    def findings(self) -> list[Finding]:
        """Errors first. Among those the crash comes first, and the rest in order of steps."""
        record = self.replayer.record
        rest = [*self._read_from_record, *self.evidence.findings(record, self.gradients)]
        rest += self.observed
        rest.sort(key=lambda found: -1 if found.step is None else found.step)
        gradients = self.gradients.findings if self.gradients else []
        crash, rest = self.crash, [*rest, *gradients]
        with guarded(record, "The check of `.grad`"):
            if all(found.check != NONFINITE_GRADIENT.code for found in gradients):
                rest += self.tracker.audit.findings(record)  # which cannot name the op
        with guarded(record, "The search for findings that explain others"):
            rest = without_consequences(rest, record)
            nonfinite = [x for x in rest if x.check in (NONFINITE.code, NONFINITE_SOURCE.code)]
            crash = [with_nonfinite_cause(found, nonfinite, record) for found in crash]
        shown = [x for x in (*crash, *rest) if not any(rule.covers(x) for rule in self.exemptions)]
        return sorted(shown, key=lambda found: found.severity != "error")

    def so_far(self) -> list[Finding]:
        """While the run is going on, only what needs no finished record."""
        return [*self.crash, *self.observed]

    @functools.cached_property
    def _read_from_record(self) -> list[Finding]:
        record = self.replayer.record
        suspicious = any(map(may_come_from_nan, self.crash))
        findings: list[Finding] = []
        with guarded(record, "The check for silent bugs"):
            findings += silent_findings(record, self.replayer.names)
        with guarded(record, "The NaN check"):
            findings += numerical_findings(self.tracker, self.replayer, suspicious)
        with guarded(record, "The check of the model's file"):
            findings += self.inspect(record)
        return findings
