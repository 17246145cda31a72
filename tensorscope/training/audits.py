"""Records a few stretches of a loop with the full tracer, as they run.

Those are the first iterations, ever rarer later ones, and the same for each new kind of call. The
tracer is on only while one of the loop's calls or ops runs, and it leaves compiled code compiled.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence

from tensorscope.record.steps import Gap
from tensorscope.torch_compat import loop_patches
from tensorscope.torch_compat.internals import function_modes, no_torch_function, unobserved
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.detectors.detector import Detectors, Loop
from tensorscope.training.events import Audit, Call, Update
from tensorscope.training.loop_hooks import LoopHooks

MAX_STEPS = 20_000  # of one audit, which ends after the call that passes them
_MAX_PASSES = 4  # of one audit, under gradient accumulation
_MAX_REPEATS = 4  # of one kind of call without gradients
_MAX_KINDS = 1024
_COMPILED = Gap(
    "skipped",
    "Compiled code is not audited, so the checks of single ops did not see inside it. "
    "Watch a few iterations without torch.compile.",
)


class _LateMeter(Meter):
    """Leaves an audit's statistics on the device when its tracer stops.

    That happens after each call of the loop, and fetching then would be a wait each time.
    """

    def fetch(self) -> None:
        pass

    def fetch_at_last(self) -> None:
        super().fetch()


class Audits:
    """Decides when to audit, and runs the calls and ops of an audit under its tracer.

    Attributes:
        iterations: Those that were audited, in part or whole.
    """

    def __init__(
        self,
        loop: Loop,
        detectors: Detectors,
        hooks: LoopHooks,
        observers: Callable[[], Sequence[Observer]],
    ) -> None:
        """`observers` gives those that see the loop's calls also outside audits."""
        self._observers = observers
        self.iterations: list[int] = []
        self.is_on = True
        self._loop, self._detectors, self._hooks = loop, detectors, hooks
        self._is_due = True  # until an audit has had some of this iteration's training
        self._has_trained = False  # since the last update
        self._rounds = 0
        self._kinds: dict[object, tuple[int, int]] = {}  # how often each came, and when last
        self._repeats: Counter[object] = Counter()
        self._meter, self._undo = _LateMeter(), UndoStack()

    def before_call(self, call: Call) -> Audit | None:
        """The audit that this call belongs to, if any. It may begin or end one."""
        module, loop = call.module, self._loop
        self._heed_request()
        args, kwargs = call.arguments
        # A frozen script module has no mode.
        mode, place = getattr(module, "training", False), (call.site.file, call.site.line)
        kind = type(module), place, call.trains, mode, len(args), len(kwargs)
        count, latest = self._kinds.get(kind, (-1, -1))
        is_new = not call.trains or latest != self._rounds
        if is_new and (count >= 0 or len(self._kinds) < _MAX_KINDS):
            self._kinds[kind] = count + 1, self._rounds
        else:
            is_new = False
        if (audit := loop.audit) is not None:
            repeats = self._repeats[kind, id(module)]
            is_repetitive = repeats >= _MAX_REPEATS and not self._has_trained
            if len(audit.record.steps) > MAX_STEPS or (is_repetitive and not call.trains):
                self.end()
        if loop.audit is None and (
            (is_new and is_scheduled(count + 1)) or (call.trains and self._is_due)
        ):
            self._begin()
        self._note_training(call.trains)
        if (audit := loop.audit) is not None:
            self._repeats[kind, id(module)] += 1
            audit.calls.append(call)
            loop.modules.extended(audit.names)
        return audit

    def before_op(self, trains: bool) -> Audit | None:
        """From the first update on, an audit also has the ops that prepare its batch."""
        loop = self._loop
        if loop.audit is None:
            self._heed_request()
            if self._is_due and (trains or (self._rounds and not self._repeats)):
                self._begin()
        elif len(loop.audit.record.steps) > MAX_STEPS:
            self.end()
        self._note_training(trains)
        return loop.audit

    def after_backward(self) -> None:
        if (audit := self._loop.audit) is not None and len(audit.passes) > _MAX_PASSES:
            self.end()

    def start_tracer(self, audit: Audit, undo: UndoStack, for_module: bool) -> Tracer:
        """For one call or op."""
        tracer, hooks = audit.tracer, self._hooks
        hooks.begin_call(undo)
        tracer.start(undo, sys._getframe(1), ops=hooks.reach_ops)
        if for_module and not hooks.reach_ops:
            undo.callback(loop_patches.remove_function_mode, tracer)
            loop_patches.insert_function_mode(tracer, len(function_modes()))
        tracer.paused = not for_module
        return tracer

    def end(self, update: Update | None = None) -> None:
        """Hand the audit that is recording, if any is, to the detectors."""
        if (audit := self._loop.audit) is None:
            return
        self._loop.audit, audit.update = None, update
        audit.is_whole &= update is not None
        self._repeats["ended"] += 1
        try:
            self._meter.fetch_at_last()
            with no_torch_function(), unobserved():
                self._detectors.send("audited", audit)
            for gap in (x for x in audit.record.gaps if x.kind == "crashed"):
                self._loop.record.add_gap(gap)
        finally:
            self._undo.close()
        if audit.record.steps and self.iterations[-1:] != [audit.iteration]:
            self.iterations.append(audit.iteration)

    def next_round(self) -> None:
        """An iteration has ended."""
        self._rounds += 1
        self._has_trained, self._is_due = False, is_scheduled(self._rounds)
        self._repeats.clear()

    def _heed_request(self) -> None:
        if self._loop.wants_audit and not self._has_trained:
            self._loop.wants_audit, self._is_due = False, True

    def close(self) -> None:
        self._loop.audit, self.is_on = None, False
        self._undo.close()

    def _note_training(self, trains: bool) -> None:
        if trains:
            self._has_trained, self._is_due = True, False

    def _begin(self) -> None:
        if not self.is_on:
            return
        loop = self._loop
        audit = Audit(loop.iterations.number, is_whole=not self._has_trained)
        self._meter, self._repeats = _LateMeter(), Counter()
        everyone = [self._hooks, *self._observers(), *self._detectors.send("observers", audit)]
        tracer = audit.tracer = Tracer(loop.modules.names, self._meter, everyone)

        def step_aside() -> None:
            audit.is_whole = False
            if not self._hooks.reach_ops:
                loop_patches.remove_function_mode(tracer)
                loop.record.add_gap(_COMPILED)

        self._undo.callback(tracer.flow.forget)
        loop_patches.hold_compile_events(self._undo, step_aside)
        loop.audit = audit


def is_scheduled(number: int) -> bool:
    """0, 1, 2, 8, 32, 128, 512 and so on."""
    return number < 3 or (number.bit_count() == 1 and number.bit_length() % 2 == 0)
