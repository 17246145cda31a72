"""Follows a loop's gradients from each backward pass to the update that applies them."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.record.steps import Gap, Site
from tensorscope.torch_compat.internals import no_autograd, no_torch_function, unobserved, versions
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.ops import Op
from tensorscope.training.call_log import CallLog
from tensorscope.training.detectors.detector import Detectors, Loop
from tensorscope.training.events import Backward, Clip, ShardedStep, Update
from tensorscope.training.hand_updates import HandWrites, Write
from tensorscope.training.incidents import Incident
from tensorscope.training.iterations import parameters_of
from tensorscope.training.loop_mode import Scaling
from tensorscope.training.metrics import LoopMetrics
from tensorscope.training.weight_samples import Movement, SampleSchedule, WeightSample

Conclude = Callable[[Callable[[], list[Incident]], Update | None], None]

_PART_OF_CLEARING = ("data", "detach_", "requires_grad_")
_UNSEEN = Gap(
    "no-gradients",
    "The weights were updated where a watch cannot see it, as by a compiled step or inside "
    "`backward`, so only the losses were checked.",
)


class Updates:
    """Makes an `Update` of each optimizer step and of each run of writes by hand.

    `conclude` runs the check that ends an iteration, and reports what that finds. That may be a
    replay, so it is never called with torch functions switched off.
    """

    def __init__(
        self,
        loop: Loop,
        detectors: Detectors,
        metrics: LoopMetrics,
        log: CallLog,
        conclude: Conclude,
    ) -> None:
        self._loop, self._iterations, self._send = loop, loop.iterations, detectors.send
        self._metrics, self._log, self._conclude = metrics, log, conclude
        self._writes, self._schedule = HandWrites(), SampleSchedule()
        self.op_writes_weights = False  # the latest that `before_op` was given
        self._running: list[tuple[Update, WeightSample | None]] = []  # one optimizer may wrap one
        self._by_hand: tuple[Update, WeightSample | None, dict[int, torch.Tensor]] | None = None
        self._functional: Backward | None = None
        self._versions: list[int] = []  # of the first and last leaf, as the last pass began
        self._has_peeked = False  # at a `.grad`, perhaps only in order to clear it

    def gradient_read(self) -> None:
        self._has_peeked = True

    def before_op(self, op: Op, arguments: Arguments, site: Site, builds_graph: bool) -> bool:
        """Return whether the op belongs to the handling of gradients, and so to no audit."""
        write = None
        if op.may_write or op.name == "set_grad" or "out" in arguments[1]:
            with no_torch_function():
                write = self._writes.of(op, arguments)
            if write is not None and write.effect == "update" and self._by_hand is None:
                self._begin_by_hand(site)
            with no_torch_function(), unobserved():
                if write is not None:
                    self._before_write(write, site)
                if op.name != "set_grad":
                    self._send("written", op.written(*arguments), self._by_hand is not None)
        self.op_writes_weights = write is not None and write.effect == "update"
        if write is not None and write.effect == "clear":
            self._has_peeked = False
        elif op.name not in _PART_OF_CLEARING:
            self._note_reads()
        if builds_graph and write is None and op.name not in _PART_OF_CLEARING:
            self.end_by_hand()
        return write is not None or self._by_hand is not None or op.name.startswith("_amp_")

    def before_backward(self, backward: Backward) -> None:
        self.end_by_hand()
        self._note_reads()
        self._settle(is_final=False)
        ends = [*backward.leaves[:1], *backward.leaves[-1:]]
        now = [*map(id, ends), *versions(ends)]
        before, self._versions = self._versions, now
        is_same = bool(ends) and now[:2] == before[:2]
        has_moved = is_same and now[2] != before[2] and now[3] != before[3]
        if has_moved and self._iterations.pending and not self._iterations.updates:
            self._loop.record.add_gap(_UNSEEN)
            self.check_remaining()

    def after_backward(self, backward: Backward) -> None:
        self._iterations.add(backward)
        self._metrics.after_backward()
        if len(self._iterations.pending) == 1:
            self._writes.forget()
        self._writes.add(backward, backward.leaves)
        self._drop_functional()

    def after_functional(self, backward: Backward, gradients: Sequence[Any]) -> None:
        self.end_by_hand()
        self._drop_functional()
        self._functional = backward
        backward.parameter_ids = frozenset(map(id, backward.leaves))
        self._writes.add(backward, backward.leaves)
        if not self._iterations.pending:
            self._metrics.after_functional(backward.leaves, gradients)

    def clip(self, op: str, parameters: list[torch.Tensor], limit: Any, site: Site) -> None:
        parameters = [x for x in parameters if isinstance(x, torch.Tensor) and x.is_leaf]
        self._metrics.before_clip(parameters)
        limit = float(limit) if isinstance(limit, numbers.Real) else float("nan")
        self._send("before_clip", Clip(op, parameters, limit, site))

    def cleared(self, owner: Optimizer | nn.Module, site: Site) -> None:
        self._note_reads()
        optimizer = None if isinstance(owner, nn.Module) else owner
        parameters = parameters_of(optimizer) if optimizer else owner.parameters()  # type: ignore[union-attr]
        ids = set(map(id, parameters))
        if optimizer is not None:
            self._loop.optimizers.meet(optimizer)
        self._iterations.cleared(ids, site, optimizer)
        self._metrics.gradients_change(ids)
        self._send("cleared", owner, ids, site)

    def step(self, optimizer: Optimizer, scaling: Scaling | None, again: bool) -> None:
        self.end_by_hand()
        update = Update(self._loop.here(), optimizer, parameters_of(optimizer))
        self._begin(update, scaling, again)
        self._writes.forget(update.parameters)
        if not again:
            self._running = [x for x in self._running[-1:] if x[0].optimizer is not optimizer]
            self._running.append((update, self._sample(update)))

    def sharded_step(self, update: Update, step: ShardedStep) -> None:
        self._begin(update, step, again=False)
        self._running = [(update, None)]

    def stepped(self, optimizer: Optimizer) -> None:
        if self._running and self._running[-1][0].optimizer is optimizer:
            self._end(*self._running.pop())

    def end_by_hand(self) -> None:
        """The writes have ended once the loop has gone on to something else."""
        if self._by_hand is not None:
            (update, sample, written), self._by_hand = self._by_hand, None
            update.parameters = list(written.values())
            self._writes.forget(update.parameters)
            if not update.repeats:
                self._metrics.rows.narrow(update)
            self._end(update, sample)

    def check_remaining(self) -> None:
        """End an iteration with the passes that no update has followed, if there are any."""
        self.end_by_hand()
        self._note_reads()
        self._settle(is_final=True)
        if passes := self._iterations.take_remaining():
            self._send("unapplied", passes)
        number = self._iterations.skip() if passes else max(self._iterations.number - 1, 0)
        try:
            self._conclude(lambda: self._metrics.check_remaining(number, passes), None)
        finally:
            _release(passes)

    def close(self) -> None:
        _release(self._iterations.take_remaining())
        self._writes.forget()
        self._running, self._by_hand, self._functional = [], None, None

    def _before_write(self, write: Write, site: Site) -> None:
        parameters = write.parameters
        if write.effect == "update":
            if self._by_hand is not None:
                self._by_hand[2].update((id(x), x) for x in parameters)
            self._send("written_by_hand", parameters)
            return
        ids = set(map(id, parameters))
        if write.effect == "clear":
            self._iterations.cleared(ids, site)
            self._send("cleared", None, ids, site)
        elif write.effect == "clip":
            self._metrics.before_clip(parameters)
        else:
            self._send("gradients_edited", parameters)
            if write.effect == "assign":
                self._iterations.gradients_assigned()
        self._metrics.gradients_change(ids)

    def _begin_by_hand(self, site: Site) -> None:
        """A write that no gradient has gone into is a constraint, a decay or an average."""
        self._note_reads()
        if not (self._functional or any(x.is_read for x in self._iterations.pending)):
            return
        passes = self._iterations.pending or [x for x in [self._functional] if x]
        leaves = {id(x): x for one in passes for x in one.leaves if id(x) in one.parameter_ids}
        update = Update(site, None, list(leaves.values()))
        self._begin(update, None, again=False)
        self._by_hand = update, self._sample(update), {}

    def _begin(self, update: Update, scaling: Scaling | ShardedStep | None, again: bool) -> None:
        iterations = self._iterations
        if self._functional is not None and not iterations.pending:
            iterations.pending.append(self._functional)
            self._functional = None
        if any(x.cleared_at is None for x in iterations.pending):
            self._settle(is_final=True)
        self._has_peeked = False
        iterations.place(update, again)
        try:
            self._conclude(lambda: self._metrics.check_update(update, scaling), update)
        finally:
            _release(update.unchecked)
            self._drop_functional()

    def _sample(self, update: Update) -> WeightSample | None:
        if update.repeats or not (self._schedule.is_due(update) or self._loop.wants_samples):
            return None
        with no_torch_function(), unobserved(), no_autograd():
            return WeightSample([x for x in update.parameters if id(x) in update.norms])

    def _end(self, update: Update, sample: WeightSample | None) -> None:
        def moved(movement: Movement) -> None:
            self._metrics.rows.write_movement(update, movement)
            self._send("moved", update, movement)

        with no_torch_function(), unobserved():
            self._send("after_update", update)
            if sample is not None:
                with no_autograd():
                    sample.finish(self._loop.readings, moved)

    def _settle(self, is_final: bool) -> None:
        """Make an iteration of each group of passes whose gradients the loop has thrown away,
        unless they were for an input, as in adversarial training."""
        for passes in self._iterations.take_discarded(is_final):
            if not all(x.for_input and x.is_read for x in passes):
                self._metrics.discard(self._iterations.skip(), passes)
            with no_torch_function(), unobserved():
                self._send("discarded", passes)
            for backward in passes:
                self._log.drop(backward)
            _release(passes)

    def _note_reads(self) -> None:
        if self._has_peeked:
            self._has_peeked = False
            self._iterations.gradients_read()

    def _drop_functional(self) -> None:
        if self._functional is not None:
            self._log.drop(self._functional)
            self._functional = None


def _release(passes: Sequence[Backward]) -> None:
    for backward in passes:
        backward.leaves = ()
