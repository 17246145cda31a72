"""What one front end is looking at."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tensorscope.api.debugger import Debugger, session_of, trace_now
from tensorscope.api.graph import Graph, graph_setup
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.errors import UsageError
from tensorscope.jupyter.current import current
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import ViewSelection, workspace

T = TypeVar("T")

_serials = itertools.count(1)
_serials_by_id: dict[int, int] = {}


def serial(thing: object) -> int:
    """A number for an object that, unlike its id, is never given to another."""
    if id(thing) not in _serials_by_id:
        _serials_by_id[id(thing)] = next(_serials)
        weakref.finalize(thing, _serials_by_id.pop, id(thing))
    return _serials_by_id[id(thing)]


def scope_with(setup: Setup) -> Scope:
    """The current scope if this is its setup, and otherwise one that shares the setup's hooks."""
    scope = current.scope
    if scope is not None and setup_of(scope).origin is setup.origin:
        return scope
    return Scope(replace(setup, input_note=""))


class Viewer:
    """One front end's view: of the workspace for the sidebar, of one object for a widget.

    It keeps neither alive.
    """

    def __init__(self, shown: object = None) -> None:
        self._own = None if shown is None else weakref.ref(shown)
        self._started: Callable[[], Debugger | None] = lambda: None
        self._cache: dict[str, tuple[object, Any]] = {}

    @property
    def is_inline(self) -> bool:
        """Whether it is a widget's."""
        return self._own is not None

    @property
    def shown(self) -> object:
        """A widget's object, or the debugger that it has started until that is stopped."""
        started = self._started()
        if started is not None and not session_of(started).stopped:
            return started
        return self._own() if self._own else None

    @property
    def graph_setup(self) -> Setup | None:
        """The model and hooks that the graph in view is of. None if it has no model to load."""
        source = self.graph_source
        setup = (
            graph_setup(source) if isinstance(source, Graph) else source and run_of(source).setup
        )
        return setup if setup and setup.origin else None

    def follow(self, debugger: Debugger) -> None:
        """Show a debugger that this view has started."""
        self._started = weakref.ref(debugger)

    @property
    def debugger(self) -> Debugger | None:
        """The debugger in view, if there is one."""
        shown = self.shown if self.is_inline else current.debugger
        return shown if isinstance(shown, Debugger) else None

    @property
    def trace(self) -> Trace | None:
        """The trace in view. A debugger's changes whenever it rewinds."""
        shown = self.shown if self.is_inline else current.untraced_onnx or current.trace
        if isinstance(shown, Debugger):
            return trace_now(shown)
        return shown if isinstance(shown, Trace) else None

    @property
    def graph_source(self) -> Trace | Graph | None:
        """What the graph is drawn from: a trace, or an ONNX file that has not run."""
        shown = (
            self.shown if self.is_inline else current.untraced_onnx and current.untraced_onnx.graph
        )
        return shown if isinstance(shown, Graph) else self.trace

    @property
    def version(self) -> str:
        """It changes whenever the steps, the findings or the graph may have."""
        source = self.graph_source
        if not isinstance(source, Trace):
            return "" if source is None else str(serial(source))
        run = run_of(source)
        gradients, paused = run.diagnosis.gradients, self.paused
        progress = (len(run.record.steps), run.finished, len(run.findings()))
        pause = paused and session_of(paused).pause
        moment = pause and pause.event.moment
        return f"{serial(source)} {progress} {moment} {gradients and serial(gradients)}"

    @property
    def paused(self) -> Debugger | None:
        """The debugger, if it is holding this trace."""
        debugger = self.debugger
        live = debugger and session_of(debugger)
        return (
            debugger
            if debugger and live and live.pause and trace_now(debugger) is self.trace
            else None
        )

    @property
    def selection(self) -> ViewSelection:
        """The user's choice. Without one, where the debugger is, or else the first finding."""
        version, trace = self.version, self.trace
        if workspace.selection.version == version or trace is None:
            return (
                workspace.selection if workspace.selection.version == version else ViewSelection("")
            )
        if self.paused and run_of(trace).record.steps:
            return ViewSelection(version, len(run_of(trace).record.steps) - 1)
        return ViewSelection(
            version, next((found.step for found in run_of(trace).findings()), None)
        )

    def select(self, step: int | None, node: str | None, kept: str | None) -> None:
        """The other views follow, so this also makes the trace the current one."""
        if self.trace is not None and self.trace is not current.trace:
            workspace.announce(self.trace)
        workspace.selection = ViewSelection(self.version, step, node, kept)

    def require_trace(self) -> Trace:
        """The trace in view. Raises `UsageError` if it has been freed."""
        if self.trace is None:
            raise UsageError("That trace is no longer in the kernel.")
        return self.trace

    def cached(self, topic: str, key: object, compute: Callable[[], T]) -> T:
        """The latest answer on a topic, while the key and the version stay the same."""
        stamp = (self.version, key)
        if topic not in self._cache or self._cache[topic][0] != stamp:
            self._cache.pop(topic, None)
            self._cache[topic] = (stamp, compute())
        answer: T = self._cache[topic][1]
        return answer

    def clear_cache(self) -> None:
        """Drop the cached answers, and the tensors that they hold."""
        self._cache.clear()
