"""The state of one run, live or saved. A `Trace` is the user's view of it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tensorscope.checks.diagnosis import Diagnosis
from tensorscope.checks.guard import guarded
from tensorscope.errors import ReplayError, UsageError
from tensorscope.graph.stored import parameters_of
from tensorscope.hooks.kept import KeptTensors
from tensorscope.hooks.runner import HookRunner
from tensorscope.record.file.contents import Contents, Provenance, Raised
from tensorscope.record.findings import Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.graph import Attachment
from tensorscope.record.steps import Record
from tensorscope.replay.late_statistics import complete_statistics
from tensorscope.replay.replayer import Replayer
from tensorscope.session.setup import Setup


@dataclass
class SavedDiagnosis:
    """The answers of a `Diagnosis`, without the model that gave them."""

    observed: list[Finding]
    gradients: Gradients | None
    crash: list[Finding] = field(default_factory=list)

    def findings(self) -> list[Finding]:
        return self.observed

    so_far = findings


@dataclass(eq=False)
class Run:
    """What one run recorded, how it ended, and the means to repeat it.

    Attributes:
        replayer: None if there is no model to run again, as for a file. `why_no_replay` says why.
        finished: Whether the run has ended, in any way.
        returned: Whether it ended with an output that is still held.
        contents: What a saved run was read from.
        remarks: What an experiment has added to a finding, by the finding's details.
        setup: The model and hooks that it ran with. None for a saved run.
    """

    name: str
    record: Record
    tensors: KeptTensors
    diagnosis: Diagnosis | SavedDiagnosis
    replayer: Replayer | None = None
    hooks: HookRunner | None = None
    why_no_replay: str = ""
    contents: Contents | None = None
    provenance: Provenance = field(default_factory=Provenance.here)
    finished: bool = False
    returned: bool = False
    output: Any = None
    error: BaseException | None = None
    traceback: TracebackType | None = None
    remarks: dict[str, str] = field(default_factory=dict)
    setup: Setup | None = None
    _has_all_statistics: bool = field(default=False, init=False)

    @classmethod
    def saved(cls, contents: Contents, why_no_replay: str) -> Self:
        diagnosis = SavedDiagnosis(list(contents.findings), contents.gradients)
        tensors = KeptTensors.restored(contents)
        run = cls(contents.name, contents.record, tensors, diagnosis, why_no_replay=why_no_replay)
        run.contents, run.provenance = contents, contents.provenance
        run.finish(None, contents.raised.stand_in() if contents.raised else None, returned=False)
        return run

    def finish(self, output: Any, error: BaseException | None, returned: bool) -> None:
        self.output, self.error, self.finished, self.returned = output, error, True, returned
        self.traceback = None if error is None else error.__traceback__

    def complete_statistics(self) -> None:
        """Before they are first read, as that may take a replay."""
        if self.finished and self.replayer is not None and not self._has_all_statistics:
            with guarded(self.record, "The replay for statistics"):
                complete_statistics(self.replayer)
            self._has_all_statistics = True

    def findings(self) -> list[Finding]:
        self.complete_statistics()
        found = self.diagnosis.findings() if self.finished else self.diagnosis.so_far()
        return list(map(self._with_remark, found))

    def add_remark(self, found: Finding, sentence: str) -> None:
        """Add a sentence to the details of one of its findings."""
        self.remarks[found.details] = sentence
        self.diagnosis.crash = list(map(self._with_remark, self.diagnosis.crash))

    def parameters(self, known: tuple[Attachment, ...] = ()) -> tuple[Attachment, ...]:
        """The model's parameters as a graph shows them. Those in `known` are not measured again."""
        if self.replayer is not None:
            return parameters_of(self.replayer.names, known)
        return tuple(self.contents.parameters if self.contents else ())

    def to_contents(self, known: tuple[Attachment, ...] = ()) -> Contents:
        """What a file of this run holds."""
        raised = self.contents.raised if self.contents else None
        if raised is None and self.error is not None:
            raised = Raised.of(self.error)
        findings, gradients, kept = self.findings(), self.diagnosis.gradients, self.tensors
        return Contents(
            *(self.name, self.record, findings, gradients, self.parameters(known)),
            *(kept.entries, kept.budget.limit, raised, self.provenance),
        )

    def tokenizer(self) -> Any:
        """The model's own, or None if it is not known."""
        return None if self.setup is None else self.setup.loaded.tokenizer()

    def require_replayer(self) -> Replayer:
        if self.replayer is None:
            raise ReplayError(
                f"{self.why_no_replay}, so nothing can be run again. The values that hooks kept "
                "are in trace.tensors."
            )
        return self.replayer

    def require_finished(self, member: str) -> None:
        if not self.finished:
            raise UsageError(f"trace.{member} is there once the run has ended.")

    def _with_remark(self, found: Finding) -> Finding:
        while sentence := self.remarks.get(found.details):
            found = replace(found, details=f"{found.details} {sentence}")
        return found


def opened_from(file: Path) -> str:
    """Why a run from this file cannot be replayed."""
    return f"This trace was opened from {file.name}, which holds no model"
