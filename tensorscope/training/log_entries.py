"""What a replay log is made of: one entry for each call of a module, and each op between them."""

import operator
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tensorscope.record.steps import Site
from tensorscope.replay.heap import trim_heap
from tensorscope.replay.saved_tensors import Saved
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.tensor_store import Slot
from tensorscope.torch_compat.internals import view_base
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.tracing.ops import identify

_KEY = "tensorscope"
_BETWEEN_TRIMS = 128 << 20  # bytes that have been copied with no update of the weights
_NUMBER = operator.attrgetter("number")


@dataclass(eq=False, slots=True, weakref_slot=True)
class LogEntry:
    """One call of a module, one op between the calls, or one backward pass.

    Attributes:
        step: How many times the weights had been updated.
        since: The earliest `step` of the preprocessing that it is part of.
        snapshot: None once it has been released.
        nodes: The numbers of the autograd nodes that it made.
        needs: The entries whose outputs it takes, and has no copy of.
        untraced: For each argument that no entry has as an output, the node that made it.
        carried: By the number of its node, each argument or attribute that had a graph.
        size: The bytes that it has copied.
        borrowed: The bytes of the inputs that it holds as they are.
        loss: For a backward pass, the number that the watch saw.
    """

    number: int
    step: int
    since: int
    site: Site
    snapshot: CallSnapshot | None = None
    nodes: range = range(0)
    needs: list["LogEntry"] = field(default_factory=list)
    untraced: dict[Slot, str] = field(default_factory=dict)
    carried: dict[Slot | Saved, int] = field(default_factory=dict)
    size: int = 0
    borrowed: int = 0
    loss: torch.Tensor | float | None = None

    def ancestry(self) -> list["LogEntry"]:
        """All that it needs and then itself, in the order in which they ran."""
        found, seen = [self], {self}
        for entry in found:  # grows as it goes
            for needed in entry.needs:
                if needed not in seen:
                    seen.add(needed)
                    found.append(needed)
        return sorted(found, key=_NUMBER)

    def release(self) -> None:
        """Free what it holds. The user may keep a graph alive for ever."""
        self.snapshot, self.needs, self.untraced, self.carried = None, [], {}, {}
        self.size = self.borrowed = 0


class EntryOutput(NamedTuple):
    """A tensor that an entry returned or wrote to."""

    entry: LogEntry
    position: int  # among `outputs_of`


class InnerTensor(NamedTuple):
    """A tensor that left a call by another way, as an auxiliary loss in an attribute does."""

    entry: LogEntry
    offset: int  # of its autograd node, from the call's first
    node: str
    position: int  # among that node's outputs


class LiveEntries:
    """The entries that something still holds, the oldest first, within a bound on their bytes.

    Attributes:
        settled: Entries before this number answer for what they have borrowed too. Until its
            backward pass, the graph of a later one holds those tensors in any case.
    """

    def __init__(self, limit: int) -> None:
        self.settled = self._recent = 0
        self._limit, self._room, self._longest = limit, limit, 1024
        self._references: deque[weakref.ref[LogEntry]] = deque()

    def __iter__(self) -> Iterator[LogEntry]:
        entries = (reference() for reference in self._references)
        return (x for x in entries if x is not None and x.snapshot is not None)

    def add(self, entry: LogEntry) -> None:
        """The oldest are released to make room for it."""
        self._recent += entry.size
        if self._recent > _BETWEEN_TRIMS:
            self._recent = 0
            trim_heap()
        self._room -= (size := entry.size + entry.borrowed)
        if (size and self._room < 0) or len(self._references) > self._longest:
            self._make_room(entry.size)
        self._references.append(weakref.ref(entry))

    def release_before(self, step: float) -> None:
        references, self._recent = self._references, 0
        while references and ((entry := references[0]()) is None or entry.step < step):
            references.popleft()
            if entry is not None:
                entry.release()

    def _make_room(self, wanted: int) -> None:
        entries = list(self)
        held = wanted + sum(map(self._bytes_of, entries))
        if held > self._limit:
            for entry in entries:
                if held <= self._limit * 0.9:  # or this would be done again for the next entry
                    break
                held -= self._bytes_of(entry)
                entry.release()
        self._references = deque(weakref.ref(x) for x in entries if x.snapshot is not None)
        self._room = self._limit - wanted - sum(x.size + x.borrowed for x in self)
        self._longest = 2 * len(self._references) + 1024

    def _bytes_of(self, entry: LogEntry) -> int:
        return entry.size + entry.borrowed * (entry.number < self.settled)


def backward_pass(*seeds: torch.Tensor | None) -> None:
    """The target of a backward pass's entry. It takes each loss, and then its cotangent or None."""


def outputs_of(snapshot: CallSnapshot, arguments: Arguments, result: Any) -> list[torch.Tensor]:
    """What a call returned, what an op wrote to, and the tensors that those are views of."""
    is_call = snapshot.state is not None
    if isinstance(result, torch.Tensor):
        outputs = [result]
    else:
        outputs = [tensor for _, tensor in tensors_in(result, objects=is_call)]
    if not is_call and ((op := identify(snapshot.target)).may_write or arguments[1]):
        written = op.written(*arguments)
        outputs += [*written, *(base for base in map(view_base, written) if base is not None)]
    return outputs


def outputs_at(node: Any) -> dict[int, EntryOutput]:
    """The outputs of entries that an autograd node made, by their place among its own."""
    outputs: dict[int, EntryOutput] = node.metadata.setdefault(_KEY, {})
    return outputs
