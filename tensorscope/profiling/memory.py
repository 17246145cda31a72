"""Follows the memory that a pass holds, block by block, and finds what is alive at its peak."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.profiling.passes import IsolatedPass, StepTracker, Subject, require_same_path
from tensorscope.profiling.result import Block, BlockKind, Level, Measurements
from tensorscope.profiling.saved_storages import SavedStorage, SavedStorages, storage_address
from tensorscope.record.steps import Gap, Step
from tensorscope.torch_compat import internals
from tensorscope.torch_compat.allocator_events import (
    AllocatorEvent,
    is_profiler_running,
    mark_allocations,
    record_allocations,
)
from tensorscope.torch_compat.aten_ops import AtenOps
from tensorscope.torch_compat.nesting import tensors_in
from tensorscope.torch_compat.undo import UndoStack

_Stage = tuple[int | None, bool]  # a step's number, and whether it is its backward

_ROUNDING = 512  # CUDA's allocator rounds each request up to a multiple of it
_BUSY = "Peak memory was not measured, since torch.profiler is running already."
_KEPT = (
    "The backward pass goes on into a graph from before the call. To spare that graph it freed no "
    "saved tensor, so the peak may be higher than in training."
)


@dataclass
class _Log:
    """What one pass did with memory.

    Attributes:
        stages: For each mark, what ran after it. None is for before and after the pass.
        gradients: By address, the name and shape of each leaf's gradient.
        forward_marks: How many of the marks are the forward pass's.
    """

    events: list[AllocatorEvent] = field(default_factory=list)
    stages: list[_Stage | None] = field(default_factory=lambda: [None])
    saved: list[SavedStorage] = field(default_factory=list)
    gradients: dict[int, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    forward_marks: int = 0


def measure_memory(subject: Subject, found: Measurements) -> None:
    try:
        log = _logged_pass(subject, found, uses_hooks=True)
    except RuntimeError:  # `torch.func.grad` and its kin refuse saved-tensor hooks
        log = _logged_pass(subject, found, uses_hooks=False)
    for storage in log.saved:
        found.cost_at(storage.step).saved_bytes += storage.bytes
    found.saved_bytes = sum(x.bytes for x in log.saved)
    if found.device == "meta":
        found.record.note(
            "On the meta device, the peak leaves out what kernels allocate for themselves, and "
            "attention is not fused."
        )
    elif is_profiler_running():
        found.record.add_gap(Gap("skipped", _BUSY))
        return
    _follow(log, found)


def _logged_pass(subject: Subject, found: Measurements, uses_hooks: bool) -> _Log:
    log, is_meta = _Log(), found.device == "meta"
    with UndoStack() as undo:
        # It ends last: the CPU's allocator would count for ever a block that outlived it.
        if has_allocator := not (is_meta or is_profiler_running()):
            log.events = record_allocations(undo)
        _run(subject, found, log, uses_hooks, mark_allocations if has_allocator else lambda: None)
    return log


def _run(
    subject: Subject, found: Measurements, log: _Log, uses_hooks: bool, mark: Callable[[], None]
) -> None:
    saved = SavedStorages(subject.parameters)

    def enter(index: int | None, is_backward: bool = False) -> None:
        saved.index = index
        if (index, is_backward) != log.stages[-1]:
            log.stages.append((index, is_backward))
            mark()

    with UndoStack() as undo:
        run = IsolatedPass(subject, undo)
        run.pause_collector()
        saved.stand_for(run.arguments, subject.given)
        if found.device == "meta":
            internals.push_dispatch_mode(AtenOps(_MetaAllocator(log).add), undo)
        with UndoStack() as forward:
            if uses_hooks:
                saved.install(forward)
            enter(0)
            output, record = run.traced(StepTracker(enter))
        require_same_path(record, found.record)
        log.saved, log.forward_marks = saved.kept(output, record), len(log.stages)
        if found.has_backward:
            enter(None, True)
            backward = run.backward(output)
            backward.before_each_node(record, lambda index: enter(index, True))
            names = {id(x): name for name, x in subject.names.parameters()}
            backward.run()
            gradients = backward.take_gradients()
            if backward.keeps_graph:
                found.record.note(_KEPT)
            log.gradients = {
                storage_address(gradient): (names.get(id(leaf), ""), tuple(gradient.shape))
                for leaf, gradient in gradients
                if gradient is not None and gradient.layout is torch.strided
            }
        log.stages.append(None)
        mark()


class _MetaAllocator:
    """Logs each storage that an op returns as a block, since meta tensors have no allocator."""

    def __init__(self, log: _Log) -> None:
        self._log = log

    def add(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        known = {internals.storage_key(x) for _, x in tensors_in((args, kwargs), objects=False)}
        for _, tensor in tensors_in(result, objects=False):
            if tensor.is_meta and (key := internals.storage_key(tensor)) not in known:
                known.add(key)
                storage = tensor.untyped_storage()
                self._note(key, storage.nbytes())
                weakref.finalize(storage, self._note, key, -storage.nbytes())

    def _note(self, address: int, size: int) -> None:
        marks = len(self._log.stages) - 1
        self._log.events.append(AllocatorEvent(marks, torch.device("meta"), address, size))


def _follow(log: _Log, found: Measurements) -> None:
    events = [x for x in log.events if str(x.device) == found.device and log.stages[x.marks]]
    live: dict[int, int] = {}  # by address, the event that allocated it
    freed: dict[int, int] = {}  # by that event, the one that freed it
    level = peak = at_peak = position = 0
    for marks, stage in enumerate(log.stages):
        highest = level
        while position < len(events) and (event := events[position]).marks == marks:
            if event.size > 0:
                live[event.address], level = position, level + event.size
            elif event.address in live:  # and else it is from before the pass
                freed[live.pop(event.address)], level = position, level + event.size
            if level > peak:
                peak, at_peak = level, position
            highest, position = max(highest, level), position + 1
        if stage is not None:
            _add_level(found, stage, level, highest)
    found.peak_bytes = peak
    saved = {x.address for x in log.saved}
    for position, event in enumerate(events[: at_peak + 1]):
        if event.size > 0 and freed.get(position, len(events)) > at_peak:
            end = events[freed[position]].marks if position in freed else None
            found.alive.append(_block(log, found, event, end, event.address in saved))
    found.alive.sort(key=lambda block: -block.bytes)


def _add_level(found: Measurements, stage: _Stage, level: int, highest: int) -> None:
    cost, levels = found.cost_at(stage[0]), found.levels
    cost.peak_bytes = max(cost.peak_bytes, highest)
    if levels and levels[-1][:2] == (cost.step, stage[1]):
        highest = max(highest, levels.pop().peak_bytes)
    levels.append(Level(cost.step, stage[1], level, highest))


def _block(
    log: _Log, found: Measurements, event: AllocatorEvent, end: int | None, is_saved: bool
) -> Block:
    """`end` counts the marks before it was freed, if it was."""
    index, is_backward = log.stages[event.marks] or (None, False)
    cost = found.cost_at(index)
    cost.bytes_at_peak += event.size
    if end is None and event.address in log.gradients:
        name, shape = log.gradients[event.address]
        return Block(cost.step, is_backward, "gradient", event.size, shape, name)
    kind: BlockKind = "gradient" if is_backward else "activation"
    if is_saved and not is_backward and (end is None or end >= log.forward_marks):
        kind = "saved"
    elif end == event.marks and not _shape(cost.step, is_backward, event.size):
        kind = "temporary"
    return Block(
        cost.step, is_backward, kind, event.size, _shape(cost.step, is_backward, event.size)
    )


def _shape(step: Step | None, is_backward: bool, size: int) -> tuple[int, ...] | None:
    """Of the step's one output that fills a block or, in its backward, of the one operand."""
    values = () if step is None else step.operands if is_backward else step.outputs
    rounding = _ROUNDING if values and values[0].device.type == "cuda" else 1
    shapes = {x.shape for x in values if 0 <= size - x.numel * x.dtype.itemsize < rounding}
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else tuple(shape)
