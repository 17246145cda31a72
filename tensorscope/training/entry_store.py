"""Decides how an entry of the replay log holds its tensors."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from tensorscope.replay.saved_tensors import SMALL, BlockCopy, Saved
from tensorscope.replay.tensor_store import Slot, TensorStore
from tensorscope.torch_compat.internals import autograd_number, storage_key, version
from tensorscope.training.log_entries import EntryOutput, InnerTensor, LogEntry, outputs_at

LABEL = "A tensor that the iteration read"
LARGEST_COPY = 32 << 20  # bytes; a larger tensor is held as it is, and watched for changes
_SMALLEST_SHARED = 64 << 10  # bytes; a smaller tensor is quicker to copy than to compare

Copies = weakref.WeakValueDictionary[Hashable, Saved]  # by `_sharing_key`


class EntryStore(TensorStore):
    """Holds the tensors of one entry. What is being trained is not copied: a gradient has to reach
    the tensor itself."""

    def __init__(
        self,
        entry: LogEntry,
        entries: Iterable[LogEntry],
        copies: Copies,
        source_of: Callable[[torch.Tensor], EntryOutput | None],
    ) -> None:
        """`source_of` knows which entry made a tensor that has no graph."""
        super().__init__()
        self._entry, self._entries = entry, entries
        self._copies, self._source_of = copies, source_of

    def argument(self, tensor: torch.Tensor) -> Slot:
        entry = self._entry
        if (node := tensor.grad_fn) is None:
            if tensor.requires_grad:
                return Slot(None, Saved(tensor, LABEL))
            return Slot(self._source_of(tensor), self._input(tensor))
        number = autograd_number(node)
        output = outputs_at(node).get(tensor.output_nr)
        if output is not None and output.entry.snapshot is not None:
            entry.needs.append(output.entry)
            slot = Slot(output, None)
        else:
            source = object()
            if call := next((x for x in self._entries if number in x.nodes and _is_call(x)), None):
                source = InnerTensor(call, number - call.nodes.start, node.name(), tensor.output_nr)
            entry.needs += [call] if call else _entries_behind(node)
            slot = Slot(source, self._input(tensor.detach()))
            entry.untraced[slot] = node.name()
        entry.carried[slot] = number
        return slot

    def member(self, tensor: torch.Tensor, is_buffer: bool) -> Saved:
        if (node := tensor.grad_fn) is None:
            return self._member(tensor, is_buffer)
        is_large = tensor.numel() * tensor.element_size() > SMALL  # its graph holds activations
        saved = self._member(tensor.detach() if is_large else tensor, is_buffer)
        self._entry.carried[saved] = autograd_number(node)
        return saved

    def _member(self, tensor: torch.Tensor, is_buffer: bool) -> Saved:
        is_constant = is_buffer and not tensor.requires_grad
        if is_constant and (copy := BlockCopy.of(tensor, LABEL, _SMALLEST_SHARED - 1)):
            self._entry.size += copy.size
            return copy
        saved = Saved(tensor, LABEL)
        key = _sharing_key(tensor, saved.size)
        earlier = None if key is None else self._copies.get(key)
        if earlier is not None and earlier.matches(tensor):
            return earlier
        if tensor.requires_grad and tensor.is_leaf:
            return saved
        fits = saved.size <= LARGEST_COPY if is_buffer else self.reserve_small(saved)
        if fits and saved.copy():
            self._entry.size += saved.size
            if key is not None:
                self._copies[key] = saved
        return saved

    def _input(self, tensor: torch.Tensor) -> Saved:
        saved = BlockCopy.of(tensor, LABEL, LARGEST_COPY) or Saved(tensor, LABEL)
        if saved.is_copy or (saved.size <= LARGEST_COPY and saved.copy()):
            self._entry.size += saved.size
        else:
            self._entry.borrowed += saved.size
        return saved


def _is_call(entry: LogEntry) -> bool:
    return entry.snapshot is not None and entry.snapshot.state is not None


def _sharing_key(tensor: torch.Tensor, size: int) -> Hashable:
    """What has to be the same for two entries to share a copy; None if they are not to.

    A write through `.data` leaves the version alone, so the values are compared too. On a device
    that would be a wait.
    """
    if size < _SMALLEST_SHARED or tensor.requires_grad:
        return None
    if not (type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_cpu):
        return None
    place = storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    return id(tensor), version(tensor), tensor.dtype, *place


def _entries_behind(node: Any) -> Iterator[LogEntry]:
    """The nearest entries on the far side of nodes that were made outside the traced calls."""
    seen, pending = {node}, [node]
    while pending:
        node = pending.pop()
        if made := outputs_at(node):
            yield from (output.entry for output in made.values() if output.entry.snapshot)
            continue
        new = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= new
        pending += new
