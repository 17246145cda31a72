"""What the user touched last, whether from Python, a magic, a widget or the sidebar."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class ViewSelection:
    """What every view of one trace or graph has in focus."""

    version: str  # of the trace or graph that it was made in, and is valid for
    step: int | None = None
    node: str | None = None  # a node or cluster of the graph
    kept: str | None = None  # a name in `trace.tensors`


class Workspace:
    """The latest scope, trace, debugger and comparison.

    It holds nothing alive, so that deleting a trace frees its memory. A listener can.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[object], None]] = []  # each is told what becomes current
        self.selection = ViewSelection("")
        self._held: dict[type, weakref.ref[object]] = {}  # the latest last

    def announce(self, current: T) -> T:
        """Make this the latest of its kind."""
        self._held.pop(type(current), None)
        self._held[type(current)] = weakref.ref(current)
        for listener in self.listeners:
            listener(current)
        return current

    def clear(self) -> None:
        """Forget what was latest."""
        self._held.clear()

    def latest(self, *kinds: type[T]) -> T | None:
        """The latest object of any of these kinds, if it is still alive."""
        for kind, reference in reversed(list(self._held.items())):
            if issubclass(kind, kinds):
                found = reference()
                return found if isinstance(found, kinds) else None
        return None


workspace = Workspace()
