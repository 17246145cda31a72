"""The traces that the ranks of one job saved, as one."""

import pandas as pd

from tensorscope.api.trace import Trace
from tensorscope.session.saved_job import SavedJob
from tensorscope.views.reports.job import job_report
from tensorscope.views.reports.tree import Report
from tensorscope.views.tables.job_tables import differences_table, job_findings_table, ranks_table


class JobTrace(Trace):
    """What the latest job saved in a directory: the trace of the rank where its failure began, the
    other ranks beside it, and the findings of their watch. `ts.open` makes one.

    >>> ts.open("failures").ranks
    """

    def __init__(self, job: SavedJob) -> None:
        super().__init__(job.run)
        self._job = job

    @property
    def findings(self) -> pd.DataFrame:
        """A row per fault, with its `iteration` and the `ranks` that had it."""
        return job_findings_table(self._job)

    @property
    def rank(self) -> int | None:
        """The rank where the fault began: the earliest if several, None if no file shows it."""
        return next(iter(self._job.origins), None)

    @property
    def ranks(self) -> pd.DataFrame:
        """A row per rank. `fault` is "born" (it began there), "received", "clear" or "missing"."""
        return ranks_table(self._job)

    @property
    def differences(self) -> pd.DataFrame:
        """A row per module call or gradient in which some ranks are unlike the others."""
        return differences_table(self._job)

    @property
    def notes(self) -> list[str]:
        """Which rank the fault began on, and what could not be checked, seen or kept."""
        return [self._job.summary] * (self._job.world_size > 1) + super().notes

    def of_rank(self, rank: int) -> Trace:
        """Return the trace that one rank saved.

        >>> trace.of_rank(0).modules

        Args:
            rank: The rank's number in the job.

        Raises:
            UsageError: That rank left no file.
        """
        return Trace(self._job.run_of_rank(rank))

    def _report(self) -> Report:
        return job_report(self._job)
