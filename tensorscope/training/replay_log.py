"""A loop's snapshots, indexed by autograd node: the module calls and ops that led to a loss.

An entry is stored on its outputs' autograd nodes. So it lives as long as their graph, a call that
is never differentiated costs nothing once its result is gone, and no activation is held.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorscope.record.op_traits import draws_random_numbers
from tensorscope.record.steps import Site
from tensorscope.replay.saved_tensors import SMALL, Saved
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.tensor_store import Slot, TensorStore
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
    storage_key,
    version,
    view_base,
)
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.tracing.ops import identify

_KEY = "tensorscope"
_LABEL = "A tensor that the iteration read"
_LARGEST_COPY = 32 << 20  # bytes; a larger tensor is held as it is, and watched for changes
_SMALLEST_SHARED = 64 << 10  # bytes; a smaller tensor is quicker to copy than to compare
_STEPS_KEPT = 4  # a GAN differentiates its generator's output after the discriminator's step

_Copies = weakref.WeakValueDictionary[Hashable, Saved]  # by `_sharing_key`


@dataclass(eq=False)
class LogEntry:
    """One call of a module, or one op between the calls.

    Attributes:
        step: How many times an optimizer had stepped.
        snapshot: None once it has been released.
        nodes: The numbers of the autograd nodes that it made.
        needs: The entries whose outputs it takes.
        untraced: For each argument that no entry has as an output, the node that made it.
        size: The bytes that it holds.
    """

    number: int
    step: int
    site: Site
    snapshot: CallSnapshot | None = None
    nodes: range = range(0)
    needs: list["LogEntry"] = field(default_factory=list)
    untraced: dict[Slot, str] = field(default_factory=dict)
    size: int = 0

    def ancestry(self) -> list["LogEntry"]:
        """All that it needs and then itself, in the order in which they ran."""
        found, pending = {self}, [self]
        while pending:
            new = set(pending.pop().needs) - found
            found |= new
            pending += new
        return sorted(found, key=lambda entry: entry.number)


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


class ReplayLog:
    """Makes an entry for each call of a loop, and releases those that are too old to replay."""

    def __init__(self) -> None:
        self._entries: weakref.WeakSet[LogEntry] = weakref.WeakSet()
        self._calls: weakref.WeakSet[LogEntry] = weakref.WeakSet()
        self._copies: _Copies = weakref.WeakValueDictionary()
        self._count = self._steps = 0
        self._rng: RngState | None = None

    def begin(self, target: Callable[..., Any], arguments: Arguments, site: Site) -> LogEntry:
        """Before the call. If it cannot be noted, that costs the replay and never the loop."""
        self._count += 1
        entry = LogEntry(self._count, self._steps, site)
        store = _EntryStore(entry, self._calls, self._copies)
        is_module = isinstance(target, nn.Module)
        rng = None
        if is_module or draws_random_numbers(identify(target).name):
            rng = self._rng = RngState.now(self._rng)
        if is_module:
            entry.snapshot = CallSnapshot.take(target, *arguments, store, rng)
        else:
            entry.snapshot = CallSnapshot(target, rng)
            entry.snapshot.hold_arguments(arguments, store, objects=False)
        entry.nodes = range(first := next_autograd_number(), first)
        self._entries.add(entry)
        return entry

    def end(self, entry: LogEntry, arguments: Arguments, result: Any) -> None:
        """After the call, also if it has failed. The weights count as it has left them."""
        entry.nodes = range(entry.nodes.start, next_autograd_number())
        if (snapshot := entry.snapshot) is None:
            return
        if snapshot.state is not None:
            self._calls.add(entry)
            snapshot.add_checksums()
            snapshot.seal()
        # Asking for `grad_fn` raises for a view that autograd has given up on.
        with no_torch_function(), suppress(RuntimeError):
            for position, tensor in enumerate(outputs_of(snapshot, arguments, result)):
                if (node := tensor.grad_fn) is not None:
                    made = _tags(node).setdefault(_KEY, {})
                    made.setdefault(tensor.output_nr, EntryOutput(entry, position))

    def latest(self) -> LogEntry | None:
        """The last entry since a step whose result is still in use."""
        current = (entry for entry in self._entries if entry.step == self._steps)
        return max(current, key=lambda entry: entry.number, default=None)

    def stepped(self) -> None:
        self._steps += 1
        self.release(x for x in self._entries if x.step < self._steps - _STEPS_KEPT)

    def release(self, entries: Iterable[LogEntry] | None = None) -> None:
        """Free what these hold, or all. The user may keep a graph alive for ever."""
        for entry in list(self._entries if entries is None else entries):
            entry.snapshot, entry.needs, entry.untraced, entry.size = None, [], {}, 0
            self._entries.discard(entry)
            self._calls.discard(entry)


class _EntryStore(TensorStore):
    """Holds the tensors of one entry. What is being trained is not copied: a gradient has to reach
    the tensor itself."""

    def __init__(self, entry: LogEntry, calls: Iterable[LogEntry], copies: _Copies) -> None:
        super().__init__()
        self._entry, self._calls, self._copies = entry, calls, copies

    def argument(self, tensor: torch.Tensor) -> Slot:
        entry = self._entry
        if (node := tensor.grad_fn) is None:
            return Slot(None, self._input(tensor))
        output: EntryOutput | None = _tags(node).get(_KEY, {}).get(tensor.output_nr)
        if output is not None and output.entry.snapshot is not None:
            entry.needs.append(output.entry)
            return Slot(output, None)
        number, source = autograd_number(node), object()
        if call := next((x for x in self._calls if number in x.nodes), None):
            source = InnerTensor(call, number - call.nodes.start, node.name(), tensor.output_nr)
        entry.needs += [call] if call else _entries_behind(node)
        slot = Slot(source, self._input(tensor.detach()))
        entry.untraced[slot] = node.name()
        return slot

    def member(self, tensor: torch.Tensor, is_buffer: bool) -> Saved:
        if tensor.grad_fn is not None and tensor.numel() * tensor.element_size() > SMALL:
            tensor = tensor.detach()  # its graph would keep activations alive
        saved = Saved(tensor, _LABEL)
        key = _sharing_key(tensor, saved.size)
        if (earlier := self._copies.get(key)) is not None and earlier.matches(tensor):
            return earlier
        if _is_trained(tensor):
            return saved
        fits = saved.size <= _LARGEST_COPY if is_buffer else self.reserve_small(saved)
        if fits and saved.copy():
            self._entry.size += saved.size
            if key is not None:
                self._copies[key] = saved
        return saved

    def _input(self, tensor: torch.Tensor) -> Saved:
        saved = Saved(tensor, _LABEL)
        if not _is_trained(tensor):
            self._entry.size += saved.size
            if saved.size <= _LARGEST_COPY:
                saved.copy()
        return saved


def outputs_of(snapshot: CallSnapshot, arguments: Arguments, result: Any) -> list[torch.Tensor]:
    """What a call returned, what an op wrote to, and the tensors that those are views of."""
    if snapshot.state is not None:
        return [tensor for _, tensor in tensors_in(result)]
    written = identify(snapshot.target).written(*arguments)
    bases = [base for base in map(view_base, written) if base is not None]
    return [*(tensor for _, tensor in tensors_in(result, objects=False)), *written, *bases]


def is_differentiated(arguments: Arguments, parameters: Iterable[torch.Tensor] = ()) -> bool:
    return torch.is_grad_enabled() and (
        any(x.requires_grad for x in parameters)
        or any(x.requires_grad for _, x in tensors_in(arguments, objects=False))
    )


def bytes_held(entries: Sequence[LogEntry]) -> int:
    return sum(entry.size for entry in entries)


def _is_trained(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _sharing_key(tensor: torch.Tensor, size: int) -> Hashable:
    """What has to be the same for two entries to share a copy; None if they are not to.

    A write through `.data` leaves the version alone, so the values are compared too. On a device
    that would be a wait.
    """
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if size < _SMALLEST_SHARED or not (is_plain and tensor.is_cpu) or tensor.requires_grad:
        return None
    place = storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    return id(tensor), version(tensor), tensor.dtype, *place


def _tags(node: Any) -> dict[str, dict[int, EntryOutput]]:
    tags: dict[str, dict[int, EntryOutput]] = node.metadata  # which torch's stub calls a method
    return tags


def _entries_behind(node: Any) -> Iterator[LogEntry]:
    """The nearest entries on the far side of nodes that were made outside the traced calls."""
    seen, pending = {node}, [node]
    while pending:
        node = pending.pop()
        if made := _tags(node).get(_KEY):
            yield from (output.entry for output in made.values() if output.entry.snapshot)
            continue
        new = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= new
        pending += new
