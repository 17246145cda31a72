"""One watch from start to end: when it stops the loop, and what it keeps and tells."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from tensorscope.checks.guard import guarded
from tensorscope.errors import (
    HookError,
    NonFiniteError,
    SaveError,
    TensorscopeWarning,
    UsageError,
    warn,
)
from tensorscope.record.exceptions import add_note
from tensorscope.record.file.container import require_writable, unused_path
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, listed
from tensorscope.record.steps import Gap, Record
from tensorscope.session.findings_file import FindingsFile, without_steps
from tensorscope.session.run import Run
from tensorscope.session.saving import save_run
from tensorscope.session.setup import Setup
from tensorscope.session.watch_replay import replay_iteration
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.failure import hide_tracer_frames
from tensorscope.tracing.tracer import active_tracer
from tensorscope.training.distributed.job import Job
from tensorscope.training.findings import LoopFindings
from tensorscope.training.incidents import Incident
from tensorscope.training.metrics import FAILURE_CODES, MAX_BAD_LOSSES
from tensorscope.training.watcher import Watcher

Status = Literal["running", "finished", "failed", "interrupted"]

_FEWEST_UPDATES = 3  # most faults are findings only once they have lasted so long
_UNDER_COMPILE = " What a function does under torch.compile cannot be seen."


class WatchSession:
    """Watches a loop from `start` until `undo` closes.

    Attributes:
        run: The iteration that failed or, until one does, the first to break an expectation.
        path: Where that was saved, if it was.
        events: What it has told its user, in order.
        gaps: What it has not checked.
        failure: The message about the failed iteration, with its first finding.
        status: How the loop has ended. It changes only once all else is final.
        expects_model: If not, the loop may train any modules in place of the setup's.
    """

    def __init__(
        self,
        setup: Setup,
        directory: Path | None,
        stop: bool,
        keep_batch: bool,
        describe: Callable[[Sequence[Finding]], str],
        on_run: Callable[[Run], None] = lambda run: None,
    ) -> None:
        """`describe` words findings for a message, and `on_run` is given each run that is kept."""
        self.setup, self.undo = setup, UndoStack()
        self.job = Job(directory, stop)
        self._findings = LoopFindings(setup.exemptions)
        self.watcher = Watcher(
            setup.loaded.root, setup.hooks, self.job, self._findings, self.report, self._tell_new
        )
        self.run: Run | None = None
        self.path: Path | None = None
        self.findings_file = FindingsFile(directory, self.job) if directory else None
        self.events: list[str] = []
        self.gaps = self.watcher.loop.record.gaps
        self.failed_at: int | None = None
        self.failure = ""
        self.has_started = self.has_ended = False
        self.status: Status = "running"
        self.expects_model = True
        self._directory, self._stop, self._keep_batch = directory, stop, keep_batch
        self._describe, self._on_run = describe, on_run

    @property
    def failed(self) -> bool:
        return self.failed_at is not None

    @property
    def is_of_model(self) -> bool:
        """Whether the loop is taken to be that of the setup's model."""
        modules = self.watcher.modules
        return self.expects_model or modules.root_ran or modules.root_trained

    @property
    def name(self) -> str:
        """The model's, or else those of the variables whose modules the loop has called."""
        if self.is_of_model:
            return self.setup.loaded.name
        return listed(self.watcher.modules.others, most=3) or "Cell"

    def start(self, follow: Callable[[UndoStack], None] = lambda undo: None) -> None:
        """What `follow` puts on its stack runs last, when the watch has its result."""
        if self.has_started:
            raise UsageError("A watch can be entered once. Call scope.watch() again.")
        if active_tracer() is not None:
            raise UsageError("A watch cannot start inside a trace, which already sees every op.")
        self.prepare_directory()
        self.has_started = True
        afterwards = UndoStack()
        self.undo.callback(afterwards.close)
        self.undo.callback(self._settle_status)
        self.undo.callback(self._close)
        follow(afterwards)
        self.undo.callback_once(lambda: self.conclude(self.undo.error))
        self.watcher.start(self.undo)

    def findings(self) -> list[Finding]:
        """One for each fault so far, root causes first."""
        return self._findings.rows()

    def checks(self) -> dict[str, bool]:
        """For each code of a watch, whether its check has had something to look at."""
        codes = [*FAILURE_CODES, *(check.code for check in self.watcher.detectors.checks)]
        loop, needed = self.watcher.loop, self.watcher.detectors.min_updates
        updates = loop.iterations.updates
        checked = {x for x in codes if x in loop.checked and updates >= needed.get(x, 0)}
        checked.update(found.check for found in self.findings())
        return {code: code in checked for code in codes}

    def updates_needed(self) -> dict[str, int]:
        """For each check that had something to look at, but for too few updates, how many."""
        needed, checked = self.watcher.detectors.min_updates, self.watcher.loop.checked
        return {
            x: needed[x] for x, has_run in self.checks().items() if x in checked and not has_run
        }

    def on_finding(self, found: Finding) -> None:
        """A fault has been established while the loop goes on."""
        self.warn(self._describe([found]).removeprefix("1. "))

    def conclude(self, error: BaseException | None) -> None:
        """Report how the loop has ended. Torch is as it was by now."""
        if error is None:
            self._finish()
            self._report_abandoned(has_raised=False)
            self._finish_detectors()
            self._check_updates()
            self.report_unchecked()
            self._check_length()
        elif isinstance(error, HookError):
            self.gaps.append(Gap("stopped", "A callback failed, which ended the loop."))
        elif isinstance(error, TensorscopeWarning):
            self.gaps.append(
                Gap("stopped", "A filter made an error of a warning, which ended the loop.")
            )
        elif isinstance(error, Exception):
            self.report(self.watcher.crash(error))
        else:
            if isinstance(error, SystemExit):
                self._report_abandoned(has_raised=bool(error.code))
            self.watcher.finish_detectors()

    def report(self, incident: Incident) -> None:
        """Keep and tell what has gone wrong, and stop the loop if that is due."""
        stopping, subject = self.watcher.stopping, f"Iteration {incident.iteration}"
        if incident.kind == "expectation":
            if not self.failed:
                message = f"{subject} broke an expectation. {incident.text}"
                is_first = self.run is None and bool(incident.suspects)
                self._tell(message + self._keep(incident) if is_first else message)
            return
        if incident.kind == "inference":
            self._report_inference(incident)
            return
        error, is_first = incident.error, not self.failed
        stops = self._stop and error is None and not incident.is_abandoned
        if stops and not is_first and not stopping.is_due:  # the loop caught one and went on
            self.failure = f"{subject} failed too. {incident.text}"
        if stops:
            stopping.arrive()
        if is_first:
            self._fail(incident)
        if stops and stopping.stops_here():
            raise NonFiniteError(self.failure)
        if error is not None and (is_first or stopping.is_due):
            add_note(error, f"\nTensorscope: {self.failure}")
        elif is_first and not stops:
            self.warn(self.failure)

    def prepare_directory(self) -> None:
        if self._directory is not None:
            require_writable(self._directory)

    def trace_location(self) -> str:
        """A sentence that says where the trace is."""
        return f" Its trace is watch.trace{f', saved as {self.path}' if self.path else ''}."

    def warn(self, message: str) -> None:
        warn(message)

    def report_unchecked(self) -> None:
        loaded, watcher = self.setup.loaded, self.watcher
        modules = watcher.modules
        is_called = modules.root_ran or modules.root_trained
        if self.expects_model and loaded.root is not None and not is_called:
            advice = " It is a copy of your model: train scope.model." if loaded.is_copy else ""
            text = f"scope.model was never called in this watch.{advice or _UNDER_COMPILE}"
            self._tell(text, Gap("uncalled", text))
            return
        if not (
            watcher.loop.iterations.updates or any(x.kind == "no-gradients" for x in self.gaps)
        ):
            text = (
                f"No optimizer stepped in this watch, so no gradient was checked.{_UNDER_COMPILE}"
            )
            gap = Gap("no-gradients", text)
            self.gaps.append(gap) if self.findings() else self._tell(text, gap)
        for hook in self.setup.hooks if self.is_of_model else ():
            if hook not in watcher.hooks.fired:
                reason = hook.target.why_silent(Record(), watcher.hooks.taps)
                if modules.compiled_ran:
                    reason = "did not fire. A watch does not reach inside compiled code."
                elif modules.root_trained and not modules.root_ran:
                    reason = f"did not fire, as no call of scope.model was seen.{_UNDER_COMPILE}"
                text = f"The hook {str(hook.target.selector)!r} {reason}"
                self._tell(text, None if hook.expectation is None else Gap("skipped", text))

    def _finish(self) -> None:
        if self._stop:
            self.watcher.stopping.finish()
        self.watcher.finish()
        if self.watcher.stopping.is_due:  # the process group has gone, and the flag with it
            raise NonFiniteError(self.failure)

    def _report_abandoned(self, has_raised: bool) -> None:
        if not self.failed and (incident := self.watcher.abandoned(has_raised)) is not None:
            self.report(incident)

    def _finish_detectors(self) -> None:
        self.watcher.finish_detectors()
        self._tell_new()

    def _check_updates(self) -> None:
        """A loop can end with no failure and yet have learned nothing."""
        metrics, updates = self.watcher.metrics, self.watcher.loop.iterations.updates
        if self.failed:
            return
        if updates and metrics.skipped == updates:
            who = metrics.skipped_by.replace("the", "The")
            text = f"{who} skipped every step, so no gradient was finite or was applied."
            self._tell(text, Gap("no-gradients", text))
        elif metrics.bad_losses >= MAX_BAD_LOSSES:
            text = (
                f"The loop skipped its last {metrics.bad_losses:,} iterations, whose losses were "
                "NaN or inf. To have one explained, let it reach the optimizer's step."
            )
            self._tell(text, Gap("skipped", text))

    def _check_length(self) -> None:
        updates = self.watcher.loop.iterations.updates
        is_moot = self.failed or any(x.kind in ("uncalled", "no-gradients") for x in self.gaps)
        if 0 < updates < _FEWEST_UPDATES and not is_moot:
            text = (
                f"The loop made only {counted(updates, 'update')}. Most checks of why a model "
                f"does not learn need {_FEWEST_UPDATES}."
            )
            self.gaps.append(Gap("short", text))

    def _report_inference(self, incident: Incident) -> None:
        """An inf may be a mask, so the replay decides whether there is a fault."""
        with guarded(self.watcher.loop.record, "The replay of a call without gradients"):
            run = replay_iteration(self.setup, self.watcher, incident, self._keep_batch)
            for found in [x for x in run.findings() if x.check.startswith("nonfinite")][:1]:
                found = replace(found, iteration=incident.iteration)
                self._findings.add(found, (found.site, found.site.own))
                if self.run is None:
                    self._adopt(run, incident)

    def _tell_new(self) -> None:
        if self._findings.untold:
            untold = self._findings.take_untold()
            self._save_findings()
            for found in untold:
                self.on_finding(found)

    def _save_findings(self) -> None:
        findings, iterations = (
            self._findings.rows_of_the_loop(),
            self.watcher.loop.iterations.number,
        )
        try:
            if self.findings_file:
                self.findings_file.save(self.name, findings, self.gaps, iterations, self.has_ended)
        except SaveError as error:
            self.findings_file = None
            self.warn(str(error))

    def _close(self) -> None:
        error, self.has_ended = self.undo.error, True
        self.watcher.close()
        self.job.leave()
        if error is not None:
            hide_tracer_frames(error)
            is_exit = isinstance(error, SystemExit) and not error.code
            if not (isinstance(error, Exception) or is_exit):
                self.gaps.append(Gap("interrupted", f"A {type(error).__name__} ended the loop."))
        self._save_findings()

    def _settle_status(self) -> None:
        if any(gap.kind == "interrupted" for gap in self.gaps):
            self.status = "interrupted"
        elif self.failed or isinstance(self.undo.error, Exception):
            self.status = "failed"
        else:
            self.status = "finished"

    def _fail(self, incident: Incident) -> None:
        self.failed_at, job = incident.iteration, self.job
        self.watcher.finish_detectors()
        where = f" on rank {job.rank}" * (job.world_size > 1)
        what = incident.text or f"It raised {type(incident.error).__name__}."
        with job.saving():
            message = f"Iteration {incident.iteration} failed{where}. {what}{self._keep(incident)}"
        self.watcher.stop_explaining()
        self.events.append(message)
        found = self._describe(self.run.findings()[:1]) if self.run else ""
        self.failure = "\n\n".join(filter(None, [message, found]))

    def _keep(self, incident: Incident) -> str:
        """Make the run and save it. Return a sentence that says where it is."""
        try:
            run = replay_iteration(self.setup, self.watcher, incident, self._keep_batch)
        except Exception as bug:  # it must not hide the loop's own failure
            text = f"Tensorscope failed while tracing iteration {incident.iteration}: {bug!r}"
            self.gaps.append(Gap("crashed", text))
            return f" {text}"
        if self.failed:
            with no_torch_function(), unobserved():
                earlier = self.watcher.detectors.send("explain", incident)
            diagnosis = run.diagnosis
            (diagnosis.crash if run.replayer else diagnosis.observed)[:0] = earlier
        self._findings.set_failure(run.findings(), incident.iteration)
        return self._adopt(run, incident)

    def _adopt(self, run: Run, incident: Incident) -> str:
        self.run, run.name = run, f"{self.name}, iteration {incident.iteration}"
        self._on_run(run)
        self.path, stem = None, f"iteration-{incident.iteration}-rank-{run.provenance.rank}"
        try:
            if self._directory is not None:
                earlier = list(map(without_steps, self._findings.rows_of_the_loop()))
                self.path = save_run(
                    run, unused_path(self._directory, stem), (), earlier, self.gaps
                )
        except SaveError as error:
            return f"{self.trace_location()} {error}"
        return self.trace_location()

    def _tell(self, message: str, gap: Gap | None = None) -> None:
        self.events.append(message)
        self.gaps += [gap] if gap else []
        self.warn(message)
