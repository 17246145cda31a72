"""Makes the calls of a replay log again, under a tracer and in isolation."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.steps import NOWHERE, ModuleCall, Step
from tensorscope.replay.isolated_run import IsolatedRun
from tensorscope.replay.saved_tensors import is_plain_array, same_bits
from tensorscope.replay.tensor_store import Slot
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
)
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.patches import inline_reentrant_checkpoints
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import as_if_from, users_site
from tensorscope.tracing.source import place
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.log_entries import (
    EntryOutput,
    InnerTensor,
    LogEntry,
    backward_pass,
    outputs_of,
)
from tensorscope.training.overwrites import Overwrites
from tensorscope.training.seeds import Seeds


class ReplayPlan:
    """The entries that led to one, with the preprocessing of their inputs where it can be repeated.

    Attributes:
        required: The last entry, and all that it needs.
        doubted: Preprocessing that did not repeat. Its result counts as an input.

    Raises:
        ReplayError: If a required entry cannot be made again.
    """

    def __init__(self, last: LogEntry, overwrites: Overwrites, names: Names) -> None:
        self.required = last.ancestry()
        self.doubted: set[LogEntry] = set()
        self._overwrites, self._names = overwrites, names
        for entry in self.required:
            if obstacle := self._obstacle(entry):
                raise ReplayError(obstacle)

    def with_preprocessing(self) -> list[LogEntry]:
        """All of them, in the order in which they ran."""
        entries, known = list(self.required), set(self.required)
        for entry in entries:  # grows as it goes
            for slot, source in _prepared_inputs(entry):
                if source.entry not in known:
                    new = [x for x in source.entry.ancestry() if x not in known]
                    if self._can_repeat(new) and not _was_bad_already(slot, new):
                        entries += new
                        known.update(new)
        return sorted(entries, key=lambda entry: entry.number)

    def _can_repeat(self, entries: list[LogEntry]) -> bool:
        return self.doubted.isdisjoint(entries) and not any(map(self._obstacle, entries))

    def _obstacle(self, entry: LogEntry) -> str:
        if (snapshot := entry.snapshot) is None:
            return "Its inputs were not kept."
        if snapshot.state is None:
            return ""
        if write := self._overwrites.after_entry(entry.number, snapshot.parameters):
            how = f"`{write.op}` wrote to them" + f" ({place(write.site)})" * bool(write.site.file)
        else:
            how = snapshot.changed_weights(self._names)
        return how and f"The weights have changed since its forward pass: {how}."


class LogReplay(Observer):
    """Repeats some entries, and hands each call the tensors of the earlier ones.

    Attributes:
        entry: The one that is running or, if an input did not repeat, the one that made it.
    """

    def __init__(
        self, entries: list[LogEntry], inputs: Mapping[Slot, torch.Tensor] | None = None
    ) -> None:
        """`inputs` are given to the calls in place of what their slots hold."""
        self._required = set(entries[-1].ancestry())
        self._snapshots = {x: x.snapshot for x in entries if x.snapshot is not None}
        self._wanted = {slot.source for x in self._snapshots.values() for slot in x.slots}
        self._made: dict[object, torch.Tensor] = dict((inputs or {}).items())
        self.entry, self._first_node, self._here = entries[-1], 0, NOWHERE
        self._arguments: Arguments = ((), {})  # of the op that is running

    def run(self, run: IsolatedRun) -> Seeds:
        """Make the calls. If the last is a backward pass, only return what it was given."""
        tracer = run.tracer
        tracer.paused, self._here = True, users_site(sys._getframe())
        inline_reentrant_checkpoints(run.isolation.undo)
        for entry, snapshot in self._snapshots.items():
            self._require_same_inputs(entry)
            self.entry = entry
            self._replace_untraced(entry, tracer)
            if snapshot.target is backward_pass:
                given = run.isolation.restore(snapshot, self._made)[0]
                return list(zip(given[::2], given[1::2], strict=True))
            result = run.call(snapshot, self._made)
            for position, tensor in enumerate(outputs_of(snapshot, self._arguments, result)):
                self._keep(EntryOutput(entry, position), tensor)
        return []

    def before_outermost(self, *event: Any) -> None:
        self._first_node = next_autograd_number()

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Any, arguments: Arguments
    ) -> Arguments:
        call.site = as_if_from(call.site, self._here, self.entry.site)
        return arguments

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if step.call is None:
            self._arguments = arguments
        # The user's line that made this call has long returned.
        step.site = as_if_from(step.site, self._here, self.entry.site)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        with no_torch_function():
            for tensor in main_tensors(result):
                if (node := tensor.grad_fn) is not None:
                    offset = autograd_number(node) - self._first_node
                    self._keep(
                        InnerTensor(self.entry, offset, node.name(), tensor.output_nr), tensor
                    )
        return result

    def _keep(self, source: EntryOutput | InnerTensor, tensor: torch.Tensor) -> None:
        if source in self._wanted:
            self._made[source] = tensor

    def _require_same_inputs(self, entry: LogEntry) -> None:
        """The log does not see every write to a tensor that has no graph."""
        for slot, source in _prepared_inputs(entry):
            if source not in self._made or slot in self._made or slot.saved is None:
                continue
            with no_torch_function():
                made, seen = self._made[source], slot.saved.restored()
                if _is_same(made, seen):
                    continue
            if source.entry not in self._required:
                self.entry = source.entry
                raise ReplayError("Its preprocessing gave other values.")
            self._made[slot] = seen

    def _replace_untraced(self, entry: LogEntry, tracer: Tracer) -> None:
        for slot, node in entry.untraced.items():
            if slot.source not in self._made and slot.saved is not None:
                tracer.note(
                    f"A tensor was made outside the traced calls, by {node}. The replay takes it "
                    "as an input, and gradients stop there."
                )
                with grad_mode(True):
                    replacement = slot.saved.restored().detach().requires_grad_().clone()
                self._made[slot.source] = replacement


def with_cotangents(seeds: Seeds) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(x, torch.ones_like(x) if y is None else y) for x, y in seeds]


def _is_same(made: torch.Tensor, seen: torch.Tensor) -> bool:
    is_comparable = is_plain_array(made) and is_plain_array(seen) and not made.requires_grad
    is_alike = (made.dtype, made.device) == (seen.dtype, seen.device)
    return is_comparable and is_alike and same_bits(made, seen)


def _prepared_inputs(entry: LogEntry) -> Iterator[tuple[Slot, EntryOutput]]:
    for slot in entry.snapshot.slots if entry.snapshot else ():
        if slot.saved is not None and isinstance(slot.source, EntryOutput):
            yield slot, slot.source


def _was_bad_already(slot: Slot, preprocessing: list[LogEntry]) -> bool:
    """Whether the raw data had this input's NaN or inf. The call then has the better name for it,
    and the position in the batch."""
    if not (kinds := _nonfinite_kinds(slot)):
        return False
    raw = (x for entry in preprocessing if entry.snapshot for x in entry.snapshot.slots)
    return kinds <= {kind for x in raw if x.source is None for kind in _nonfinite_kinds(x)}


def _nonfinite_kinds(slot: Slot) -> set[str]:
    try:
        with no_torch_function():
            stats = slot.saved and statistics(slot.saved.restored())
    except ReplayError:
        return set()
    return {kind for kind in ("nan", "inf") if stats and getattr(stats, kind)}
