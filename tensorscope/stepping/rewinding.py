"""Takes back what an abandoned pass did to the user's own objects, so that it can start again.

Unlike the replay behind `trace.value`, the new pass is the real one: it has to end with the
user's buffers and KV cache as after one call. So these are put back in place, not copied. What
other cells did meanwhile has to stay, so the pass's changes are noted turn by turn.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import nn

from tensorscope.record.steps import ModuleCall
from tensorscope.replay.attributes import Container, changes, containers_of, identical
from tensorscope.replay.verifier import Undoer
from tensorscope.torch_compat.internals import no_torch_function, unobserved, version
from tensorscope.torch_compat.nesting import containers_in
from tensorscope.tracing.module_names import root_module
from tensorscope.tracing.observer import Arguments
from tensorscope.tracing.tracer import Tracer


class Rewinder(Undoer):
    def __init__(self, arguments: Arguments) -> None:
        self._stack = ExitStack()
        super().__init__(self._stack)
        self._seen: dict[int, nn.Module] = {}
        self._containers: list[Container] = []
        self._copies: list[Container] = []  # as the last hand-over left them
        self._empty: list[Container] = []  # most are: torch's dicts of hooks
        self._views: list[Collection[Any]] = []  # of the members of each of the others, live
        self._members: list[Any] = []  # of all of them at that hand-over, in one row
        self._sizes: list[int] = []
        self._versions: list[int] = []  # of the written tensors, as the last turn left them
        self._others_wrote = False
        self._watch(containers_in(arguments))

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        module = root_module(target)
        if module is not None and id(module) not in self._seen:
            for member in module.modules():
                if id(member) not in self._seen:
                    self._watch(containers_of(member))
                self._seen[id(member)] = member
        return arguments

    def begin_turn(self) -> None:
        self._catch_up()
        self._others_wrote |= self._versions != list(map(version, self.written))

    def end_turn(self) -> None:
        self._versions = list(map(version, self.written))
        for container, old in self._catch_up():
            for change in changes(container, old):
                self._stack.callback(change.undo)

    def rewind(self) -> bool:
        """Whether that overwrote what other cells had written to the same tensors."""
        self.begin_turn()
        with no_torch_function(), unobserved():
            self._stack.close()
        return self._others_wrote

    def _watch(self, containers: Iterable[Container]) -> None:
        for container in containers:
            self._containers.append(container)
            self._copies.append(_copy(container))
            if not container:
                self._empty.append(container)
                continue
            self._views.append(container if isinstance(container, list) else dict.values(container))
            self._members += self._views[-1]
            self._sizes.append(len(self._views[-1]))

    def _catch_up(self) -> Iterable[tuple[Container, Container]]:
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


def _copy(container: Container) -> Container:
    return list(container) if isinstance(container, list) else dict(container)
