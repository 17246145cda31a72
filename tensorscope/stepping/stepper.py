"""The commands of a debugger, in terms of goals, history and replay."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from tensorscope.checks.crashes.explain import explain
from tensorscope.errors import ReplayError, UsageError
from tensorscope.record.steps import ModuleCall
from tensorscope.stepping import events
from tensorscope.stepping.breakpoints import Trap
from tensorscope.stepping.editing import Draft
from tensorscope.stepping.history import History
from tensorscope.stepping.hook_edits import HookRepeater
from tensorscope.stepping.pauser import Order, Pass, Pause, Pauser, measure_outputs
from tensorscope.stepping.rewinding import Rewinder
from tensorscope.stepping.thread_state import Surroundings
from tensorscope.stepping.worker import Worker
from tensorscope.torch_compat.composites import is_composite
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.process_groups import has_peers
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.observer import Arguments, Observer, Stopped, writes_in_place

PassT = TypeVar("PassT", bound=Pass)


class Session(Generic[PassT]):
    """A pass is abandoned and started again to go back. The session outlives its passes."""

    run: PassT
    _worker: Worker
    _pauser: Pauser
    _rewinder: Rewinder

    def __init__(
        self,
        arguments: Arguments,
        set_up: Callable[[Sequence[Observer]], PassT],
        perform: Callable[[PassT], None],
    ) -> None:
        """`set_up` prepares a pass with these observers, and `perform` makes the call."""
        self.traps: list[Trap] = []
        self.pause: Pause | None = None  # None once the pass has ended
        self.draft = Draft(None)
        self.stopped = False
        self._arguments, self._set_up, self._perform = arguments, set_up, perform
        self._surroundings, self._seed = Surroundings(), RngState.now()
        self._history = History()
        self._lock = threading.RLock()
        self._launch()
        self._hooks = self.run.hooks.callbacks()

    @property
    def position(self) -> int:
        return len(self.run.tracer.record.steps) - 1

    @property
    def is_running(self) -> bool:
        return self._worker.has_turn

    @property
    def is_inside(self) -> bool:
        """Whether the pass itself is asking, through a callback or a condition."""
        return self._worker.is_this_thread

    @property
    def call(self) -> ModuleCall | None:
        """The call that the pass is in, or that it failed in."""
        if self.pause is not None:
            return self.pause.event.call
        modules = [found.module for found in self.run.diagnosis.crash[:1]]
        calls = reversed(self.run.tracer.record.calls if modules else [])
        return next((x for x in calls if x.failed and x.path in modules), self.run.tracer.current)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait until the pass is at rest, and keep other threads from moving it."""
        if self.is_inside:
            yield
            return
        with self._lock:
            self._worker.settle()
            yield

    def settle(self) -> None:
        with self.held():
            pass

    def start(self) -> None:
        self._advance(Order(events.next_op))

    def step(self) -> None:
        self._go(Order(events.next_op))

    def next(self) -> None:
        event = self.pause.event if self.pause else None
        entering = event is not None and event.kind == "entry"
        goal = events.return_of(event.call) if event and entering else events.over_next_module()
        self._go(Order(goal, obeys_traps=True))

    def out(self) -> None:
        call: ModuleCall | None = self.pause.event.call if self.pause else None
        if call is not None and call.stop is not None:  # it has just returned
            call = call.parent
        self._go(Order(events.return_of(call), obeys_traps=True))

    def resume(self) -> None:
        self._go(Order(events.the_end, obeys_traps=True))

    def goto(self, step: int) -> None:
        if step > self.position:
            self._go(Order(events.step_number(step)))
        elif self.pause is None or self.pause.event.moment != self._history.moment_of(step):
            self._go_back(self._history.moment_of(step))

    def resume_backwards(self) -> None:
        now = self._pauser.moment + (self.pause is None)
        start = self._history.moment_of(0)
        if now <= start:
            return
        # A breakpoint that was set on the way has not been asked about what came before it.
        if any(trap.enabled for trap in self.traps):
            self._go_back(now - 1, notes_traps=True)
        stops = (
            at for trap in self.traps for at in trap.verdicts if at < now and trap.stops_at(at)
        )
        target = max(stops, default=start)
        if target != self._pauser.moment or self.pause is None:
            self._go_back(target)
        if self.pause is not None:
            self.pause.traps = [trap for trap in self.traps if trap.stops_at(target)]

    def into(self) -> None:
        steps = self.run.tracer.record.steps
        if not steps or not is_composite(steps[-1].func):
            what = f"{steps[-1].op} is one kernel" if steps else "No op has run"
            raise UsageError(f"{what}. Only torch's Python functions can be stepped into.")
        step, history = steps[-1], self._history
        before = history.moment_of(step.index) - 1
        self._require_replay(before)
        self._cut(before)
        history.opened = {x for x in history.opened if x[0] <= step.index} | {(step.index, step.op)}
        self._restart()
        self._advance(Order(events.step_number(step.index), notes_traps=False, is_replay=True))

    def stop(self) -> None:
        """It takes no lock, so that one thread can end the command of another."""
        self.stopped = self.stopped or not self._worker.finished
        self._worker.stop()

    def _go(self, order: Order) -> None:
        if self.pause is not None:
            self._advance(order)

    def _go_back(self, moment: int, notes_traps: bool = False) -> None:
        self._require_replay(moment)
        position_at = self._history.position_at
        if dropped := [x for x in self._history.by_user if position_at(x) > position_at(moment)]:
            self._history.by_user.pop(min(dropped))
            self._cut(min(dropped))
        self._restart()
        self._advance(Order(events.moment(moment), notes_traps, is_replay=True))

    def _require_replay(self, moment: int) -> None:
        if self.stopped:
            raise UsageError("This debugger has been stopped. Start another with scope.debug.")
        if has_peers():
            raise ReplayError(
                "Going back runs the model again, and in a job of several processes that could "
                "start a collective that the others never join."
            )
        if not self._history.has_edits_until(moment):
            raise ReplayError(
                "A replaced value did not fit in scope.budget, so it cannot be put in again. Go "
                "back to a step before it, or start again with a larger budget."
            )

    def _restart(self) -> None:
        self._worker.stop()
        others_wrote = self._rewinder.rewind()
        self._launch()
        record = self.run.tracer.record
        record.note("Going back ran the model again. Its own prints and torch hooks were repeated.")
        if others_wrote:
            record.note("Going back reset buffers or inputs that other code had written to too.")

    def _launch(self) -> None:
        pauser = Pauser(self._history, self.traps, self._wait, lambda: self._worker.interrupted)
        repeater, self._rewinder = HookRepeater(self._history, pauser), Rewinder(self._arguments)
        run = self.run = pauser.run = self._set_up([self._rewinder, repeater, pauser])
        run.tracer.record.opened = self._history.opened
        run.hooks.muted, run.hooks.on_edit = pauser.is_repeating, repeater.note
        self._pauser = pauser
        self._worker = Worker(self._work, self._surroundings, self._seed)

    def _work(self) -> None:
        try:
            self._perform(self.run)
        finally:
            self._rewinder.end_turn()

    def _advance(self, order: Order) -> None:
        self._pauser.order = order
        self._worker.advance()
        if self.pause is not None:
            if self.pause.complaint is not None:
                raise self.pause.complaint
        elif not self.stopped:
            if self._pauser.is_repeating:
                raise self._pauser.departed(f"it ended after step {self.position}")
            self._note_idle_traps()

    def _note_idle_traps(self) -> None:
        record, taps = self.run.tracer.record, self.run.hooks.taps
        for trap in [] if self.run.diagnosis.crash else self.traps:
            if trap.enabled and not trap.verdicts and trap.matches_nothing(record, taps):
                record.note(f"Breakpoint {trap.number} {trap.target.why_silent(record, taps)}")

    def _cut(self, moment: int) -> None:
        if moment < self._history.frontier and self._hooks:
            self._history.repeats_callbacks = True
        self._history.cut(moment)
        for trap in self.traps:
            trap.forget_after(moment)

    def _wait(self, pause: Pause) -> Any:
        """This and `_work` run in the pass's thread."""
        run, event, tracer = self.run, pause.event, self.run.tracer
        if tracer.meter:
            tracer.meter.fetch()
        elif not self._history.by_user.get(event.moment):
            measure_outputs(event)
        if pause.is_fatal and event.error is not None:
            failure = Failure(event.error, Modes.now(), event.step, event.arguments, event.call)
            run.diagnosis.crash = explain(failure, tracer.record, tracer.flow)
            run.foresee(event.error)
        if self._history.repeats_callbacks:
            tracer.record.note(_CALLBACKS_AGAIN)
        in_place = event.step is not None and writes_in_place(event.step)
        self.pause, self.draft = pause, Draft(event.output, in_place)
        self._rewinder.end_turn()
        try:
            with tracer.suspended():
                self._worker.pause()
        except Stopped:
            self._pauser.abandon()
            raise
        finally:
            self._rewinder.begin_turn()
            draft, self.pause, self.draft = self.draft, None, Draft(None)
        run.diagnosis.crash = []
        run.foresee(None)
        return self._go_on_with(draft, event)

    def _go_on_with(self, draft: Draft, event: events.Event) -> Any:
        run, changes, output = self.run, draft.changes(), event.output
        hooks, self._hooks = self._hooks, run.hooks.callbacks()
        if changes or hooks != self._hooks:
            self._cut(event.moment)
        if self._history.repeats_callbacks:
            run.tracer.record.note(_CALLBACKS_AGAIN)
        for position, tensor in changes:
            output, edit = run.edits.make(
                run.tracer, event.name, "output", output, position, tensor
            )
            self._history.by_user.setdefault(event.moment, []).append(edit)
        run.hooks.muted = self._pauser.is_repeating
        return output


_CALLBACKS_AGAIN = (
    "The pass went differently after going back, so callbacks fired again from there on."
)
