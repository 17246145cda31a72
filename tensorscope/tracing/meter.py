"""Gives the values of a run their statistics, without making an accelerator wait."""

import weakref
from typing import NamedTuple

import torch

from tensorscope.record.masks import makes_extreme_mask, passes_masks_on
from tensorscope.record.steps import Statistics, Step, Value
from tensorscope.torch_compat import cuda, devices
from tensorscope.torch_compat.internals import (
    is_distributed,
    local_part,
    no_torch_function,
    storage_key,
    unobserved,
    version,
    view_base,
)
from tensorscope.torch_compat.wrappers import untransformed
from tensorscope.tracing.cpu_statistics import ordinary_statistics
from tensorscope.tracing.quick_statistics import QuickStatistics, finish_quick
from tensorscope.tracing.statistics import (
    PendingStatistics,
    combine,
    is_on_host,
    measured,
    start_statistics,
    statistics,
)

IN_TRANSIT, OUT_OF_MEMORY = "in transit", "out of memory"


class _Waiting(NamedTuple):
    """Statistics that are on a device, and what it takes to read the tensor again.

    Attributes:
        started: Or why they could not be: `IN_TRANSIT` or `OUT_OF_MEMORY`.
        writes: How many tensors had been made or written in its storage.
    """

    started: QuickStatistics | PendingStatistics | str
    tensor: "weakref.ref[torch.Tensor] | None"
    version: int
    writes: int


class Meter:
    """Fills in the statistics of values. Those on an accelerator wait there until `fetch`.

    Such a tensor is taken to be finite, unless it comes from a mask. If it proves not to be, and
    is gone or overwritten by then, its value is left `uncounted`.
    """

    def __init__(self, defer: bool = True) -> None:
        self._defer = defer
        self._waiting: dict[Value, _Waiting] = {}
        self._masked: set[Value] = set()
        self._writes: dict[int, int] = {}  # by storage; versions miss `.data` and inference mode
        self._has_accelerator = devices.may_be_in_use()
        self.saw_shards = self.saw_vmap = False

    def measure(self, value: Value, tensor: torch.Tensor, step: Step | None = None) -> bool:
        """Return whether this kind of tensor can be measured. `step` is the one that gave it."""
        if (
            value.dtype is torch.float32
            and value.stride is not None
            and type(tensor) is torch.Tensor
            and tensor.is_cpu
            and not (self._has_accelerator and _may_be_in_transit(tensor, step))
            and (stats := ordinary_statistics(tensor))
        ):
            value.stats = stats
            return True
        if is_distributed(type(tensor)):
            self.saw_shards, tensor = True, local_part(tensor)
        is_remote = not is_on_host(tensor)
        self._has_accelerator |= is_remote
        if self._has_accelerator and _may_be_in_transit(tensor, step):
            if self._defer:
                return self._wait_for(value, tensor, IN_TRANSIT)
            devices.wait()
        try:
            if self._defer and is_remote:
                if started := start_statistics(tensor, self._is_masked(value, step)):
                    return self._wait_for(value, tensor, started)
            elif stats := measured(tensor):
                value.stats = stats
                return True
        except torch.OutOfMemoryError:
            value.uncounted = OUT_OF_MEMORY
            return not self._defer or self._wait_for(value, tensor, OUT_OF_MEMORY)
        self.saw_vmap |= untransformed(tensor) is not tensor
        return False

    def share(self, value: Value, source: Value) -> bool:
        """Give a value the statistics of one with the same elements, if that has any."""
        value.stats = source.stats
        if source.stats is not None:
            return True
        if source in self._masked:
            self._masked.add(value)
        value.uncounted = source.uncounted
        if source in self._waiting:
            self._waiting[value] = self._waiting[source]
            return True
        return False

    def wrote(self, tensor: torch.Tensor) -> None:
        """What waits for a tensor in this one's storage must not read it again."""
        if self._writes and (key := storage_key(tensor)) in self._writes:
            self._writes[key] += 1

    def fetch(self) -> None:
        """Bring the waiting statistics over, and finish those of the tensors that are left."""
        waiting, self._waiting, self._masked = self._waiting, {}, set()
        if not waiting:
            return
        devices.wait()  # the model may have used other streams than the one that reads
        entries = {id(x): x for x in waiting.values()}
        try:
            with no_torch_function(), unobserved():
                found = _fetched([x.started for x in entries.values()])
        except RuntimeError as error:
            if devices.is_out_of_memory(error):  # else an assert has ended the use of the device
                for value in waiting:
                    value.uncounted = OUT_OF_MEMORY
            return
        results = {
            key: self._reread(entries[key], x) or x if isinstance(x, str) else x
            for key, x in zip(entries, found, strict=True)
        }
        self._writes.clear()
        for value, entry in waiting.items():
            result = results[id(entry)]
            value.stats, value.uncounted = (
                (None, result) if isinstance(result, str) else (result, "")
            )

    def _is_masked(self, value: Value, step: Step | None) -> bool:
        """A wrong guess costs time, and changes no number."""
        if step is None or not value.dtype.is_floating_point:
            return False
        is_passed_on = passes_masks_on(step.op) and not self._masked.isdisjoint(step.operands)
        if is_masked := is_passed_on or makes_extreme_mask(step):
            self._masked.add(value)
        return is_masked

    def _wait_for(
        self, value: Value, tensor: torch.Tensor, started: QuickStatistics | PendingStatistics | str
    ) -> bool:
        key = storage_key(tensor)
        writes = self._writes[key] = self._writes.get(key, 0) + (view_base(tensor) is None)
        # A weak reference would keep `Module.to` from swapping a parameter.
        held = None if isinstance(tensor, torch.nn.Parameter) else weakref.ref(tensor)
        self._waiting[value] = _Waiting(started, held, version(tensor), writes)
        return True

    def _reread(self, entry: _Waiting, known: str) -> Statistics | None:
        tensor = None if entry.tensor is None else entry.tensor()
        if tensor is None or version(tensor) != entry.version:
            return None
        if self._writes.get(storage_key(tensor)) != entry.writes:
            return None
        stats = statistics(tensor)
        # Code that the tracer does not see may have written to it.
        return stats if stats and known in (IN_TRANSIT, OUT_OF_MEMORY, kind_of(stats)) else None


def kind_of(stats: Statistics) -> str:
    """As `Value.uncounted` has it."""
    return "nan" if stats.nan else "inf" if stats.inf else "finite"


def _may_be_in_transit(tensor: torch.Tensor, step: Step | None) -> bool:
    """From an Apple GPU a copy returns early whatever the memory, so only its step tells."""
    if step is not None and step.op in ("to", "copy_") and tensor.is_cpu:
        is_non_blocking = step.kwargs.get("non_blocking") or any(x is True for x in step.args)
        if is_non_blocking and any(x.device.type != "cpu" for x in step.operands):
            return True
    return cuda.may_be_in_transit(tensor)


def _fetched(started: list[QuickStatistics | PendingStatistics | str]) -> list[Statistics | str]:
    """The result of each, in a few transfers for all of them."""
    quick = finish_quick(x for x in started if isinstance(x, QuickStatistics))
    results = {id(x): result for x, result in quick}
    exact = [x for x in started if isinstance(x, PendingStatistics)]
    groups: dict[object, list[torch.Tensor]] = {}
    for part in (x for pending in exact for x in pending.parts if isinstance(x, torch.Tensor)):
        groups.setdefault((part.device, part.dtype), []).append(part)
    rows: dict[int, list[float]] = {}
    for parts in groups.values():
        rows.update(zip(map(id, parts), torch.stack(parts).tolist(), strict=True))
    results |= {id(x): combine(x, read=lambda part: rows[id(part)]) for x in exact}
    return [x if isinstance(x, str) else results[id(x)] for x in started]
