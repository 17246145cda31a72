"""Sets one traced run up, and takes it down whatever happens."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType, TracebackType
from typing import Any

from tensorscope.api.trace import Trace
from tensorscope.checks.crashes.explain import explain
from tensorscope.checks.diagnosis import Diagnosis, Exemption
from tensorscope.checks.expectations import Inspector
from tensorscope.checks.numerics.nonfinite_tracker import NonfiniteTracker
from tensorscope.errors import UsageError, warn
from tensorscope.hooks.edits import Edits
from tensorscope.hooks.kept import DEFAULT_BUDGET, Budget, Tensors
from tensorscope.hooks.runner import Hook, HookRunner
from tensorscope.hooks.targets import Target
from tensorscope.loading.sources import Loaded
from tensorscope.record.notation import bytes_text, counted
from tensorscope.record.steps import NOWHERE
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.tape import Tape
from tensorscope.session.workspace import workspace
from tensorscope.tracing.cuda_memory import CudaMemoryObserver
from tensorscope.tracing.failure import hide_tracer_frames, read_failure, release_frames
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Arguments, Observer, OutputCatcher, Stopped
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.statistics import Meter
from tensorscope.tracing.tracer import Tracer


@dataclass
class Setup:
    """What a scope brings to each run."""

    loaded: Loaded
    stats: bool = True
    budget: int = DEFAULT_BUDGET
    hooks: list[Hook] = field(default_factory=list)
    exemptions: list[Exemption] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)  # modules and taps that earlier runs met

    def target(self, pattern: str | Sequence[str], exclude: str | Sequence[str] | None) -> Target:
        return Target(pattern, exclude, self.loaded.root, self.seen)

    def prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["Setup", Arguments]:
        """The setup for one call, and its arguments as the model takes them."""
        loaded = self.loaded.taking(kwargs)
        setup = self if loaded is self.loaded else replace(self, loaded=loaded)
        return setup, loaded.prepare((args, kwargs))


class Recording:
    """A context manager that yields the trace of its body."""

    def __init__(
        self,
        setup: Setup,
        observers: Sequence[Observer] = (),
        has_body: bool = False,
        expects_model: bool = True,
        announces: bool = True,
    ) -> None:
        """`has_body` is for use in a `with` statement, as opposed to `run`. Without `announces`,
        it is for the caller to make the trace the workspace's."""
        self._setup = setup
        self._expects_model, self._announces = expects_model, announces
        self._caller = NOWHERE
        self._budget = Budget(setup.budget)
        edits, tensors, names = Edits(self._budget), Tensors(self._budget), Names(setup.loaded.root)
        self.edits, tracker = edits, NonfiniteTracker()
        self._inspector = Inspector(tracker)
        self.hooks = HookRunner(setup.hooks, tensors, edits, self._inspector.inspect, has_body)
        self._tape = Tape(edits, has_body)
        self._outputs = OutputCatcher()
        watching = [tracker] if setup.stats else []
        everyone = [
            self._tape,
            CudaMemoryObserver(),
            *watching,
            self.hooks,
            *observers,
            self._outputs,
        ]
        self.tracer = Tracer(names, Meter() if setup.stats else None, everyone)
        replayer = Replayer(self.tracer.record, self._tape, names)
        self.diagnosis = Diagnosis(replayer, tracker, setup.exemptions, setup.loaded.inspected)
        self.trace = Trace(setup.loaded.name, self.diagnosis, self.hooks)

    def run(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Trace:
        """Trace one call, and keep the model's exception, without its variables, in the trace."""
        self.attempt(model, args, kwargs)
        if self.trace.error is not None:
            release_frames(self.trace.error)
        return self.trace

    def attempt(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        try:
            with self:
                self.tracer.run(model, args, kwargs)
        except Exception as error:
            if error is not self.trace.error:
                raise

    def foresee(self, error: Exception | None) -> None:
        """Show the error that is about to end a paused run."""
        self.trace._error = error

    def __enter__(self) -> Trace:
        if self._caller is not NOWHERE:
            raise UsageError("A recording can be entered once. Call scope.record() again.")
        frame: FrameType = sys._getframe(1)
        self._caller = users_site(frame)
        if self._announces:
            workspace.trace = self.trace
        try:
            self.tracer.start(frame)
        except BaseException:
            self.tracer.stop()
            raise
        return self.trace

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.tracer.stop()
        finally:
            self.hooks.close()
        self._tape.meter.fetch()
        record = self.tracer.record
        self._setup.seen.update(self.hooks.taps, (call.path for call in record.calls))
        self.diagnosis.observed += self._inspector.findings
        if isinstance(error, Exception) and self.hooks.error is None:
            failure = read_failure(error, self.tracer, self._caller)
            crash = explain(failure, record, self.tracer.flow)
            self.diagnosis.crash = self._setup.loaded.explained(crash, record)
        self.tracer.flow.forget()
        if error is not None:
            hide_tracer_frames(error)
        models_error = None if self.hooks.error else error
        if isinstance(error, Stopped):
            record.note("The run was stopped before its end.")
            models_error = None
        self.trace._finish(self._outputs.take(), models_error, returned=error is None)
        if self.hooks.error not in (None, error) and isinstance(error, Exception | None):
            raise self.hooks.error  # the model caught it, or failed because of it
        if self._budget.refused:
            self._tell(
                f"{counted(self._budget.refused, 'tensor')} did not fit in the budget of "
                f"{bytes_text(self._budget.limit)}. Raise scope.budget, or hook less."
            )
        if error is None:
            self._tell_what_did_not_run()

    def _tell_what_did_not_run(self) -> None:
        record, loaded = self.tracer.record, self._setup.loaded
        paths = {call.path for call in record.calls}
        if not (
            self.tracer.names.is_in_root(paths) if loaded.model is loaded.root else record.steps
        ):
            if self._expects_model and (loaded.model is loaded.root or not self._tape.segments):
                advice = " It is a copy of your model: call scope.model." if loaded.is_copy else ""
                self._tell(f"scope.model was never called in this run.{advice}")
            return
        for hook in self._setup.hooks:
            if hook not in self.hooks.fired:
                reason = hook.target.why_silent(record, self.hooks.taps)
                self._tell(f"The hook {str(hook.target.selector)!r} {reason}")
            elif hook.on == "grad" and hook not in self.hooks.awaiting:
                record.note(
                    f"The tensors of the hook {str(hook.target.selector)!r} do not require "
                    "gradients. trace.backward() replays the run with them."
                )

    def _tell(self, message: str) -> None:
        self.tracer.record.note(message)
        warn(message)
