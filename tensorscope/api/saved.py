"""Traces in files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tensorscope.api.trace import Trace
from tensorscope.errors import ReplayError, UsageError
from tensorscope.hooks.kept import Tensors
from tensorscope.record.file.container import file_path
from tensorscope.record.file.contents import Contents, Raised
from tensorscope.record.file.reading import read
from tensorscope.record.findings import Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.graph import Attachment
from tensorscope.session.workspace import workspace


def open(path: str | os.PathLike[str]) -> Trace:
    """Open what `trace.save` wrote. It needs no model, and runs no code from the file.

    For a directory it gives the latest failure there, as a `JobTrace` with the ranks merged.

    >>> ts.open("failure.tscope").findings
    """
    file = file_path(path)
    if os.path.isdir(file):
        from tensorscope.api.job_trace import JobTrace

        trace: Trace = JobTrace(file)
    else:
        trace = SavedTrace(read(file), why_no_replay(file))
    workspace.trace = trace
    return trace


def why_no_replay(file: Path) -> str:
    return f"This trace was opened from {file.name}, which holds no model"


@dataclass(frozen=True)
class SavedDiagnosis:
    """The answers of a `Diagnosis`, without the model that gave them."""

    reason: str  # why there is no replay
    observed: list[Finding]
    gradients: Gradients | None

    def findings(self) -> list[Finding]:
        return self.observed

    @property
    def replayer(self) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise ReplayError(
            f"{self.reason}, so nothing can be run again. The values that hooks kept are in "
            "trace.tensors."
        )


class SavedTrace(Trace):
    """Whatever reads the record works as it did. Whatever needs a replay is refused."""

    def __init__(self, contents: Contents, reason: str) -> None:
        self._begin(contents.name, contents.record, Tensors._restored(contents))
        self._saved = SavedDiagnosis(reason, list(contents.findings), contents.gradients)
        self._diagnosis = self._saved  # type: ignore[assignment]
        self._contents, self._provenance = contents, contents.provenance
        self._finish(None, contents.raised.stand_in() if contents.raised else None, returned=False)

    @property
    def output(self) -> Any:
        if self._error is not None:
            raise self._error.with_traceback(None)
        raise UsageError(
            "A saved trace does not hold the output. To keep it in trace.tensors, hook the model "
            "itself before the run: scope.hook('')."
        )

    def backward(self, loss: object = None) -> NoReturn:
        self._saved.refuse()

    def _parameters(self) -> tuple[Attachment, ...]:
        return tuple(self._contents.parameters)

    def _raised(self) -> Raised | None:
        return self._contents.raised or super()._raised()
