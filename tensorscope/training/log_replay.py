"""Makes the calls of a replay log again, under a tracer and in isolation."""

import sys
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.steps import NOWHERE, Step
from tensorscope.replay.isolated_run import IsolatedRun
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
)
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.patches import inline_reentrant_checkpoints
from tensorscope.tracing.backward import Seeds
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.replay_log import EntryOutput, InnerTensor, LogEntry, outputs_of


class LogReplay(Observer):
    """Repeats all that led to one entry, and hands each call the tensors of the earlier ones."""

    def __init__(self, last: LogEntry) -> None:
        self._snapshots = {entry: _snapshot_of(entry) for entry in last.ancestry()}
        self._wanted = {slot.source for x in self._snapshots.values() for slot in x.slots}
        self._made: dict[object, torch.Tensor] = {}
        self._entry, self._first_node, self._here = last, 0, NOWHERE
        self._arguments: Arguments = ((), {})  # of the op that is running

    def run(self, run: IsolatedRun) -> Seeds:
        """Make the calls. If the last is a backward pass, only return what it was given."""
        tracer = run.tracer
        tracer.paused, self._here = True, users_site(sys._getframe())
        for snapshot in self._snapshots.values():
            if how := snapshot.changed_weights(tracer.names):
                raise ReplayError(f"The weights have changed since its forward pass: {how}.")
        inline_reentrant_checkpoints(run.isolation.undo)
        for entry, snapshot in self._snapshots.items():
            self._entry = entry
            self._replace_untraced(entry, tracer)
            if snapshot.target is torch.autograd.backward:
                return list(run.isolation.restore(snapshot, self._made)[0])
            result = run.call(snapshot, self._made)
            for position, tensor in enumerate(outputs_of(snapshot, self._arguments, result)):
                self._keep(EntryOutput(entry, position), tensor)
        return []

    def before_outermost(self, *event: Any) -> None:
        self._first_node = next_autograd_number()

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if step.call is None:
            self._arguments = arguments
        if step.site == self._here:  # the user's line that made this call has long returned
            step.site = self._entry.site

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        with no_torch_function():
            for tensor in main_tensors(result):
                if (node := tensor.grad_fn) is not None:
                    offset = autograd_number(node) - self._first_node
                    self._keep(
                        InnerTensor(self._entry, offset, node.name(), tensor.output_nr), tensor
                    )
        return result

    def _keep(self, source: EntryOutput | InnerTensor, tensor: torch.Tensor) -> None:
        if source in self._wanted:
            self._made[source] = tensor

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


def _snapshot_of(entry: LogEntry) -> CallSnapshot:
    if entry.snapshot is None:
        raise ReplayError("Its inputs were not kept.")
    return entry.snapshot
