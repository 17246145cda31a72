"""The watch of a script, which reports to the terminal since its user has no `watch`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorscope.cli.console import say
from tensorscope.errors import LoadError
from tensorscope.loading.sources import Loaded
from tensorscope.record.commands import report_command
from tensorscope.record.file.container import require_writable
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, listed
from tensorscope.session.saved_job import SavedJob
from tensorscope.session.setup import Setup
from tensorscope.session.watching import WatchSession
from tensorscope.tracing.source import place
from tensorscope.training.distributed.merged_findings import fault_of
from tensorscope.training.distributed.ranks import ranks_text
from tensorscope.training.incidents import Incident
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.verdict import severity_counts, verdict_of

_Row = tuple[Finding, Sequence[int]]  # with the ranks that had it


class ScriptWatch(WatchSession):
    """Prints each finding as it is established, and sums them up once the script has ended."""

    def __init__(self, name: str, out: Path, stop: bool, keep_batch: bool) -> None:
        setup = Setup(Loaded(lambda: None, name))
        super().__init__(setup, out.absolute(), stop, keep_batch, lambda x: FindingList(x).text())
        self._out, self._folder = out, out.absolute()  # as typed, and wherever the script goes
        self._is_new_folder = not os.path.lexists(out)
        self._told, self._ran_to_the_end = 0, False
        require_writable(next(filter(os.path.lexists, [out, *out.absolute().parents])))

    def conclude(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            super().conclude(None)
        elif isinstance(error, SystemExit) and error.__context__ is not None:
            super().conclude(error.__context__)  # Hydra prints it, and exits in its handler
            if self.failed:
                self.warn(self.failure)
        else:
            super().conclude(error)

    def prepare_directory(self) -> None:
        """It is made only when there is something to save, so a healthy run leaves nothing."""

    def report(self, incident: Incident) -> None:
        # An error from before any model ran, such as a typing mistake, is left to Python.
        if incident.suspects or self.watcher.modules.calls or self.job.world_size > 1:
            super().report(incident)

    def on_finding(self, found: Finding) -> None:
        """Of the ranks that have a fault, the first to find it prints it."""
        job, self._told = self.job, self._told + 1
        if job.agree(f"told/{fault_of(found)}", str(job.rank)) == str(job.rank):
            where = f"On rank {job.rank}: " * (job.world_size > 1)
            self.warn(where + FindingList([found], [self._told]).text())

    def trace_location(self) -> str:
        return "" if self.path is None else f" Its trace is saved: {self._command(self.path)}"

    def warn(self, message: str) -> None:
        sys.stderr.write(f"Tensorscope: {message}\n")

    def report_unchecked(self) -> None:
        self._ran_to_the_end = True

    def sum_up(self) -> None:
        """The closing lines. In a job they are rank 0's, and cover the files that it can see."""
        saved = self.findings_file and self.findings_file.path
        if self._is_new_folder and self.job.world_size == 1:
            with suppress(OSError):  # it is empty if a finding has been withdrawn
                self._folder.rmdir()
        if self.job.rank or not (self._ran_to_the_end or saved):
            return
        for gap in (x for x in self.gaps if x.text not in self.events):
            say(gap.text)
        verdict = verdict_of([], self.gaps, "")
        caveat = "" if verdict.is_complete else f" The run was {verdict.text}."
        if not (rows := self._rows()):
            if not self.failed:
                say(self._all_clear() + caveat)
            return
        counts = listed(x.text for x in severity_counts([found for found, _ in rows]))
        faults = "; ".join(self._label(*row) for row in rows)
        file = self.path if self.failed else saved
        command = f" In full: {self._command(file)}" if file else ""
        say(f"{counts} in {self._iterations()}: {faults}.{caveat}{command}")

    def _rows(self) -> list[_Row]:
        if self.job.world_size > 1 and self.findings_file and self.findings_file.path:
            with suppress(LoadError):
                job = SavedJob(self._folder)
                if job.run.provenance.job == self.job.name:  # another may save here too
                    return [(row.finding, row.ranks) for row in job.findings]
        return [(found, [self.job.rank]) for found in self.findings()]

    def _all_clear(self) -> str:
        where = " on rank 0" * (self.job.world_size > 1)
        if self.watcher.loop.iterations.updates:
            return f"No failure in {self._iterations()}{where}, and no finding."
        if self.watcher.modules.calls:
            return f"No exception{where}. No optimizer stepped, so no gradient was checked."
        return "No module was called in the main thread of this process, so nothing was checked."

    def _iterations(self) -> str:
        if number := self.watcher.loop.iterations.number:
            return counted(number, "iteration")
        return counted(self.watcher.modules.calls, "call")

    def _label(self, found: Finding, ranks: Sequence[int]) -> str:
        line = f" at {place(found.site)}" if found.site.file else ""
        return found.check + line + f" on {ranks_text(ranks)}" * (self.job.world_size > 1)

    def _command(self, file: Path) -> str:
        shown = Path(self._out, "" if self.job.world_size > 1 else file.name)
        return report_command(shown)
