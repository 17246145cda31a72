"""The latest in-place ops and optimizer steps of a loop, with their lines."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from tensorscope.record.steps import Site
from tensorscope.torch_compat.internals import next_autograd_number, storage_key

_MAX_WRITES = 4096


class Write(NamedTuple):
    """One op's or one optimizer's.

    Attributes:
        entry: The number of the last entry that began before it.
        node: The number of the first autograd node after it.
        written: The storages, or the optimizer.
        is_direct: Whether it went to a weight itself. One through `.data` is hidden from autograd.
    """

    entry: int
    node: int
    op: str
    site: Site
    written: Sequence[int] | weakref.ref[Optimizer]
    is_direct: bool

    def storages(self) -> Iterable[int]:
        if not isinstance(self.written, weakref.ref):
            return self.written
        groups = [] if (optimizer := self.written()) is None else optimizer.param_groups
        return (storage_key(x) for group in groups for x in group["params"] if x.requires_grad)


class Overwrites:
    """Tells what has written to a tensor. Torch uses a storage's key again, so only the writes
    since some moment at which the tensor was alive count."""

    def __init__(self) -> None:
        self._writes: deque[Write] = deque(maxlen=_MAX_WRITES)

    def op(self, entry: int, name: str, tensors: Sequence[torch.Tensor], site: Site) -> None:
        keys, is_direct = list(map(storage_key, tensors)), tensors[0].requires_grad
        self._writes.append(Write(entry, next_autograd_number(), name, site, keys, is_direct))

    def step(self, entry: int, optimizer: Optimizer, site: Site) -> None:
        written = weakref.ref(optimizer)
        self._writes.append(Write(entry, next_autograd_number(), "step", site, written, True))

    def after_entry(self, number: int, tensors: Iterable[torch.Tensor]) -> Write | None:
        """The first write to any of these since that entry."""
        return next(_reaching((x for x in self._writes if x.entry >= number), tensors), None)

    def after_node(self, number: int, tensor: torch.Tensor) -> Write | None:
        """The first write that autograd has counted since that node was made."""
        writes = list(_reaching((x for x in self._writes if x.node > number), [tensor]))
        return min(writes, key=lambda x: tensor.requires_grad and not x.is_direct, default=None)


def _reaching(writes: Iterable[Write], tensors: Iterable[torch.Tensor]) -> Iterator[Write]:
    keys = set(map(storage_key, tensors))
    return (write for write in writes if not keys.isdisjoint(write.storages()))
