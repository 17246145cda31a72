"""Takes back what an abandoned pass did to the user's own objects, so that it can start again.

Unlike the replay behind `trace.value`, the new pass is the real one: it has to end with the
user's buffers and KV cache as after one call. So these are put back in place, not copied. What
other cells did meanwhile has to stay, so the pass's changes are noted turn by turn.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from tensorscope.record.steps import ModuleCall
from tensorscope.replay.containers import (
    Container,
    changes,
    contents,
    identical,
    live_members,
    restore,
)
from tensorscope.replay.saved_tensors import SMALL
from tensorscope.replay.state import FOR_A_RERUN, State
from tensorscope.replay.writes import WriteLog
from tensorscope.torch_compat.internals import no_torch_function, unobserved, versions
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.tracer import Tracer

_EMPTY: tuple[dict[Any, Any], list[Any]] = {}, []
_AT_THE_START = replace(FOR_A_RERUN, objects=2000)
_AT_EACH_STEP = replace(_AT_THE_START, array_bytes=SMALL)


class Rewinder(WriteLog):
    """Notes what one pass changes in the user's objects, and can undo that in place."""

    def __init__(self, arguments: Arguments) -> None:
        self._stack = UndoStack()
        super().__init__(self._stack)
        self._state = State(_AT_EACH_STEP, lambda tensor, is_buffer: tensor)
        self._containers: list[Container] = []  # the lists and dicts
        self._copies: list[Any] = []  # as the last hand-over left them
        self._others: list[tuple[Container, Any]] = []  # generators, arrays and so on, likewise
        self._empty: list[Container] = []  # most are: torch's dicts of hooks
        self._views: list[Collection[Any]] = []  # of the members of each of the others, live
        self._members: list[Any] = []  # of all of them at that hand-over, in one row
        self._sizes: list[int] = []
        self._versions: list[int] = []  # of the written tensors, as the last turn left them
        self._others_wrote = False
        self._exposed: list[torch.Tensor] = []
        self._back_up_large_arrays(arguments)
        self._start_turn()
        self._include(*arguments)

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if target not in self._state:
            self._include(target)
        return arguments

    def before_exposure(self, tensor: torch.Tensor) -> None:
        """It may only be read, and then what other cells write to it has to stay."""
        with no_torch_function(), unobserved(), suppress(TypeError, RuntimeError):
            if tensor.nbytes <= SMALL and all(tensor is not x for x in self._exposed):
                array = tensor.detach().numpy()
                self._others.append((array, contents(array)))
                self._exposed.append(tensor)

    def begin_turn(self) -> None:
        self._start_turn()
        self._changed_containers()
        self._others = [(container, contents(container)) for container, _ in self._others]
        self._others_wrote |= self._versions != versions(self.written)

    def end_turn(self) -> None:
        self._versions = versions(self.written)
        with no_torch_function():
            for container, old in (*self._changed_containers(), *self._others):
                for change in changes(container, old):
                    self._turn.callback(change.undo)

    def rewind(self) -> bool:
        """Whether that overwrote what other cells had written to the same tensors."""
        self.begin_turn()
        with no_torch_function(), unobserved():
            self._stack.close()
        return self._others_wrote

    def _back_up_large_arrays(self, arguments: Arguments) -> None:
        """Those among the arguments are copied once, since a copy at each turn costs too much."""
        state = State(_AT_THE_START, lambda tensor, is_buffer: tensor)
        with no_torch_function():
            state.include(*arguments)
        for container, held in state.saved:
            if isinstance(container, np.ndarray) and container.nbytes > SMALL:
                self._stack.callback(restore, container, held)

    def _start_turn(self) -> None:
        """What is found changed at a turn's end is undone after the turn's own writes."""
        self._turn = UndoStack()
        self._stack.callback(self._turn.close)

    def _include(self, *roots: object) -> None:
        state = self._state
        with no_torch_function():
            state.include(*roots)
            self._watch([*(x for x, _ in state.saved if isinstance(x, list | dict)), *state.empty])
            self._others += [x for x in state.saved if not isinstance(x[0], list | dict)]
        state.saved, state.empty, state.parameters = [], [], []

    def _watch(self, containers: Iterable[Container]) -> None:
        for container in containers:
            self._containers.append(container)
            self._copies.append(
                contents(container) if container else _EMPTY[isinstance(container, list)]
            )
            if not container:
                self._empty.append(container)
                continue
            self._views.append(live_members(container))
            self._members += self._views[-1]
            self._sizes.append(len(self._views[-1]))

    def _changed_containers(self) -> Iterable[tuple[Container, Any]]:
        """If anything has changed, each container with what it held before.

        This looks at every attribute of the model twice a step, so the usual case loops in C.
        """
        sizes, members = list(map(len, self._views)), chain.from_iterable(self._views)
        if not any(self._empty) and sizes == self._sizes and identical(members, self._members):
            return ()
        containers, old = self._containers, self._copies
        self._containers, self._copies, self._empty = [], [], []
        self._views, self._members, self._sizes = [], [], []
        self._watch(containers)
        return zip(containers, old, strict=True)
