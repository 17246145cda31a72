"""What the user touched last, whether from Python, a magic, a widget or the sidebar."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from tensorscope.api.comparison import Comparison
    from tensorscope.api.debugger import Debugger
    from tensorscope.api.scope import Scope
    from tensorscope.api.trace import Trace

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """What every view of one trace or graph has in focus."""

    version: str  # of the thing that it was made in; it lapses when that moves on
    step: int | None = None
    node: str | None = None  # a node or cluster of the graph
    kept: str | None = None  # a name in `trace.tensors`


class _Current(Generic[T]):
    """A weak attribute of the workspace, whose listeners hear of each assignment."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, workspace: Workspace, owner: type) -> T | None:
        held = workspace.held.get(self._name)
        return held() if held else None

    def __set__(self, workspace: Workspace, current: T) -> None:
        workspace.held.pop(self._name, None)
        workspace.held[self._name] = weakref.ref(current)
        for listener in workspace.listeners:
            listener(current)


class Workspace:
    """It holds nothing alive, so that deleting a trace frees its memory. A listener can."""

    scope: _Current[Scope] = _Current()
    trace: _Current[Trace] = _Current()
    debugger: _Current[Debugger] = _Current()
    comparison: _Current[Comparison] = _Current()

    def __init__(self) -> None:
        self.listeners: list[Callable[[object], None]] = []  # each is told what becomes current
        self.selection = Selection("")
        self.held: dict[str, weakref.ref[Any]] = {}  # the latest last

    @property
    def unrun(self) -> Scope | None:
        """An ONNX file that was loaded after the latest trace. It has a graph already."""
        scope, order = self.scope, [*self.held]
        if scope is None or scope._setup.loaded.onnx is None or scope._setup.seen:
            return None
        if self.debugger is not None and self.debugger._setup is scope._setup:
            return None
        return scope if self.trace is None or order.index("scope") > order.index("trace") else None


workspace = Workspace()
