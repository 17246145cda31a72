"""Sets one traced run up, and takes it down whatever happens."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from tensorscope.checks.crashes.explain import explain
from tensorscope.checks.diagnosis import Diagnosis
from tensorscope.checks.expectations import Inspector
from tensorscope.checks.failed_backward.traced import explain_traced_backward
from tensorscope.checks.gradients import BACKWARD_ERROR
from tensorscope.checks.guard import guarded
from tensorscope.checks.numerics.nonfinite_tracker import NonfiniteTracker
from tensorscope.checks.own_backward import in_custom_backward
from tensorscope.checks.recomputation import raising_difference, silent_differences
from tensorscope.checks.silent.evidence import Evidence
from tensorscope.errors import Refused, UsageError, warn
from tensorscope.hooks.edits import Edits
from tensorscope.hooks.kept import Budget, KeptTensors
from tensorscope.hooks.runner import HookRunner
from tensorscope.record.notation import bytes_text, counted
from tensorscope.record.steps import NOWHERE, Gap, GapKind
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.tape import Tape
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat import offloading
from tensorscope.torch_compat.undo import ExitThrough, UndoStack
from tensorscope.tracing.checkpoints import Recomputation, collect_recomputations
from tensorscope.tracing.cuda_observer import CudaObserver
from tensorscope.tracing.failure import hide_tracer_frames, read_failure, release_frames
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer, OutputCatcher, Stopped
from tensorscope.tracing.other_threads import note_other_threads
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.tracer import EXPORTED, Tracer


class Recording:
    """A context manager that yields the run of its body."""

    def __init__(
        self,
        setup: Setup,
        observers: Sequence[Observer] = (),
        has_body: bool = False,
        expects_model: bool = True,
    ) -> None:
        """`has_body` is for use in a `with` statement, as opposed to `call`."""
        self._setup = setup
        self._expects_model = expects_model
        self.caller, self.undo = NOWHERE, UndoStack()
        self._budget = Budget(setup.budget)
        edits, tensors, names = (
            Edits(self._budget),
            KeptTensors(self._budget),
            Names(setup.loaded.root),
        )
        self.edits, tracker = edits, NonfiniteTracker(stats=setup.stats)
        self._inspector = Inspector(tracker)
        self.hooks = HookRunner(setup.hooks, tensors, edits, self._inspector.inspect, has_body)
        self._tape = Tape(edits, has_body)
        self._outputs = OutputCatcher()
        self._recomputations: list[Recomputation] = []  # in the user's own backward passes
        evidence = Evidence()
        everyone = [
            self._tape,
            CudaObserver(),
            tracker,
            evidence.graph,
            *([evidence.norms] if setup.stats else ()),
            self.hooks,
            *observers,
            self._outputs,
        ]
        self.tracer = Tracer(names, Meter() if setup.stats else None, everyone, setup.sites)
        replayer = Replayer(self.tracer.record, self._tape, names)
        self.diagnosis = Diagnosis(replayer, tracker, setup.exemptions, setup.loaded.inspected)
        self.diagnosis.evidence = evidence
        record = self.tracer.record
        if note := setup.input_note:
            record.add_gap(note) if isinstance(note, Gap) else record.note(note)
        self.run = Run(setup.loaded.name, record, tensors, self.diagnosis, replayer, self.hooks)
        self.run.setup = setup

    def call(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        """Trace one call, and keep the model's exception, without its variables, in the trace."""
        self.attempt(model, args, kwargs)
        if self.run.error is not None:
            release_frames(self.run.error)
        return self.run

    def attempt(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        try:
            with self:
                self.tracer.run(model, args, kwargs)
        except Exception as error:
            if error is not self.run.error:
                raise

    def start(self, frame: FrameType) -> None:
        """Begin tracing what `frame` goes on to run, until `undo` closes."""
        if self.caller is not NOWHERE:
            raise UsageError("A recording can be entered once. Call scope.record() again.")
        self.caller = users_site(frame)
        self.undo.callback_once(self._complain)
        self.undo.callback(self._finish)
        self.undo.callback_once(self._explain)
        self.undo.callback(self.hooks.close)
        self._recomputations = collect_recomputations(self.undo, self.tracer.record)
        note_other_threads(self.tracer, self.undo)
        self.tracer.start(self.undo, frame)

    def __enter__(self) -> Run:
        self.start(sys._getframe(1))
        return self.run

    __exit__ = ExitThrough(lambda self: self.undo)

    def _explain(self) -> None:
        error, record = self.undo.error, self.tracer.record
        if isinstance(error, Exception) and self.hooks.error is None:
            failure = read_failure(error, self.tracer, self.caller)
            self.diagnosis.crash = explain(failure, record, self.tracer.flow)
            with guarded(record, "The search for a custom backward"):
                if found := in_custom_backward(failure, record):
                    self.diagnosis.crash = [found]
            with guarded(record, "The check of recomputation"):
                if found := raising_difference(self._recomputations, BACKWARD_ERROR, error):
                    self.diagnosis.crash, self._recomputations = [found], []
            with guarded(record, "The search of the autograd graph"):
                graph = self.diagnosis.evidence.graph
                if found := explain_traced_backward(failure, self.tracer, graph):
                    self.diagnosis.crash = [found]
            with guarded(record, "The explanation by the model's file"):
                self.diagnosis.crash = self._setup.loaded.explained(self.diagnosis.crash, record)

    def _finish(self) -> None:
        error, record = self.undo.error, self.tracer.record
        self._tape.close(self.tracer.flow)
        self.tracer.flow.forget()
        self._setup.seen.update(self.hooks.taps, (call.path for call in record.calls))
        self.diagnosis.observed = list(self._inspector.findings)
        with guarded(record, "The check of recomputation"):
            if not self.edits.made:  # then they are bound to differ, and a note says so
                self.diagnosis.observed += silent_differences(self._recomputations)
        if error is not None:
            hide_tracer_frames(error)
            offloading.unload(x.target for x in self.tracer.names.modules.values())
        if isinstance(error, Stopped | Refused):
            record.add_gap(Gap("stopped", "The run was stopped before its end."))
        elif self.hooks.error is not None and error is not None:
            record.add_gap(Gap("stopped", "A callback failed, which ended the run."))
        elif not isinstance(error, Exception | None):
            record.add_gap(Gap("interrupted", f"A {type(error).__name__} ended the run."))
        if not self.run.finished:
            is_ours = self.hooks.error is not None or isinstance(error, Stopped | Refused)
            self.run.finish(self._outputs.take(), None if is_ours else error, error is None)

    def _complain(self) -> None:
        error, ours = self.undo.error, self.hooks.error
        if ours is not None and ours is not error and isinstance(error, Exception | None):
            raise ours  # the model caught it, or failed because of it
        if self._budget.refused:
            self._tell(
                f"{counted(self._budget.refused, 'tensor')} did not fit in the budget of "
                f"{bytes_text(self._budget.limit)}. Raise scope.budget, or hook less."
            )
        if error is None:
            self._tell_what_did_not_run()

    def _tell_what_did_not_run(self) -> None:
        record, loaded = self.tracer.record, self._setup.loaded
        if EXPORTED in record.gaps:  # the exporter calls modules in its own way
            return
        paths = {call.path for call in record.calls}
        if not (
            self.tracer.names.is_in_root(paths) if loaded.model is loaded.root else record.steps
        ):
            if self._expects_model and (loaded.model is loaded.root or not self._tape.segments):
                advice = " It is a copy of your model: call scope.model." if loaded.is_copy else ""
                self._tell(f"scope.model was never called in this run.{advice}", "uncalled")
            return
        for hook in self._setup.hooks:
            if hook not in self.hooks.fired:
                reason = hook.target.why_silent(record, self.hooks.taps)
                text = f"The hook {str(hook.target.selector)!r} {reason}"
                self._tell(text, None if hook.expectation is None else "skipped")
            elif hook.on == "grad" and hook not in self.hooks.awaiting:
                record.note(
                    f"The tensors of the hook {str(hook.target.selector)!r} do not require "
                    "gradients. trace.backward() replays the run with them."
                )

    def _tell(self, message: str, gap: GapKind | None = None) -> None:
        record = self.tracer.record
        record.add_gap(Gap(gap, message)) if gap else record.note(message)
        warn(message)
