"""Times a call, and shares that time out among its steps.

No one pass can give both, since watching a step costs more than a small op does. So plain calls
give the total, calls in which only the modules are watched divide it among those, and traced calls
divide each module's own time among its steps.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from tensorscope.profiling.clocks import Clock
from tensorscope.profiling.module_timer import OUTSIDE, LineTimer, ModuleTimer
from tensorscope.profiling.passes import IsolatedPass, OtherPathError, Subject, require_same_path
from tensorscope.profiling.result import Cost, Measurements
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import Gap, Step
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer

Key = TypeVar("Key")

_MIN_ROUNDS, _MAX_ROUNDS = 3, 9
_BUDGET = 1.0  # seconds, after which the least number of rounds will do
_PATIENCE = 30.0  # seconds, after which one will
_SHORT_CALL, _BURST = 0.01, 5  # a short call is timed as the last of so many, when caches are warm
# Python's time gets a row of its own if it is this share of the call, and this many seconds.
_MIN_PYTHON_SHARE, _MIN_PYTHON = 0.02, 5e-4
_MIN_LINE = 1e-4  # seconds in one call of a module. Timing a line adds much to less than this


class Timing:
    """Takes the samples of one profile.

    Args:
        subject: The call.
        found: Gains the times.
        classes: Of the module of each call in the record.
        clock: For the call's devices.
    """

    def __init__(
        self, subject: Subject, found: Measurements, classes: Sequence[type], clock: Clock
    ) -> None:
        self._subject, self._found, self._classes, self._clock = subject, found, classes, clock
        self._totals: list[tuple[float, float]] = []
        self._calls: list[dict[int, float]] = []
        self._ops: list[dict[int, float]] = []
        self._nodes: list[dict[int | None, float]] = []

    def measure(self, repeats: int | None) -> None:
        """Without `repeats`, it chooses how many rounds to make."""
        found, began, rounds = self._found, perf_counter(), 0
        self.time_plain_call()  # the first to run compiled code, or torch's fused paths
        self._totals.clear()
        while rounds < repeats if repeats else _wants_more(rounds, perf_counter() - began):
            rounds += 1
            self.time_plain_call()
            with suppress(OtherPathError):
                self._time_modules()
                self._time_steps()
            if not repeats and rounds < _MIN_ROUNDS:
                self.time_plain_call()
        found.samples = [forward for forward, _ in self._totals]
        found.seconds = statistics.median(found.samples)
        if found.has_backward:
            found.backward_seconds = statistics.median(x for _, x in self._totals)
        if not self._ops:
            text = "The call runs other ops each time. The steps' times are from one traced call."
            found.record.add_gap(Gap("skipped", text))
        self._share_forward(found.seconds)
        for index, seconds in _scaled(_least(self._nodes), found.backward_seconds or 0.0).items():
            found.cost_at(index).backward_seconds += seconds

    def time_plain_call(self) -> None:
        with UndoStack() as undo:
            run = IsolatedPass(self._subject, undo)
            run.pause_collector()
            times = self._plain_times(run)
            with suppress(Exception):  # a model with a state may not stand so many calls
                for _ in range(_BURST - 1 if sum(times) < _SHORT_CALL else 0):
                    if self._subject.is_steady:
                        run.renew()
                        times = self._plain_times(run)
            self._totals.append(times)

    def _plain_times(self, run: IsolatedPass) -> tuple[float, float]:
        now = self._clock.now
        began = now()
        output = run.plain()
        forward = now() - began
        if not self._found.has_backward:
            return forward, 0.0
        backward = run.backward(output)
        began = now()
        backward.run()
        times = forward, now() - began
        backward.take_gradients()
        return times

    def _time_modules(self) -> None:
        with UndoStack() as undo:
            run = IsolatedPass(self._subject, undo)
            run.pause_collector()
            self._calls.append(ModuleTimer(self._classes, self._clock).time(run.plain))

    def _time_steps(self) -> None:
        clock, on_device = self._clock, _DeviceTimer(self._clock)
        with UndoStack() as undo:
            run = IsolatedPass(self._subject, undo)
            run.pause_collector()
            output, record = run.traced(*[on_device] * bool(clock.accelerators))
            require_same_path(record, self._found.record)
            self._ops.append({x.index: x.seconds for x in record.steps} | on_device.seconds())
            if self._found.has_backward:
                backward, marks = run.backward(output), list[tuple[int | None, Any]]()
                backward.before_each_node(record, lambda x: marks.append((x, clock.mark())))
                backward.run()
                intervals = clock.intervals([*(x for _, x in marks), clock.mark()])
                self._nodes.append(_summed(zip((x for x, _ in marks), intervals, strict=True)))

    def _share_forward(self, total: float) -> None:
        found, record = self._found, self._found.record
        ops = _least(self._ops) or {x.index: x.seconds for x in record.steps}
        numbers = {call: number for number, call in enumerate(record.calls)} if self._calls else {}
        steps: dict[int, list[Step]] = defaultdict(list)
        for step in record.steps:
            steps[numbers.get(step.call, OUTSIDE) if step.call else OUTSIDE].append(step)
        own = _scaled(_least(self._calls) or {OUTSIDE: 1.0}, total)
        for number, cost in self._python_costs(own, steps, ops, total):
            own[number] -= cost.seconds
            found.costs.append(cost)
        for number in sorted(own, reverse=True):  # each call before the one that it ran in
            call = None if number == OUTSIDE else record.calls[number]
            inside = record.steps[call.start : call.stop] if call else record.steps
            if shares := {x.index: ops[x.index] for x in steps[number] or inside}:
                for index, seconds in _scaled(shares, own[number]).items():
                    found.costs[index].seconds += seconds
            else:
                found.costs.append(Cost(None, call, seconds=own[number]))

    def _python_costs(
        self,
        own: Mapping[int, float],
        steps: Mapping[int, Sequence[Step]],
        ops: Mapping[int, float],
        total: float,
    ) -> Iterable[tuple[int, Cost]]:
        """The lines of each call that take much time outside its ops, as in a loop or in NumPy.
        A line is judged by all its calls, since it may be in each of many layers."""
        least, calls = max(_MIN_PYTHON, _MIN_PYTHON_SHARE * total), self._found.record.calls
        spare = {x: own[x] - sum(ops[step.index] for step in steps[x]) for x in own}
        spare = {x: seconds for x, seconds in spare.items() if seconds > max(_MIN_LINE, own[x] / 4)}
        if not self._calls or sum(spare.values()) <= least:
            return
        first, second = self._timed_lines(), self._timed_lines()
        in_ops = _summed(
            ((number, x.site.file, x.site.line), ops[x.index])
            for number in spare
            for x in steps[number]
        )
        slow: dict[int, dict[tuple[str, int], float]] = defaultdict(dict)
        for key, seconds in first.lines.items():
            number, file, line = key
            seconds = min(seconds, second.lines[key]) - in_ops.get(key, 0.0)  # slow in both
            # A built-in module's ops carry the caller's line, none of which runs in it.
            is_callers = key in in_ops and number != OUTSIDE and calls[number].builtin
            is_slow = seconds > max(_MIN_LINE, in_ops.get(key, 0.0))
            if file and number in spare and is_slow and not is_callers:
                slow[number][file, line] = seconds
        in_all = _summed(pair for lines in slow.values() for pair in lines.items())
        for number, lines in slow.items():
            lines = {x: seconds for x, seconds in lines.items() if in_all[x] > least / 2}
            call = None if number == OUTSIDE else calls[number]
            for place, share in _scaled(lines, min(spare[number], sum(lines.values()))).items():
                yield number, Cost(None, call, first.sites[place], share)

    def _timed_lines(self) -> LineTimer:
        files = {x.file for step in self._found.record.steps for x in step.site.path()}
        timer = LineTimer(self._classes, files)
        with UndoStack() as undo, suppress(OtherPathError):
            run = IsolatedPass(self._subject, undo)
            run.pause_collector()
            timer.time(run.plain)
        return timer


class _DeviceTimer(Observer):
    """Times each step on an accelerator, where its own `seconds` are only those of the launch."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._start: Any = None
        self._spans: dict[int, tuple[Any, Any]] = {}

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        # A raw kernel's step is made once it has been launched, some time after the last op.
        if not isinstance(step, FunctionStep) or self._start is None:
            self._start = self._clock.mark()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        end = self._clock.mark()
        self._spans[step.index], self._start = (self._start, end), end
        return result

    def seconds(self) -> dict[int, float]:
        marks = [mark for span in self._spans.values() for mark in span]
        return dict(zip(self._spans, self._clock.intervals(marks)[::2], strict=True))


def _wants_more(rounds: int, spent: float) -> bool:
    if rounds < _MIN_ROUNDS:
        return not rounds or spent < _PATIENCE
    return rounds < _MAX_ROUNDS and spent < _BUDGET


def _summed(pairs: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    sums: dict[Key, float] = defaultdict(float)
    for key, seconds in pairs:
        sums[key] += seconds
    return dict(sums)


def _least(samples: Sequence[Mapping[Key, float]]) -> dict[Key, float]:
    """Whatever else the machine does can only add to a part's time."""
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {key: min(x.get(key, 0.0) for x in samples) for key in keys}


def _scaled(weights: Mapping[Key, float], total: float) -> dict[Key, float]:
    """In proportion, so that they add up to the total."""
    whole = sum(weights.values())
    return {key: total * (x / whole if whole else 1 / len(weights)) for key, x in weights.items()}
