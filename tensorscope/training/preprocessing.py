"""The part of a replay log for what a loop computes without gradients, such as its targets.

Such a result has no autograd node, so its entry is found by the tensor, and dies with it. A replay
can do without these entries, since whatever is differentiated has a copy of its inputs. So they
copy little, and there are few of them.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from numbers import Real

import torch

from tensorscope.record.op_traits import FACTORIES, SPLITS, UNINITIALISED
from tensorscope.record.steps import Site
from tensorscope.replay.saved_tensors import BlockCopy, Saved, is_plain_array
from tensorscope.replay.tensor_store import Slot
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.ops import Op
from tensorscope.training.entry_store import LABEL, LARGEST_COPY
from tensorscope.training.log_entries import EntryOutput, LiveEntries, LogEntry

MAX_BYTES = 64 << 20
# Of one line, between two backward passes. So a validation or a rollout is soon left alone.
MAX_OPS, MAX_CALLS = 256, 8
_ALWAYS_COPIED = 64 << 10  # bytes; the loop may go on to write to it through a view
_LARGEST_WRITTEN = 256 << 10  # bytes; a larger one is most likely a buffer that is being filled

_REPEATABLE_FACTORIES = FACTORIES - UNINITIALISED - {"tensor", "as_tensor"}
# What they are given is still raw data. The rest of the data set is no part of the iteration.
_LOADING = SPLITS | {"index_select", "select", "narrow", "stack", "cuda", "cpu", "pin_memory"}
# Other writes to a tensor that no entry made are nearly all updates of weights and gradients.
_WRITES = frozenset({"setitem", "div_", "pow_", "reciprocal_", "sqrt_", "rsqrt_", "exp_", "logit_"})
_WRITES |= {"log_", "log2_", "log10_", "log1p_"}

_Links = dict[int, tuple[weakref.ref[torch.Tensor], EntryOutput]]  # by the tensor's id


class Preprocessing:
    """Knows which entry made each tensor that has no graph, since the update before the last.

    Attributes:
        entries: Those that were made without gradients.
    """

    def __init__(self) -> None:
        self.entries = LiveEntries(MAX_BYTES)
        self._links: _Links = {}
        self._earlier: _Links = {}
        self._counts: Counter[int] = Counter()  # by the id of the site
        self._steps = 0

    def source_of(self, tensor: torch.Tensor) -> EntryOutput | None:
        link = self._links.get(id(tensor)) or self._earlier.get(id(tensor))
        if link is None or link[1].entry.snapshot is None:
            return None
        return link[1] if link[1].entry.since >= self._steps - 1 else None  # or a running mean

    def link(self, tensor: torch.Tensor, output: EntryOutput) -> None:
        if type(tensor) is torch.Tensor:  # `swap_tensors` refuses a parameter with a weak reference
            forget = functools.partial(self._links.pop, id(tensor))
            self._links[id(tensor)] = weakref.ref(tensor, forget), output

    def wants_call(self, site: Site) -> bool:
        return self._count(site) <= MAX_CALLS

    def wants_op(
        self, op: Op, arguments: Arguments, tensors: Sequence[torch.Tensor], site: Site
    ) -> bool:
        if op.name in UNINITIALISED or any(x.requires_grad and x.is_leaf for x in tensors):
            return False
        if not tensors:
            is_scalar = op.name == "tensor" and isinstance(next(iter(arguments[0]), None), Real)
            is_wanted = is_scalar or op.name in _REPEATABLE_FACTORIES
        elif op.may_write:
            is_wanted = op.name in _WRITES or self.source_of(tensors[0]) is not None
        elif _is_loading(op, arguments):
            read = tensors if op.name == "stack" else tensors[:1]
            is_wanted = any(x.requires_grad or self.source_of(x) for x in read)
        else:
            is_wanted = True
        return is_wanted and self._count(site) <= MAX_OPS

    def argument(self, entry: LogEntry, tensor: torch.Tensor, is_written: bool) -> Slot | None:
        """For a tensor that has no graph. None if holding it would cost too much."""
        if (source := self.source_of(tensor)) is not None:
            entry.needs.append(source.entry)
            entry.since = min(entry.since, source.entry.since)
            return Slot(source, None)
        if copy := BlockCopy.of(tensor, LABEL, _ALWAYS_COPIED):
            entry.size += copy.size
            return Slot(None, copy)
        if not is_plain_array(tensor):
            return None
        saved = Saved(tensor, LABEL)
        if saved.size > (_LARGEST_WRITTEN if is_written else LARGEST_COPY):
            return None
        entry.size += saved.size
        must_copy = is_written or saved.size <= _ALWAYS_COPIED or _is_part_of_more(tensor, saved)
        return Slot(None, saved) if not must_copy or saved.copy() else None

    def passed(self) -> None:
        """A backward pass has run."""
        self._counts.clear()

    def stepped(self) -> None:
        self._steps += 1
        self._earlier.clear()
        self._links, self._earlier = self._earlier, self._links
        self.entries.release_before(self._steps - 2)

    def release(self) -> None:
        self._links.clear()
        self._earlier.clear()
        self.entries.release_before(self._steps + 1)

    def _count(self, site: Site) -> int:
        self._counts[id(site)] += 1
        return self._counts[id(site)]


def _is_loading(op: Op, arguments: Arguments) -> bool:
    """Whether it picks samples, collates them, or moves them to a device."""
    args, kwargs = arguments
    if op.name == "getitem":
        first = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
        return not (
            first is None or first is ... or (type(first) is slice and first == slice(None))
        )
    if op.name == "to":
        return not any(type(x) is torch.dtype for x in (*args, *kwargs.values()))
    return op.name in _LOADING


def _is_part_of_more(tensor: torch.Tensor, saved: Saved) -> bool:
    """Holding a view holds all of its storage."""
    try:
        return tensor.untyped_storage().nbytes() > 2 * saved.size
    except RuntimeError:  # under vmap
        return True
