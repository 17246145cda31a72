"""A training loop under watch, as its user sees it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas as pd

from tensorscope.api import live
from tensorscope.api.trace import Trace
from tensorscope.record.paths import given_path
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.session.watching import WatchSession
from tensorscope.session.workspace import workspace
from tensorscope.torch_compat.undo import ExitThrough, UndoStack
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import PlainText
from tensorscope.views.reports.watch import WatchSummary, summary_of, watch_report, watch_verdict
from tensorscope.views.tables.findings_table import findings_table
from tensorscope.views.tables.watch_tables import history_of

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Watch:
    """A training loop under watch: why it does not learn, its numbers, and its first failure.

    >>> with scope.watch("failures") as watch:
    ...     train(model)
    """

    def __init__(
        self,
        setup: Setup,
        directory: str | os.PathLike[str] | None,
        stop: bool,
        keep_batch: bool,
        show: bool = True,
    ) -> None:
        folder = None if directory is None else given_path(directory, "out/").absolute()
        self._trace: Trace | None = None
        self._is_shown = show
        self._session = WatchSession(
            setup, folder, stop, keep_batch, lambda x: FindingList(x).text(), self._show
        )

    @property
    def findings(self) -> pd.DataFrame:
        """A row for each fault, root causes first: a trace's columns, and `iteration`."""
        summary = self._summary()
        return findings_table(summary.findings, watch_verdict(summary), iterations=True)

    @property
    def history(self) -> pd.DataFrame:
        """A row per iteration: the loss, the rate, the gradient's norm, and `layer/statistic`."""
        return history_of(self._session)

    @property
    def trace(self) -> Trace | None:
        """The iteration that failed or, until one does, the first to break an expectation."""
        return self._trace

    @property
    def path(self) -> Path | None:
        """Where the trace was saved, if it was."""
        return self._session.path

    def report(self) -> str:
        """The verdict, the findings in full, and which checks ran."""
        return PlainText(watch_report(self._summary(), with_checks=True).text())

    def assert_ok(self) -> None:
        """For tests: pass only if the watch has checked the loop and has found nothing.

        Raises:
            AssertionError: With the full report.
        """
        __tracebackhide__ = True
        watch_verdict(self._summary()).assert_good(self.report)

    def plot(self, statistic: str | None = None) -> "Figure":
        """A Plotly figure of the loss, and of one statistic for layers against iterations.

        Args:
            statistic: What follows the slash in a column of `history`, such as "grad_norm",
                "update_ratio" or "dead_share".

        >>> watch.plot("grad_norm")
        """
        from tensorscope.views.figures.watch_figure import watch_figure

        return watch_figure(self._summary(), statistic)

    def __enter__(self) -> Self:
        self._session.start(self._announce)
        return self

    __exit__ = ExitThrough(lambda self: self._session.undo)

    def __repr__(self) -> str:
        return watch_report(self._summary()).text()

    def _repr_html_(self) -> str:
        return watch_report(self._summary(), with_checks=True).html()

    def _announce(self, undo: UndoStack) -> None:
        workspace.announce(self)
        for follow in live.followers:
            follow(self._session, self._is_shown, undo)

    def _show(self, run: Run) -> None:
        self._trace = workspace.announce(Trace(run))

    def _summary(self) -> WatchSummary:
        return summary_of(self._session)


def watch_session_of(watch: Watch) -> WatchSession:
    """The engine's side of a watch."""
    return watch._session  # noqa: SLF001
