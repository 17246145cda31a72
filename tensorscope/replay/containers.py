"""Whatever holds state that a call can change, and how to copy, compare and restore that.

Besides lists, dicts, sets and deques these are random generators and arrays. An object is its
`__dict__`, and what keeps its members elsewhere is shown as a mapping.
"""

import operator
import random
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorscope.torch_compat.global_state import same_rng_state

Container = Any

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)

_ABSENT, _WHOLE = object(), object()


class Attributes(MutableMapping[str, Any]):
    """Some attributes of an object that has no `__dict__` for them: slots, a class, TorchScript."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self._owner, self._names = owner, list(names)

    def __getitem__(self, name: str) -> Any:
        if (member := getattr(self._owner, name, _ABSENT)) is _ABSENT:
            raise KeyError(name)
        return member

    def __setitem__(self, name: str, member: Any) -> None:
        is_slot = not isinstance(self._owner, type | torch.nn.Module)
        (object.__setattr__ if is_slot else setattr)(self._owner, name, member)  # it may be frozen

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def copy(self) -> dict[str, Any]:
        owner = self._owner
        return {k: x for k in self._names if (x := getattr(owner, k, _ABSENT)) is not _ABSENT}


class Variables(MutableMapping[str, Any]):
    """The variables outside a function that its code names: in its closure, and globals."""

    def __init__(self, function: FunctionType, global_names: Iterable[str]) -> None:
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))
        self._globals = function.__globals__
        self._names = [*self._cells, *(x for x in global_names if x not in self._cells)]

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals[name]
        except ValueError:  # not yet assigned
            raise KeyError(name) from None

    def __setitem__(self, name: str, member: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = member
        else:
            self._globals[name] = member

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def copy(self) -> dict[str, Any]:
        return {k: x for k in self._names if (x := self.get(k, _ABSENT)) is not _ABSENT}


_COPYING = (dict, Attributes, Variables)


class Change(NamedTuple):
    """One member of a mapping, or the whole of another container, as it used to be."""

    container: Container
    key: Any
    old: Any

    def inverse(self) -> "Change":
        """What `undo` is about to replace."""
        container, key, _ = self
        if key is _WHOLE:
            return Change(container, key, contents(container))
        now = _base(container).__getitem__(container, key) if key in container else _ABSENT
        return Change(container, key, now)

    def is_undone(self) -> bool:
        """Whether the container is as it used to be, in this respect."""
        if self.key is _WHOLE:
            return not any(changes(self.container, self.old))
        return self.inverse().old is self.old

    def undo(self) -> None:
        container, key, old = self
        if key is _WHOLE:
            _overwrite(container, old)
        elif old is not _ABSENT:
            _base(container).__setitem__(container, key, old)
        elif key in container:
            _base(container).__delitem__(container, key)


def contents(container: Container) -> Any:
    """A shallow copy of what it holds: a dict for any mapping, a list for any other collection."""
    if type(container) in _COPYING:
        return container.copy()
    if isinstance(container, list | set | deque | bytearray):
        return list(container)
    if isinstance(container, np.ndarray):
        return container.copy()
    if isinstance(container, GENERATORS):
        return _generator_state(container)
    return dict(_base(container).items(container))


def changes(container: Container, old: Any) -> Iterator[Change]:
    """How a container differs from its earlier `contents`."""
    if type(container) in _COPYING:
        yield from _member_changes(container, old)
    elif isinstance(container, np.ndarray):
        if container.shape == old.shape and container.tobytes() != old.tobytes():
            yield Change(container, _WHOLE, old)
    elif isinstance(container, GENERATORS):
        if not same_rng_state(_generator_state(container), old):
            yield Change(container, _WHOLE, old)
    elif isinstance(old, list):
        if len(container) != len(old) or not identical(container, old):
            yield Change(container, _WHOLE, old)
    else:
        yield from _member_changes(container, old)


def restore(container: Container, old: Any) -> None:
    """Give it its earlier `contents`. It is not written to if it has them."""
    for change in list(changes(container, old)):
        change.undo()


def truncate(container: Container, length: int) -> None:
    """Drop what has been added to a list or dict since it was this long."""
    while len(container) > length:
        list.pop(container) if isinstance(container, list) else _base(container).popitem(container)


def swap(container: Container, key: Any, old: object, new: object) -> None:
    """Put `new` under the key or index, if `old` is still there."""
    if isinstance(container, list | deque):
        if key < len(container) and container[key] is old:
            container[key] = new
    elif key in container and _base(container).__getitem__(container, key) is old:
        Change(container, key, new).undo()


def live_members(container: list[Any] | dict[Any, Any]) -> Collection[Any]:
    """A view of the members of a list or dict, in order."""
    members: Collection[Any] = (
        container if isinstance(container, list) else _base(container).values(container)
    )
    return members


def identical(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
    return all(map(operator.is_, ours, theirs))


def _member_changes(container: Container, old: dict[Any, Any]) -> Iterator[Change]:
    now = container if type(container) is dict else contents(container)
    if len(now) == len(old) and identical(now.values(), old.values()) and identical(now, old):
        return
    if isinstance(container, dict) and not identical(filter(old.__contains__, now), old):
        yield Change(container, _WHOLE, old)  # the order counts, as in an LRU cache
        return
    for key in (*old, *(key for key in now if key not in old)):
        if now.get(key, _ABSENT) is not (member := old.get(key, _ABSENT)):
            yield Change(container, key, member)


def _base(mapping: Container) -> Any:
    """A subclass of dict may refuse to change, or do more than change."""
    if isinstance(mapping, dict):
        return OrderedDict if isinstance(mapping, OrderedDict) else dict
    return type(mapping)


def _overwrite(container: Container, old: Any) -> None:
    if isinstance(container, list | bytearray):
        container[:] = old
    elif isinstance(container, set | deque):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(old)
    elif isinstance(container, dict):
        base = _base(container)
        base.clear(container)
        for key, member in old.items():
            base.__setitem__(container, key, member)
    elif isinstance(container, np.ndarray):
        container[...] = old
    elif isinstance(container, np.random.BitGenerator):
        container.state = old
    elif isinstance(container, random.Random):
        container.setstate(old)
    else:
        container.set_state(old)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
