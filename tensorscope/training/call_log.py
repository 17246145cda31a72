"""Logs each call of a loop as it runs, so that the iteration which fails can be replayed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tensorscope.checks.failed_backward.missing_graph import explain_missing_graph
from tensorscope.checks.failed_backward.stale_graphs import explain_stale_graph
from tensorscope.checks.guard import guarded
from tensorscope.checks.silent.graph_tracker import GraphTracker
from tensorscope.record.exceptions import exception_chain, message_of, traceback_entries
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Site
from tensorscope.replay.plain_arguments import plain_tensors
from tensorscope.torch_compat.internals import versions
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.frame_notes import FrameNotes
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.ops import Op
from tensorscope.training.detectors.detector import Loop
from tensorscope.training.detectors.single_calls import from_audit
from tensorscope.training.events import Audit, Backward, Call, Update
from tensorscope.training.incidents import Incident
from tensorscope.training.log_entries import LogEntry
from tensorscope.training.log_replay import ReplayPlan
from tensorscope.training.logged_graph import LoggedHistory
from tensorscope.training.replay_log import ReplayLog
from tensorscope.training.seeds import Seeds

_ANOMALY = "returned nan values in its"  # anomaly mode passes over the inf that a NaN comes from


class _Failed(NamedTuple):
    entry: LogEntry | None
    losses: Sequence[torch.Tensor] = ()  # if it was a backward pass


class CallLog:
    """Runs the loop's calls, each with an entry in the replay log.

    Attributes:
        is_on: False once there is nothing more to explain.
    """

    def __init__(self) -> None:
        self.is_on = True
        self._log = ReplayLog()
        self._running: FrameNotes[_Failed] = FrameNotes()  # for `crash` to find
        self._passes: dict[Backward, None] = {}  # those that hold an entry
        self._versions: list[int] = []  # of the inputs, before the latest call without gradients

    def run(
        self,
        target: Callable[..., Any],
        op: Op | None,
        arguments: Arguments,
        site: Site,
        trains: bool,
        run: Callable[[], Any],
    ) -> Any:
        """A module's call, which has no `op`, or any op between the calls."""
        if not self.is_on:
            return run()
        log, is_pass = self._log, target is torch.autograd.grad
        if op is None and not trains:
            self._versions = _versions_of(arguments)
        entry = log.begin(target, op, arguments, site, trains)
        try:
            result = run()
        except Exception:
            if not trains:
                entry = log.begin(target, op, arguments, site, whole=True)
            if entry is not None:
                log.end(entry, arguments, None)
            losses = main_tensors(arguments[0][0]) if is_pass else ()
            _pinned = self._running.pin(_Failed(entry, losses))
            raise
        if entry is not None:
            log.end(entry, arguments, result)
            if is_pass and not arguments[1].get("create_graph"):
                log.passed(entry)
        return result

    def run_backward(self, backward: Backward, seeds: Seeds, run: Callable[[], Any]) -> Any:
        """`seeds` has each unscaled loss, with its cotangent or None."""
        if not self.is_on:
            return run()
        if (entry := self._log.begin_backward(seeds, backward.site)) is not None:
            entry.loss = backward.reading
        try:
            result = run()
        except Exception:
            _pinned = self._running.pin(_Failed(entry, [loss for loss, _ in seeds]))
            raise
        if entry is not None:
            self._log.passed(entry)
            backward.held, self._passes[backward] = entry, None
        return result

    def hold(self, backward: Backward, seeds: Seeds) -> None:
        """Make a pass that has not run one that can be replayed, for as long as it lives."""
        if self.is_on and (entry := self._log.begin_backward(seeds, backward.site)) is not None:
            entry.loss, backward.held = backward.reading, entry

    def after_the_fact(self, call: Call, output: torch.Tensor) -> list[LogEntry | None]:
        """What to replay for the latest call, which had no gradients and gave a NaN or inf.

        A new entry has the call's own inputs. One from before it has the state that it began in.
        """
        entries = []
        if self._versions == _versions_of(call.arguments):
            entries.append(
                entry := self._log.begin(call.module, None, call.arguments, call.site, True)
            )
            if entry is not None:
                self._log.end(entry, call.arguments, None)
        if (source := self._log.preprocessing.source_of(output)) is not None:
            entries.append(source.entry)
        return entries or [None]

    def suspect(self, backward: Backward) -> LogEntry | None:
        """What to replay for this pass; None if it was not kept."""
        entry: LogEntry | None = backward.held
        return entry

    def plan(self, suspect: LogEntry, names: Names) -> ReplayPlan:
        return ReplayPlan(suspect, self._log.overwrites, names)

    def drop(self, backward: Backward) -> None:
        """The loop has cleared this pass's gradients, so it will never be replayed."""
        self._passes.pop(backward, None)
        backward.held = None

    def stepped(self, update: Update | None) -> None:
        """An iteration has been checked, and the update, if any, is about to write."""
        self._drop_passes()
        if update is not None and update.optimizer is not None and not update.skipped:
            self._log.updating(update.optimizer, update.site)
        self._log.stepped()

    def model_changes(self) -> None:
        self._log.release_models()

    def crash(
        self, error: Exception, loop: Loop, abandoned: Callable[[], Incident | None]
    ) -> Incident:
        """The incident of an exception that has ended the loop.

        The traceback has the entry, so an error that the loop catches is never held. An error from
        no call may be the loop's own answer to a NaN, which `abandoned` looks for.
        """
        for link in exception_chain(error, explicit=True):
            notes = [self._running.at(x.tb_frame) for x in traceback_entries(link)]
            if (failed := next(filter(None, reversed(notes)), None)) is not None:
                break
        if failed is None and (incident := abandoned()) is not None:
            return replace(incident, error=error)
        entry, found = (failed and failed.entry) or self._log.latest(), None
        with guarded(loop.record, "The search of the autograd graph"):
            if failed is not None and failed.entry is not None and failed.losses:
                history = LoggedHistory(self._log, loop.modules.names, link)
                found = explain_stale_graph(link, failed.losses, failed.entry.site, history)
            if found is None and loop.audit is not None:
                found = _cut_in(loop.audit, link)
        suspects = [entry] if entry else []
        kind = "gradient" if failed and failed.losses and _ANOMALY in message_of(link) else "error"
        return Incident(loop.iterations.number, kind, suspects, finding=found, error=error)

    def close(self) -> None:
        self._drop_passes()
        self._log.release()

    def _drop_passes(self) -> None:
        for backward in self._passes:
            backward.held = None
        self._passes.clear()


def _cut_in(audit: Audit, error: BaseException) -> Finding | None:
    """An audit has seen more than a replay can: `no_grad` blocks, `.item()` and `.numpy()`."""
    graph = next((x for x in audit.tracer.observers if isinstance(x, GraphTracker)), None)
    found = explain_missing_graph(error, audit.record, graph, audit.names) if graph else None
    return found and from_audit(found, audit)


def _versions_of(arguments: Arguments) -> list[int]:
    return versions(plain_tensors(arguments) or ())
