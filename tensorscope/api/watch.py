"""A training loop under watch, as its user sees it."""

import os
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

import pandas as pd

from tensorscope.api.trace import Trace, run_of
from tensorscope.errors import HookError, NonFiniteError, SaveError, UsageError, warn
from tensorscope.loading.sources import Loaded
from tensorscope.record.file.container import require_writable, unused_path
from tensorscope.record.paths import given_path
from tensorscope.record.steps import Record
from tensorscope.session.setup import Setup
from tensorscope.session.watch_replay import retrace
from tensorscope.session.workspace import workspace
from tensorscope.torch_compat.patches import running
from tensorscope.tracing.failure import hide_tracer_frames
from tensorscope.training.distributed.job import Job
from tensorscope.training.incidents import Incident
from tensorscope.training.loop import Loop
from tensorscope.training.watcher import Watcher
from tensorscope.views.report import findings_text
from tensorscope.views.watch_summary import Summary, history_table, watch_html, watch_text

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Watch:
    """Statistics for each iteration of a training loop, and the first bad one in full.

    >>> with scope.watch("failures") as watch:
    ...     train(model)
    """

    def __init__(
        self, setup: Setup | None, directory: str | os.PathLike[str] | None, stop: bool
    ) -> None:
        """Without a setup, it watches whichever modules the loop calls."""
        self._setup = setup or Setup(Loaded(lambda: None, "training"))
        self._directory = None if directory is None else given_path(directory, "out/").absolute()
        self._stop = stop
        job = Job(self._directory)
        self._watcher = Watcher(self._setup.loaded.root, self._setup.hooks, job, self._report)
        self._undo: ExitStack | None = None
        self._trace: Trace | None = None
        self._path: Path | None = None
        self._failed, self._story = False, ""
        self._events: list[str] = []

    @property
    def history(self) -> pd.DataFrame:
        """A row per iteration: the loss, the gradient's norm, and `layer/statistic` columns."""
        history = self._watcher.metrics.history
        return history_table(list(history.columns), *history.table())

    @property
    def trace(self) -> Trace | None:
        """The iteration that failed or, until one does, the first to break an expectation."""
        return self._trace

    @property
    def path(self) -> Path | None:
        """Where the trace was saved, if it was."""
        return self._path

    def plot(self, statistic: str | None = None) -> "Figure":
        """A Plotly figure of the loss, and of one statistic for layers against iterations.

        >>> watch.plot("grad_norm")
        """
        from tensorscope.views.figures.watch_figure import watch_figure

        return watch_figure(self._summary(), statistic)

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise UsageError("A watch can be entered once. Call scope.watch() again.")
        if running.tracer is not None:
            raise UsageError("A watch cannot start inside a trace, which already sees every op.")
        self._prepare_directory()
        self._undo = ExitStack()
        self._undo.enter_context(Loop(self._watcher).seen())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._undo is not None:
            self._undo.close()
        try:
            if error is None:
                self._finish()
                self._tell_what_did_not_run()
            elif isinstance(error, Exception) and not isinstance(error, HookError):
                self._report(self._watcher.crash(error))
        finally:
            self._watcher.close()
            if error is not None:
                hide_tracer_frames(error)

    def __repr__(self) -> str:
        return watch_text(self._summary())

    def _repr_html_(self) -> str:
        return watch_html(self._summary())

    def _finish(self) -> None:
        job = self._watcher.job
        if self._stop:
            job.finish()
        self._watcher.finish()
        if job.last_iteration is not None:  # the ranks agreed on a step that never came
            job.stop()
            raise NonFiniteError(self._story)

    def _prepare_directory(self) -> None:
        if self._directory is not None:
            require_writable(self._directory)

    def _summary(self) -> Summary:
        metrics, trace = self._watcher.metrics, self._trace
        return Summary(
            *(
                self._setup.loaded.name,
                self.history,
                metrics.iteration,
                metrics.skipped,
                self._events,
            ),
            run_of(trace).provenance.iteration if trace and self._failed else None,
            run_of(trace).findings() if trace else [],
            trace.notes if trace else [],
        )

    def _report(self, incident: Incident) -> None:
        job, subject = self._watcher.job, f"Iteration {incident.iteration}"
        if incident.kind == "expectation":
            if not self._failed:
                message = f"{subject} broke an expectation. {incident.text}"
                is_first = self._trace is None and bool(incident.goals)
                self._tell(message + self._keep(incident) if is_first else message)
            return
        error, is_first = incident.error, not self._failed
        stops = self._stop and error is None
        if stops and not is_first and job.last_iteration is None:  # the loop caught one and went on
            self._story = f"{subject} failed too. {incident.text}"
        stops_now = stops and job.stops_at(incident.iteration)
        if is_first:
            self._fail(incident)
        if stops_now:
            job.stop()
            raise NonFiniteError(self._story)
        if error is not None and (is_first or job.last_iteration is not None):
            error.add_note(f"\nTensorscope: {self._story}")
        elif is_first and not stops:
            self._warn(self._story)

    def _fail(self, incident: Incident) -> None:
        self._failed, job = True, self._watcher.job
        where = f" on rank {job.rank}" * (job.world_size > 1)
        what = incident.text or f"It raised {type(incident.error).__name__}."
        with job.saving():
            message = f"Iteration {incident.iteration} failed{where}. {what}{self._keep(incident)}"
        self._watcher.is_logging = False
        self._events.append(message)
        found = findings_text(run_of(self._trace).findings()[:1]) if self._trace else []
        self._story = "\n\n".join([message, *found])

    def _keep(self, incident: Incident) -> str:
        """Make the trace and save it. Return a sentence that says where it is."""
        try:
            trace = self._trace = workspace.announce(
                Trace(retrace(self._setup, self._watcher, incident))
            )
        except Exception as bug:  # it must not stand in for the loop's own trouble
            return f" Tensorscope failed while tracing it: {bug!r}"
        self._path, stem = (
            None,
            f"iteration-{incident.iteration}-rank-{run_of(trace).provenance.rank}",
        )
        try:
            if self._directory is not None:
                self._path = trace.save(unused_path(self._directory, stem))
        except SaveError as error:
            return f"{self._whereabouts()} {error}"
        return self._whereabouts()

    def _whereabouts(self) -> str:
        return f" Its trace is watch.trace{f', saved as {self._path}' if self._path else ''}."

    def _tell_what_did_not_run(self) -> None:
        loaded, watcher = self._setup.loaded, self._watcher
        hidden = " What a function does under torch.compile cannot be seen."
        if loaded.root is not None and not watcher.modules.root_ran:
            advice = " It is a copy of your model: train scope.model." if loaded.is_copy else ""
            self._tell(f"scope.model was never called in this watch.{advice or hidden}")
            return
        if not watcher.metrics.steps:
            self._tell(f"No optimizer stepped in this watch, so no gradient was checked.{hidden}")
        for hook in self._setup.hooks:
            if hook not in watcher.hooks.fired:
                reason = hook.target.why_silent(Record(), watcher.hooks.taps)
                if watcher.modules.compiled_ran:
                    reason = "did not fire. A watch does not reach inside compiled code."
                self._tell(f"The hook {str(hook.target.selector)!r} {reason}")

    def _tell(self, message: str) -> None:
        self._events.append(message)
        self._warn(message)

    def _warn(self, message: str) -> None:
        warn(message)
