"""A loop calls the same modules again and again, and seldom replaces anything in them.

Seeing that nothing was replaced takes a tenth of the time that finding their state does.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from tensorscope.replay.containers import identical, live_members
from tensorscope.replay.state import AT_A_CALL, Member, State

_MAX_MODULES = 256  # those that refer to themselves do not die while they are in the cache


class ModuleState:
    """The state of a module, which snapshots share. It does not keep that module alive.

    Attributes:
        tensors: Those that the state's `Member`s stand for, each with whether it is a buffer.
    """

    def __init__(self, module: nn.Module) -> None:
        tensors: list[tuple[torch.Tensor, bool]] = []

        def keep(tensor: torch.Tensor, is_buffer: bool) -> Member:
            tensors.append((tensor, is_buffer))
            return Member(len(tensors) - 1)

        state = State(AT_A_CALL, keep)
        state.include(module)
        self.state, self.tensors = state, tensors
        self._views = _live_views(state) if all(x.is_leaf for x, _ in tensors) else None
        self._members = list(itertools.chain.from_iterable(self._views or ()))
        self._sized: list[Collection[Any]] = [*(self._views or ()), *(x for x, _ in state.lengths)]
        self._lengths = list(map(len, self._sized))
        state.seal()
        state.let_go_of(module)

    @property
    def is_reusable(self) -> bool:
        return self._views is not None

    def is_current(self) -> bool:
        """Whether every container still holds the very same objects."""
        return (
            self._views is not None
            and list(map(len, self._sized)) == self._lengths
            and not any(self.state.empty)
            and identical(itertools.chain.from_iterable(self._views), self._members)
        )


class StateCache:
    """The latest `ModuleState` of each module that is alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[nn.Module], ModuleState]] = {}

    def state_of(self, module: nn.Module) -> ModuleState:
        """Call it with torch functions off."""
        known, key = self._known, id(module)
        if key in known and (state := known[key][1]).is_current():
            return state
        known.pop(key, None)
        state = ModuleState(module)
        if state.is_reusable:
            if len(known) >= _MAX_MODULES:
                known.clear()
            known[key] = weakref.ref(module, lambda _: known.pop(key, None)), state
        return state

    def clear(self) -> None:
        self._known.clear()


def _live_views(state: State) -> list[Collection[Any]] | None:
    """What to iterate over to see all that the state has saved, as it is then. None if a part can
    change with no member being replaced, as an array or a generator can."""
    if any(isinstance(x, LazyModuleMixin) for x in state.modules):
        return None
    views: list[Collection[Any]] = []
    attributes = {id(vars(x)) for x in state.modules}
    for container in (*(x for x, _ in state.saved), *(x for _, x, _ in state.structure)):
        if isinstance(container, dict):
            views.append(live_members(container))
            if id(container) not in attributes:
                views.append(dict.keys(container))
        elif type(container) in (list, set, deque):
            views.append(container)
        else:
            return None
    return views
