"""Traces what a checkpoint computes again in the backward pass, to set beside its forward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from tensorscope.record.op_traits import DROPOUTS
from tensorscope.record.steps import Record, Step
from tensorscope.torch_compat import patches
from tensorscope.torch_compat.checkpoints import Pack, StopRecomputation
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.calls import CallTracer, Subscriber
from tensorscope.tracing.ops import Op


@dataclass(eq=False)
class CheckpointPass:
    """One run of a checkpointed function.

    Attributes:
        start: Its first step in the record.
        savers: For each tensor that it saved for the backward pass, the step that did.
    """

    record: Record
    start: int = 0
    savers: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Recomputation:
    """The two passes of one checkpoint.

    Attributes:
        is_needed: For each saved tensor, whether an autograd node still wanted it.
        has_failed: Whether the recomputation raised an error.
        original: A step's twin in the user's trace, if the forward was a replay.
    """

    forward: CheckpointPass
    again: CheckpointPass
    is_needed: Sequence[bool]
    has_failed: bool = False
    original: Callable[[Step], Step] = lambda step: step


class StartTracer(Protocol):
    """Starts a tracer like the forward's on this thread, until the stack closes."""

    def __call__(self, observers: Sequence[Subscriber], undo: UndoStack) -> CallTracer: ...


# Not per thread, since autograd has threads of its own.
_collectors: list[tuple[Record | None, list[Recomputation]]] = []


def collect_recomputations(undo: UndoStack, record: Record | None = None) -> list[Recomputation]:
    """A list that gains each recomputation of a checkpoint in this record, or in any, until the
    stack closes."""
    found: list[Recomputation] = []
    undo.callback(_stop_collecting, found)
    _collectors.append((record, found))
    return found


def _stop_collecting(found: list[Recomputation]) -> None:
    _collectors[:] = [x for x in _collectors if x[1] is not found]


class TracedCheckpoint:
    """A checkpoint whose forward was traced. It lasts as long as the autograd graph."""

    def __init__(self, record: Record, start_tracer: StartTracer) -> None:
        self._forward = CheckpointPass(record, len(record.steps))
        self._start_tracer = start_tracer

    def packing(self, pack: Pack) -> Pack:
        savers, steps = self._forward.savers, self._forward.record.steps

        def noting(tensor: torch.Tensor) -> Any:
            savers.append(len(steps))
            return pack(tensor)

        return noting

    def recomputing(self, pack: Pack, is_needed: list[bool], undo: UndoStack) -> Pack:
        outer, record = patches.running.tracer, self._forward.record
        collectors = [found for wanted, found in _collectors if wanted in (None, record)]
        if not (collectors and record.complete) or (outer and not outer.paused):
            return pack
        packer = _Packer(pack)
        again = CheckpointPass(self._start_tracer([packer], undo).record, savers=packer.savers)
        found = Recomputation(self._forward, again, is_needed)
        undo.callback(_note_error, found, undo)
        for collector in collectors:
            collector.append(found)
        return packer


def _note_error(found: Recomputation, undo: UndoStack) -> None:
    found.has_failed = not isinstance(undo.error, StopRecomputation | None)


class _Packer:
    """The pack hook of a recomputation. It lets a final dropout finish, whose mask torch has drawn
    by the time that it stops, since only the result can show whether that is the same."""

    def __init__(self, pack: Pack) -> None:
        self.savers: list[int] = []
        self._pack = pack
        self._may_finish = self._is_done = False

    def listens(self, event: str) -> bool:
        return event in ("op_starts", "after_op")

    def op_starts(self, tracer: CallTracer, step: Step, op: Op, arguments: Any) -> None:
        self._may_finish = op.name in DROPOUTS and not op.written(*arguments)

    def after_op(self, tracer: CallTracer, step: Step, arguments: Any, result: Any) -> Any:
        self._may_finish = False
        if self._is_done:
            raise StopRecomputation
        return result

    def __call__(self, tensor: torch.Tensor) -> Any:
        tracer = patches.running.tracer
        if self._is_done or not isinstance(tracer, CallTracer):
            return tensor.detach() if self._is_done else self._pack(tensor)
        self.savers.append(len(tracer.record.steps))
        paused, tracer.paused = tracer.paused, True  # a custom function saves outside any op
        try:
            return self._pack(tensor)
        except StopRecomputation:
            if not self._may_finish:
                raise
            self._is_done = True
            return tensor.detach()
        finally:
            tracer.paused = paused
