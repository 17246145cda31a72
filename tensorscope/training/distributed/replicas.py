"""Finds replicas of a model whose weights differ between ranks.

Only a fact makes two models replicas: a DistributedDataParallel wrapper, or gradients that the
loop has made equal by itself. Shards and independent models have neither.
"""

import weakref
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensorscope.record.steps import Site
from tensorscope.replay.weights import WeightsChecksum
from tensorscope.torch_compat import data_parallel
from tensorscope.torch_compat.loop_patches import Interception
from tensorscope.torch_compat.process_groups import collectives_of, collectives_so_far, has_peers
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.distributed.replica_causes import OUT_OF_SYNC
from tensorscope.training.distributed.replica_comparison import ReplicaComparison
from tensorscope.training.distributed.replica_samples import (
    Line,
    PendingFingerprints,
    Sample,
    differing,
    is_due,
    measure,
)
from tensorscope.training.events import Backward, Call, Update

LOCAL_STEPS = 512  # local SGD averages the weights more often than this
_MAX_SEARCHES = 8  # of the heap, for the wrapper of a module that is called without it
_UPDATES_BY_HAND = 3  # SAM makes two between an optimizer's steps, and puts the weights back
_WRAPPING = Interception(lambda: DistributedDataParallel, "__init__")


class Replicas(Detector):
    """Compares the weights of a few iterations through the store, with no collective or wait."""

    checks = (OUT_OF_SYNC,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._wrapped: list[_Wrapped] = []  # in the order of their first calls, as on every rank
        self._by_hand: _ReducedByHand | None = None
        # The models that each of the loop's modules runs, and whether by their wrapper.
        self._runs: weakref.WeakKeyDictionary[nn.Module, list[tuple[_Wrapped, bool]]]
        self._runs, self._searches = weakref.WeakKeyDictionary(), 0

    def start(self, undo: UndoStack) -> None:
        def wrap(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            self._runs.clear()  # the loop may have called the module before
            original(*args, **kwargs)

        _WRAPPING.hold(undo, wrap)

    def before_call(self, call: Call) -> None:
        if not (call.trains and self.loop.job.has_joined and has_peers()):
            return
        if (runs := self._runs.get(call.module)) is None:
            runs = self._runs[call.module] = self._models_in(call.module)
        for model, by_wrapper in runs:
            model.before_call(call.site, by_wrapper)
        if self._by_hand is None and not self._wrapped:
            self._by_hand = _ReducedByHand(self.loop)

    def after_backward(self, backward: Backward) -> None:
        for model in self._models():
            model.after_backward(backward)

    def before_update(self, update: Update) -> None:
        for model in self._models():
            model.before_update(update)

    def after_update(self, update: Update) -> None:
        for model in self._wrapped:
            model.after_update(update)

    def finish(self) -> None:
        for model in self._models():
            model.finish()

    def _models(self) -> "list[_Wrapped] | list[_ReducedByHand]":
        return self._wrapped or ([self._by_hand] if self._by_hand else [])

    def _models_in(self, module: nn.Module) -> list[tuple["_Wrapped", bool]]:
        inside = [x for x in module.modules() if isinstance(x, DistributedDataParallel)]
        around = []
        if not inside and (ids := set(map(id, module.parameters()))):
            self._searches += 1
            known = [ddp for x in self._wrapped if (ddp := x.wrapper()) is not None]
            live = data_parallel.live_wrappers() if self._searches <= _MAX_SEARCHES else known
            around = [x for x in live if not ids.isdisjoint(map(id, x.parameters()))]
            places = {id(x): n for n, x in enumerate(module.parameters())}  # the heap has no order
            around.sort(key=lambda ddp: min(places.get(id(x), len(ids)) for x in ddp.parameters()))
        shared = [x for x in inside or around if x.process_group.size() > 1]
        return [(self._model_of(ddp), bool(inside)) for ddp in shared]

    def _model_of(self, ddp: DistributedDataParallel) -> "_Wrapped":
        if (known := next((x for x in self._wrapped if x.wrapper() is ddp), None)) is None:
            self._wrapped.append(known := _Wrapped(self.loop, ddp, len(self._wrapped)))
        return known


class _Wrapped(ReplicaComparison):
    """A model in DistributedDataParallel.

    Its clock counts backward passes, which a rank makes even if it never steps, and the group's
    collectives, which show when ranks with uneven inputs are at different batches.
    """

    def __init__(self, loop: Loop, ddp: DistributedDataParallel, number: int) -> None:
        ranks = torch.distributed.get_process_group_ranks(ddp.process_group)
        shapes = [(name, x.shape) for name, x in ddp.named_parameters()]
        super().__init__(loop, f"{number}/{zlib.crc32(repr((ranks, shapes)).encode())}", ranks)
        self.wrapper = weakref.ref(ddp)
        self._facts = Sample(loop.job.rank, 0, ("", 0))
        self._ids = set(map(id, ddp.parameters()))
        self._trained: set[int] = set()
        self._passes = self._updates_by_hand = self._local_steps = self._collectives = 0
        self._due: int | None = 0
        self._is_at_rest = True  # between two passes, a loop may move its weights for a while
        self._calls: set[bool] = set()  # since the last pass: whether each was by the wrapper
        self._routes: set[str] = set()  # of the passes since the last update
        self._after_update: WeightsChecksum | None = None  # while it may be local SGD

    def before_call(self, site: Site, by_wrapper: bool) -> None:
        if (ddp := self.wrapper()) is None:
            return
        self.loop.job.is_uneven |= data_parallel.has_joined(ddp)
        by_wrapper, facts = by_wrapper or data_parallel.is_inside(ddp), self._facts
        if not self._calls:
            facts.line = _line(site)
        facts.was_wrapper_called |= by_wrapper
        self._calls.add(by_wrapper)
        if self._due is not None and (self._is_at_rest or not facts.steps):
            self.is_settled |= not data_parallel.keeps_replicas_equal(ddp)
            if not self.is_settled and self.drift is None:
                self._sample(ddp, self._due)
            self._due = None

    def after_backward(self, backward: Backward) -> None:
        if self._calls and (ddp := self.wrapper()) is not None:
            self._passes += 1
            self._due = self._passes if is_due(self._passes) else self._due
            by_wrapper = "reduced" if ddp.require_forward_param_sync else "no_sync"
            self._routes.add(by_wrapper if True in self._calls else "bypass")
            self._calls, self._is_at_rest = set(), False
            self.poll()

    def before_update(self, update: Update) -> None:
        self._look_for_averaging()
        self._collectives = collectives_so_far()

    def after_update(self, update: Update) -> None:
        facts = self._facts
        if self.is_settled or not (own := [x for x in update.parameters if id(x) in self._ids]):
            return
        self._updates_by_hand = self._updates_by_hand + 1 if update.optimizer is None else 0
        if 0 < self._updates_by_hand < _UPDATES_BY_HAND:
            return
        routes, self._routes, self._is_at_rest = self._routes, set(), True
        if update.skipped:
            return
        self._trained.update(id(x) for x in own if id(x) in update.norms)
        facts.steps += not update.repeats
        facts.step_line, facts.rates = _line(update.site), update.rates
        is_local = bool(routes) and "reduced" not in routes
        if is_local and not facts.unreduced:
            facts.unreduced, facts.unreduced_line = max(routes), facts.line
            facts.unreduced_iteration = update.iteration
        if is_local or self.drift is not None:
            self.is_settled = collectives_so_far() != self._collectives  # the step averages them
            self._after_update = WeightsChecksum(own)
            self._local_steps += 1
        self.poll()
        if self._local_steps > LOCAL_STEPS:
            self.report()

    def finish(self) -> None:
        self._look_for_averaging()
        super().finish()

    def _look_for_averaging(self) -> None:
        """The loop has communicated, and has itself changed the weights since the last update."""
        before, self._after_update = self._after_update, None
        if before is not None and collectives_so_far() != self._collectives:
            self.is_settled |= not before.matches(WeightsChecksum(before.parameters))

    def _sample(self, ddp: DistributedDataParallel, number: int) -> None:
        if not self._facts.steps:  # no update has fetched the earlier samples, and none may come
            self.loop.readings.fetch()
        self._ids = set(map(id, ddp.parameters()))
        ignored = {id(x) for n, x in ddp.module.named_parameters() if n in ddp.parameters_to_ignore}
        weights = self.named(
            x for x in ddp.parameters() if x.requires_grad and id(x) not in ignored
        )
        wrapped = data_parallel.parameters_when_wrapped(ddp)
        wrapped_ids = set(map(id, wrapped))
        sample = replace(
            self._facts,
            iteration=self.loop.iterations.number,
            moment=(self._passes, collectives_of(ddp.process_group)),
            trained=[name for name, x in weights.items() if id(x) in self._trained],
            added=[name for name, x in weights.items() if id(x) not in wrapped_ids],
            unfrozen=sum(x.requires_grad for x in wrapped) - data_parallel.reduced_count(ddp),
        )
        self.put(number, sample, weights=measure(weights))


class _ReducedByHand(ReplicaComparison):
    """A model with no wrapper. Its ranks are replicas if the backward pass gave each other
    gradients, and the update gets the same on each."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop, "by hand", range(loop.job.world_size))
        self._own: PendingFingerprints = {}
        self._collectives = 0

    def after_backward(self, backward: Backward) -> None:
        if is_due(self.loop.iterations.number) and not self.is_settled:
            self._own = measure({name: x.grad for name, x in self.named(backward.leaves).items()})
            self._collectives = collectives_so_far()

    def before_update(self, update: Update) -> None:
        own, self._own = self._own, {}
        if own and collectives_so_far() != self._collectives:
            weights = self.named(x for x in update.parameters if x.grad is not None)
            line, number = _line(update.site), update.iteration
            self.put(
                number,
                Sample(self.loop.job.rank, number, line, [], {}, number, line, update.rates),
                weights=measure(weights),
                own_gradients=own,
                gradients=measure({name: x.grad for name, x in weights.items()}),
            )
        self.poll()

    def at_fault(self, first: Sample, second: Sample, names: list[str]) -> list[str]:
        ours, theirs = first.gradients, second.gradients
        are_equal = ours.keys() == theirs.keys() and not differing(ours, theirs)
        own = {name: x for name, x in first.own_gradients.items() if name in ours}
        is_reduced = any(map(any, ours.values())) and differing(own, second.own_gradients)
        return names if are_equal and is_reduced else []


def _line(site: Site) -> Line:
    own = site.own if site.own.file else site
    return own.file, own.line
