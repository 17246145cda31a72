"""Decides where a loop's iterations end, and which backward passes belong to each."""

import itertools
import weakref

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.record.steps import Site
from tensorscope.training.events import Backward, Update

MAX_PASSES = 1024  # with no update after them; then they are checked as they are
_TWO_PASS_WRITES = 2  # as in SAM: one moves the weights between the passes, one moves them back


class Iterations:
    """Counts iterations. One ends at an update, or when the loop clears gradients unapplied.

    Attributes:
        number: The one that is running.
        pending: The backward passes that no update has followed.
        updates: How many iterations have ended in an update.
        passes: How many backward passes have run.
    """

    def __init__(self) -> None:
        self.number = self.updates = self.passes = self._clearings = 0
        self.pending: list[Backward] = []
        self._is_assigned = False  # the loop has put gradients together by hand
        self._held: set[int] = set()  # the parameters of every optimizer that has been seen
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Of the iteration that ended last, since other optimizers may yet step in it.
        self._passes: list[Backward] = []
        self._updated: set[int] = set()
        self._stepped: list[weakref.ref[Optimizer]] = []
        self._by_hand: list[tuple[int, list[Backward]]] = []  # since an optimizer's last step
        self._takes_two_passes = False

    @property
    def is_full(self) -> bool:
        return len(self.pending) >= MAX_PASSES

    def add(self, backward: Backward) -> None:
        """A pass that has run."""
        backward.leaves = leaves = [x for x in backward.leaves if x.grad is not None]
        parameters = [x for x in leaves if isinstance(x, nn.Parameter)]
        backward.parameter_ids = frozenset(map(id, parameters or leaves))
        backward.for_input = 0 < len(parameters) < len(leaves)
        self.pending.append(backward)
        self.passes += 1

    def gradients_read(self) -> None:
        if self.pending:
            self.pending[-1].is_read = True

    def gradients_assigned(self) -> None:
        self._is_assigned = True

    def cleared(self, ids: set[int], site: Site, optimizer: Optimizer | None = None) -> None:
        if not self.pending:
            return
        self._clearings += 1
        if optimizer is not None:
            self._meet(optimizer, ids)
        for backward in (x for x in self.pending if x.cleared_at is None):
            backward.cleared_ids |= ids
            # A gradient that no optimizer holds need never be cleared. FSDP shows the graph none
            # of its parameters, so there any `zero_grad` counts.
            own = backward.parameter_ids
            if (own & self._held or own) <= backward.cleared_ids:
                backward.cleared_at, backward.clearing = site, self._clearings

    def take_discarded(self, is_final: bool) -> list[list[Backward]]:
        """The passes whose gradients are lost for good, grouped by the clearing that lost them.

        The loop may be about to put back gradients that it has read, as PCGrad does. So those
        count only when that is `is_final`.
        """
        if not (lost := [x for x in self.pending if x.cleared_at is not None]):
            return []
        if self._is_assigned or (not is_final and any(x.is_read for x in lost)):
            return []
        self.pending = [x for x in self.pending if x.cleared_at is None]
        return [list(group) for _, group in itertools.groupby(lost, lambda x: x.clearing)]

    def skip(self) -> int:
        """End an iteration that has no update, and return its number."""
        self._stepped, self._updated = [], set()
        self.number += 1
        return self.number - 1

    def take_remaining(self) -> list[Backward]:
        remaining, self.pending = self.pending, []
        return remaining

    def place(self, update: Update, again: bool) -> None:
        """Give an update its iteration and its passes. It may end an iteration, share the last
        one's, or turn the last ones by hand into parts of its own."""
        ids, optimizer = set(map(id, update.parameters)), update.optimizer
        passes, self._is_assigned = self.take_remaining(), False
        if optimizer is not None:
            self._meet(optimizer, ids)
        if again:
            update.shares = update.repeats = True
        elif self._is_second_pass(update, ids, passes):
            # The iteration's loss is that of the weights before they were moved.
            self.number, self._passes = self._by_hand[0][0] + 1, self._by_hand[0][1]
            self.updates -= len(self._by_hand) - 1
            self._takes_two_passes, update.retracts = True, True
        elif not passes and self._updated and not self._has_stepped(optimizer, ids):
            update.shares, update.repeats = True, ids <= self._updated and bool(self._stepped)
        else:
            self.number, self.updates = self.number + 1, self.updates + 1
            self._passes, self._updated, self._stepped = passes, set(), []
        update.iteration, update.unchecked = self.number - 1, passes
        update.passes = passes if again else self._passes
        self._updated |= ids
        if optimizer is not None:
            self._stepped.append(weakref.ref(optimizer))
            self._by_hand = []
        elif len(self._by_hand) <= _TWO_PASS_WRITES:
            self._by_hand.append((update.iteration, passes))
            if self._takes_two_passes and len(self._by_hand) == _TWO_PASS_WRITES:
                update.iteration, update.repeats = self._by_hand[0][0], True

    def _is_second_pass(self, update: Update, ids: set[int], passes: list[Backward]) -> bool:
        if update.optimizer is None or not self._by_hand or ids.isdisjoint(self._updated):
            return False
        return len(self._by_hand) + bool(passes) == _TWO_PASS_WRITES

    def _has_stepped(self, optimizer: Optimizer | None, ids: set[int]) -> bool:
        """DeepSpeed steps one optimizer once for each parameter group."""
        return any(x() is optimizer for x in self._stepped) and not ids.isdisjoint(self._updated)

    def _meet(self, optimizer: Optimizer, ids: set[int]) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._held = {id(x) for known in self._known for x in parameters_of(known)}
        self._held |= ids


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]
