"""A loop's snapshots, indexed by autograd node: the module calls and ops that led to a loss.

An entry is stored on its outputs' autograd nodes. So it lives as long as their graph, a call that
is never differentiated costs nothing once its result is gone, and no activation is held.
"""

import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tensorscope.record.op_traits import draws_random_numbers
from tensorscope.record.steps import NOWHERE, Site
from tensorscope.replay.plain_arguments import plain_tensors, with_stand_ins
from tensorscope.replay.random_states import STATE_BYTES, RandomStates
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.state_cache import ModuleState, StateCache
from tensorscope.replay.tensor_store import COPY_LIMIT, Slot
from tensorscope.replay.weights import WeightsSample
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import next_autograd_number, no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.torch_compat.quick_modes import ModeReader
from tensorscope.tracing.ops import Op, identify
from tensorscope.training.entry_store import Copies, EntryStore
from tensorscope.training.log_entries import (
    EntryOutput,
    LiveEntries,
    LogEntry,
    backward_pass,
    outputs_at,
    outputs_of,
)
from tensorscope.training.overwrites import Overwrites
from tensorscope.training.preprocessing import Preprocessing
from tensorscope.training.seeds import Seeds

MAX_HELD = 1 << 30  # bytes; past it the earliest backward passes cannot be replayed
_STEPS_KEPT = 4  # a GAN differentiates its generator's output after the discriminator's step
_PASSES_KEPT = 16
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class EarlierPass(NamedTuple):
    """A backward pass that has run.

    Attributes:
        loss: Where its loss was computed.
        node: The number of the first autograd node after it.
        calls: The nodes and the site of each entry that it went through.
    """

    site: Site
    loss: Site
    node: int
    calls: Sequence[tuple[range, Site]]


class ReplayLog:
    """Makes an entry for each call of a loop, and releases those that are too old to replay.

    Attributes:
        entries: Those that were made with gradients.
        passes: The latest backward passes.
    """

    def __init__(self) -> None:
        self.entries, self.preprocessing = LiveEntries(MAX_HELD), Preprocessing()
        self.overwrites = Overwrites()
        self.passes: deque[EarlierPass] = deque(maxlen=_PASSES_KEPT)
        self._states, self._random, self._modes = StateCache(), RandomStates(), ModeReader()
        self._copies: Copies = weakref.WeakValueDictionary()
        self._count = self._steps = 0

    def begin(
        self,
        target: Callable[..., Any],
        op: Op | None,
        arguments: Arguments,
        site: Site,
        whole: bool,
    ) -> LogEntry | None:
        """Before the call. If it cannot be noted, that costs the replay and never the loop.

        Args:
            target: A module, or a function.
            op: What the function is; None for a module.
            arguments: What it is given.
            site: Where it is called.
            whole: Whether to keep it in any case, with copies of its inputs. Else it counts as
                preprocessing.

        Returns:
            None if the call is not kept.
        """
        modes = self._modes.now()
        with no_torch_function(), unobserved():
            try:
                if op is None:
                    return self._begin_call(target, arguments, site, modes, whole)
                return self._begin_op(target, op, arguments, site, modes, whole)
            except Exception:  # a subclass may do anything, and a copy may find no memory
                return None

    def begin_backward(self, seeds: Seeds, site: Site) -> LogEntry | None:
        """Nearly every pass has one loss, which an entry has made. Then nothing is to be held."""
        loss, cotangent = seeds[0]
        if len(seeds) == 1 and cotangent is None and type(loss) is torch.Tensor:
            with no_torch_function():
                node = loss.grad_fn
                output = None if node is None else outputs_at(node).get(loss.output_nr)
            if output is not None and output.entry.snapshot is not None:
                self._count += 1
                snapshot = CallSnapshot(backward_pass, None, self._modes.now())
                slot = Slot(output, None)
                snapshot.hold(((slot, None), {}), [slot])
                entry = LogEntry(self._count, self._steps, self._steps, site, needs=[output.entry])
                return self._added(entry, snapshot, whole=True)
        return self.begin(backward_pass, identify(backward_pass), (sum(seeds, ()), {}), site, True)

    def end(self, entry: LogEntry, arguments: Arguments, result: Any) -> None:
        """After the call, also if it has failed. The weights count as it has left them."""
        entry.nodes = range(entry.nodes.start, next_autograd_number())
        if (snapshot := entry.snapshot) is None:
            return
        with no_torch_function():
            if (state := snapshot.state) is not None:
                with unobserved():
                    snapshot.weights = [WeightsSample(state.parameters)]
                snapshot.seal()
            for position, tensor in enumerate(outputs_of(snapshot, arguments, result)):
                try:
                    node = tensor.grad_fn
                except RuntimeError:  # for a view that autograd has given up on
                    continue
                if node is not None:
                    outputs_at(node).setdefault(tensor.output_nr, EntryOutput(entry, position))
                elif not (tensor.requires_grad or _is_handed_back(snapshot, arguments, tensor)):
                    self.preprocessing.link(tensor, EntryOutput(entry, position))

    def passed(self, entry: LogEntry) -> None:
        """This entry's backward pass has run."""
        calls = [(x.nodes, x.site) for x in entry.ancestry()]
        loss = entry.needs[0].site if entry.needs else NOWHERE
        self.passes.append(EarlierPass(entry.site, loss, next_autograd_number(), calls))
        self.entries.settled = entry.number
        self.preprocessing.passed()

    def updating(self, optimizer: Optimizer, site: Site) -> None:
        """The optimizer is about to write to its parameters."""
        self.overwrites.step(self._count, optimizer, site)

    def latest(self) -> LogEntry | None:
        """The last entry since a step whose result is still in use."""
        current = (entry for entry in self.entries if entry.step == self._steps)
        return max(current, key=lambda entry: entry.number, default=None)

    def stepped(self) -> None:
        self._steps += 1
        self.entries.release_before(self._steps - _STEPS_KEPT)
        self.preprocessing.stepped()

    def release(self) -> None:
        self.entries.release_before(math.inf)
        self.release_models()

    def release_models(self) -> None:
        """Let go of what may be all that holds a model which the loop has dropped."""
        self.preprocessing.release()
        self._states.clear()

    def _begin_call(
        self, module: Any, arguments: Arguments, site: Site, modes: Modes, whole: bool
    ) -> LogEntry | None:
        if not (whole or self.preprocessing.wants_call(site)):
            return None
        if (tensors := plain_tensors(arguments)) is not None:
            snapshot = CallSnapshot(module, self._random.now(), modes)
            known = self._states.state_of(module)
            return self._plain_entry(snapshot, arguments, tensors, site, whole, known)
        if not whole:  # a KV cache would be copied for each token
            return None
        entry, store = self._new_entry(site)
        snapshot = CallSnapshot.take(module, *arguments, store, self._random.now())
        snapshot.modes = modes  # autocast is hidden by now
        entry.size += COPY_LIMIT - store.room  # its arrays
        return self._added(entry, snapshot, whole)

    def _begin_op(
        self,
        func: Callable[..., Any],
        op: Op,
        arguments: Arguments,
        site: Site,
        modes: Modes,
        whole: bool,
    ) -> LogEntry | None:
        if (op.may_write or arguments[1]) and (written := op.written(*arguments)):
            self.overwrites.op(self._count, op.name, written, site)
        tensors = plain_tensors(arguments)
        if not whole and (
            tensors is None or not self.preprocessing.wants_op(op, arguments, tensors, site)
        ):
            return None
        rng = self._random.now() if draws_random_numbers(op.name) else None
        snapshot = CallSnapshot(func, rng, modes)
        if tensors is not None:
            return self._plain_entry(snapshot, arguments, tensors, site, whole)
        entry, store = self._new_entry(site)
        snapshot.hold_arguments(arguments, store, objects=False)
        return self._added(entry, snapshot, whole)

    def _plain_entry(
        self,
        snapshot: CallSnapshot,
        arguments: Arguments,
        tensors: Sequence[torch.Tensor],
        site: Site,
        whole: bool,
        known: ModuleState | None = None,
    ) -> LogEntry | None:
        entry, store = self._new_entry(site)
        slots: dict[int, Slot] = {}
        for tensor in tensors:
            if id(tensor) in slots:  # attention treats `query is key` specially
                continue
            if whole or tensor.requires_grad:
                slots[id(tensor)] = store.argument(tensor)
                continue
            is_written = known is None and not slots and identify(snapshot.target).may_write
            if (slot := self.preprocessing.argument(entry, tensor, is_written)) is None:
                return None
            slots[id(tensor)] = slot
        snapshot.hold(with_stand_ins(arguments, slots), list(slots.values()))
        if known is not None:
            snapshot.state = known.state
            snapshot.members = [store.member(*member) for member in known.tensors]
        return self._added(entry, snapshot, whole)

    def _new_entry(self, site: Site) -> tuple[LogEntry, EntryStore]:
        self._count += 1
        entry = LogEntry(self._count, self._steps, self._steps, site)
        return entry, EntryStore(entry, self.entries, self._copies, self.preprocessing.source_of)

    def _added(self, entry: LogEntry, snapshot: CallSnapshot, whole: bool) -> LogEntry:
        entry.snapshot, entry.nodes = snapshot, range(first := next_autograd_number(), first)
        if snapshot.rng is not None:
            entry.size += STATE_BYTES
        (self.entries if whole else self.preprocessing.entries).add(entry)
        return entry


def is_differentiated(arguments: Arguments) -> bool:
    if not torch.is_grad_enabled():
        return False
    if arguments[0] and isinstance(first := arguments[0][0], torch.Tensor) and first.requires_grad:
        return True
    tensors = plain_tensors(arguments)
    if tensors is None:
        tensors = [tensor for _, tensor in tensors_in(arguments, objects=False)]
    return any(map(_REQUIRES_GRAD, tensors))


def _is_handed_back(snapshot: CallSnapshot, arguments: Arguments, output: torch.Tensor) -> bool:
    """Whether the call returned its argument as it was, as `x.float()` may."""
    args = arguments[0]
    if not args or args[0] is not output:
        return False
    return snapshot.state is not None or not identify(snapshot.target).written(*arguments)
