"""Fires a scope's hooks in a loop, where a hook keeps statistics instead of tensors."""

import math
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorscope.checks.expectations import Expectation, Inspector
from tensorscope.checks.numerics.nonfinite_tracker import NonfiniteTracker
from tensorscope.hooks.edits import Edits
from tensorscope.hooks.kept import Budget, KeptTensors, TensorKey, point_name
from tensorscope.hooks.runner import Hook, HookRunner
from tensorscope.record.notation import nonfinite_text, number_text
from tensorscope.record.steps import Statistics
from tensorscope.torch_compat.internals import local_part, no_torch_function
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.statistics import PendingStatistics, summarise
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.measurements import HostTransfer

_MAX_CALLS = 1024  # of one point in one iteration; the statistics cover the latest


class LoopHooks(HookRunner):
    """Runs hooks and expectations during a watch, and collects each iteration's statistics."""

    def __init__(self, hooks: list[Hook]) -> None:
        nothing = Budget(0)
        super().__init__(hooks, KeptTensors(nothing), Edits(nothing), self._expect, has_body=False)
        self.replacing: set[Hook] = set()  # callbacks that a replay cannot do without
        self._measuring = True  # not during an evaluation, whose batches are not the iteration's
        self._summaries: dict[str, deque[PendingStatistics]] = {}
        self._expected: dict[tuple[Expectation, str], deque[PendingStatistics]] = {}
        self._broken: dict[tuple[Expectation, str], str] = {}
        self._inspector = Inspector(NonfiniteTracker())  # it reports each broken one once
        self._last: tuple[TensorKey, weakref.ref[torch.Tensor]] | None = None

    @property
    def wanted(self) -> bool:
        return bool(self._hooks)

    @property
    def reach_ops(self) -> bool:
        return any(x.reaches_ops for hook in self._hooks for x in hook.target.selector.patterns)

    def start_tracer(
        self, undo: UndoStack, names: Names, observers: Sequence[Observer] = ()
    ) -> Tracer:
        """For one outermost call. Unless a hook names an op, it sees only modules and taps."""
        tracer = Tracer(names, None, [self, *observers])
        undo.callback(tracer.flow.forget)
        self.begin_call(undo)
        tracer.start(undo, sys._getframe(1), ops=self.reach_ops)
        return tracer

    def begin_call(self, undo: UndoStack) -> None:
        self._measuring = torch.is_grad_enabled()
        undo.callback(self._end_call)

    def readings(self) -> Iterator[object]:
        for summaries in (*self._summaries.values(), *self._expected.values()):
            yield from (part for summary in summaries for part in summary.parts)

    def take(
        self, transfer: HostTransfer
    ) -> tuple[dict[str, Statistics], dict[tuple[Expectation, str], str]]:
        """Since the last time: the statistics by point, and how each expectation was broken."""
        found = {name: transfer.statistics(x) for name, x in self._summaries.items()}
        for (expected, name), summaries in self._expected.items():
            if how := _how_broken(expected, transfer.statistics(summaries)):
                self._broken.setdefault((expected, name), f"`{name or 'output'}` {how}.")
        broken = self._broken
        self._summaries, self._expected, self._broken, self._last = {}, {}, {}, None
        return found, broken

    def _end_call(self) -> None:
        self._edits.made.clear()
        self._last = None

    def _fire(
        self, hook: Hook, key: TensorKey, tensor: torch.Tensor, kind: str
    ) -> torch.Tensor | None:
        # Two hooks on one point make one measurement.
        is_new = self._last is None or self._last[0] != key or self._last[1]() is not tensor
        if is_new and (self._measuring or key.on == "grad"):
            self._last = key, weakref.ref(tensor)
            name = point_name(key.name, key.position) or "output"
            _measure(self._summaries, name if key.on == "output" else f"{name}@{key.on}", tensor)
        if hook.callback is None:
            return None
        if (new := super()._fire(hook, key, tensor, kind)) is not None:
            self.replacing.add(hook)
        return new

    def _expect(self, tracer: Tracer, expected: Expectation, name: str, x: torch.Tensor) -> None:
        """Shapes and dtypes are checked now. Values wait, so that the device need not."""
        if expected.finite or expected.range is not None:
            _measure(self._expected, (expected, name), x)
        if (expected, name) not in self._broken:
            known = len(self._inspector.findings)
            self._inspector.inspect(tracer, replace(expected, finite=False, range=None), name, x)
            for found in self._inspector.findings[known:][:1]:
                self._broken[expected, name] = found.details


def _measure(store: dict[Any, deque[PendingStatistics]], key: object, tensor: torch.Tensor) -> None:
    with no_torch_function():
        if (summary := summarise(local_part(tensor))) is not None:
            store.setdefault(key, deque(maxlen=_MAX_CALLS)).append(summary)


def _how_broken(expected: Expectation, stats: Statistics) -> str:
    if expected.finite and not stats.finite:
        return f"has {nonfinite_text(stats)}"
    if expected.range is None:
        return ""
    low, high = expected.range
    span = f"expected {number_text(low)} to {number_text(high)}"
    if stats.min < low or stats.max > high:
        return f"reaches {number_text(stats.min if stats.min < low else stats.max)}; {span}"
    is_bounded = math.isfinite(low) and math.isfinite(high)
    return f"has {nonfinite_text(stats)}; {span}" if stats.nan or (stats.inf and is_bounded) else ""
