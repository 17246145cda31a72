"""Knows the optimizers of a loop, and the lines that set them up."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Set
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorscope.record.steps import Site
from tensorscope.torch_compat import loop_patches
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.training.iterations import parameters_of

_REMEMBERED = 8


class OptimizerRegistry:
    """Notes where each optimizer and scheduler is made, for those that are made in the watch."""

    def __init__(self) -> None:
        self.made_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self.scheduled_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._latest: deque[tuple[str, set[int]]] = deque(maxlen=_REMEMBERED)

    def start(self, undo: UndoStack, here: Callable[[], Site]) -> None:
        def make(original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.made_at[optimizer] = here()
            self.meet(optimizer)

        def schedule(original: Any, scheduler: LRScheduler, /, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            self.scheduled_at[scheduler.optimizer] = here()

        loop_patches.OPTIMIZER_INIT.hold(undo, make)
        loop_patches.SCHEDULER_INIT.hold(undo, schedule)

    def meet(self, optimizer: Optimizer) -> None:
        """The loop has made or used it."""
        if optimizer not in self._met:
            self._met.add(optimizer)
            self._latest.append((type(optimizer).__name__, set(map(id, parameters_of(optimizer)))))

    def kind_holding(self, ids: Set[int]) -> str:
        """The class of one that has been met with any of these parameters, be it gone by now."""
        return next((kind for kind, own in reversed(self._latest) if not own.isdisjoint(ids)), "")

    def site_of(self, optimizer: Optimizer | None, otherwise: Site) -> Site:
        return otherwise if optimizer is None else self.made_at.get(optimizer, otherwise)


def optimizers_holding(ids: Set[int]) -> list[Optimizer]:
    """Those of the whole process that have any of these parameters, whether or not they have
    stepped. It searches the heap, so it is for when a finding depends on it."""
    kinds = (Optimizer, *loop_patches.subclasses(Optimizer))
    alive = (x for x in gc.get_referrers(*kinds) if issubclass(type(x), Optimizer))
    ready = (x for x in alive if "param_groups" in vars(x))  # a wrapper only has a property
    return [x for x in ready if not ids.isdisjoint(map(id, parameters_of(x)))]
