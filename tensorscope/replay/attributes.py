"""What a call does to the plain Python state of its modules.

Many models fill a cache or install hooks on their first call, and set a flag that says so. Taking
back the flag without the hooks would have them installed twice, so it is all or nothing.
"""

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

Container = list[Any] | dict[Any, Any]

_KINDS = frozenset((list, dict, OrderedDict))  # torch keeps hooks in the last
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class Change:
    """One member of a dict, or the whole of a list, as it used to be."""

    container: Container
    key: Any
    old: Any

    def undo(self) -> "Change":
        """Returns the change that this makes in turn."""
        container, key = self.container, self.key
        if isinstance(container, list):
            now, container[:] = list(container), self.old
            return Change(container, key, now)
        inverse = Change(container, key, container.get(key, _ABSENT))
        if self.old is _ABSENT:
            container.pop(key, None)
        else:
            container[key] = self.old
        return inverse


def containers_of(module: nn.Module) -> list[Container]:
    """The module's own attributes, and the lists and dicts among them."""
    if isinstance(module, LazyModuleMixin):
        return []  # it changes class when it makes its parameters, and cannot go back
    members = vars(module)
    return [members, *[x for x in members.values() if type(x) in _KINDS]]


def identical(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
    return all(map(operator.is_, ours, theirs))


def changes(container: Container, old: Any) -> Iterator[Change]:
    """How a container differs from an earlier copy of it."""
    if isinstance(container, list):
        if len(container) != len(old) or not identical(container, old):
            yield Change(container, None, old)
    elif len(container) != len(old) or not (
        identical(container.values(), old.values()) and identical(container, old)
    ):
        for key in container.keys() | old.keys():
            if container.get(key, _ABSENT) is not (member := old.get(key, _ABSENT)):
                yield Change(container, key, member)


class Attributes:
    """Notes what modules hold now, to tell later what has changed. Most containers are empty."""

    def __init__(self) -> None:
        self._empty: list[Container] = []
        self._filled: list[tuple[Container, Container]] = []

    def include(self, module: nn.Module) -> None:
        for container in containers_of(module):
            if container:
                self._filled.append((container, container.copy()))
            else:
                self._empty.append(container)

    def changes(self) -> list[Change]:
        pairs = [*self._filled, *((x, type(x)()) for x in filter(None, self._empty))]
        return [change for container, old in pairs for change in changes(container, old)]

    def restore(self) -> None:
        for change in self.changes():
            change.undo()


@contextmanager
def undone(made: Iterable[Change]) -> Iterator[None]:
    """Take the changes back for a while."""
    inverses = [change.undo() for change in made]
    try:
        yield
    finally:
        for inverse in reversed(inverses):
            inverse.undo()
