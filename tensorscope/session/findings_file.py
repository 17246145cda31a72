"""The file in which a watch keeps its findings, so that they outlast the process."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorscope.record.file.container import unused_path
from tensorscope.record.file.contents import Contents, Provenance
from tensorscope.record.file.directory import has_findings_of
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Gap, Record
from tensorscope.session.run import Run
from tensorscope.session.saving import save_run
from tensorscope.training.distributed.job import Job

_UNFINISHED = Gap("interrupted", "The watch had not ended when this was saved.")


class FindingsFile:
    """One file for each rank, written anew at each finding, since a job may be killed.

    Attributes:
        path: None until there has been something to save.
    """

    def __init__(self, directory: Path, job: Job) -> None:
        self.path: Path | None = None
        self._directory, self._job = directory, job

    def save(
        self,
        name: str,
        findings: Sequence[Finding],
        gaps: Sequence[Gap],
        iterations: int,
        has_ended: bool,
    ) -> None:
        """A rank with no finding saves only if another has, so as not to count as missing."""
        job = self._job
        is_asked = has_ended and job.has_joined and self.path is None
        if not (findings or (is_asked and has_findings_of(self._directory, job.name))):
            if self.path is not None:  # the loop has gone on to show that it was no fault
                self.path.unlink(missing_ok=True)
                self.path = None
            return
        record = Record(gaps=[*gaps] if has_ended else [*gaps, _UNFINISHED])
        place = job.rank, job.world_size, iterations, job.name, time.time()
        contents = Contents(
            *(name, record, list(map(without_steps, findings)), None, (), (), 0, None),
            Provenance(*place, findings_only=True),
        )
        path = self.path or unused_path(self._directory, f"findings-rank-{job.rank}")
        self.path = save_run(Run.saved(contents, ""), path, ())


def without_steps(found: Finding) -> Finding:
    """For a record other than the one that it was found in, where its step numbers mean nothing."""
    chain = tuple(replace(link, step=None) for link in found.cause.chain)
    return replace(found, step=None, cause=replace(found.cause, step=None, chain=chain))
