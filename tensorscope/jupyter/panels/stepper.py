"""Where the debugger is, its buttons and its breakpoints."""

import contextlib
import reprlib
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, TypedDict

import torch

from tensorscope.api import scope as scopes
from tensorscope.api.debugger import Debugger, session_of, trace_now
from tensorscope.api.trace import run_of
from tensorscope.errors import UsageError
from tensorscope.jupyter import staleness
from tensorscope.jupyter.options import unquoted
from tensorscope.jupyter.panels.serialization import Place, ValueText, place_json, value_json
from tensorscope.jupyter.viewer import Viewer, scope_with, serial
from tensorscope.record.notation import dtype_text, shape_text, shortened
from tensorscope.session.workspace import workspace
from tensorscope.stepping.breakpoints import NONFINITE
from tensorscope.tracing.sites import frame_site
from tensorscope.views.reports.debugger import excerpt_of, position_of, reasons_of, tensors_of

Move = Literal["step", "next", "into", "out", "back", "resume", "reverse", "stop"]

_MOVES: dict[Move, Callable[[Debugger], object]] = {
    "step": Debugger.step,
    "next": Debugger.next,
    "into": Debugger.into,
    "out": Debugger.out,
    "back": Debugger.back,
    "resume": Debugger.resume,
    "reverse": lambda debugger: debugger.resume(backwards=True),
    "stop": Debugger.stop,
}
_MAX_LOCALS = 50


class OpenCall(TypedDict):
    """A module that has been entered, and its class."""

    module: str
    kind: str


class BreakpointState(TypedDict):
    """A breakpoint. `text` has its pattern and its condition."""

    number: int
    enabled: bool
    text: str


class DebuggerState(TypedDict):
    """Each line of `source` is its number, its text and whether it is the current one."""

    id: int
    subject: str
    stale: str
    title: str
    where: str
    reasons: list[str]
    done: bool
    stopped: bool
    stack: list[OpenCall]
    place: Place | None
    source: list[tuple[int, str, bool]]
    tensors: list[tuple[str, ValueText]]
    locals: list[tuple[str, str]]
    breakpoints: list[BreakpointState]


def state(viewer: Viewer) -> DebuggerState | None:
    """The debugger's position, frame and breakpoints."""
    if (debugger := viewer.debugger) is None:
        return None
    session = session_of(debugger)
    frame = session.pause.frame if session.pause else None
    title, where = position_of(session)
    calls = session.pause.event.call.stack() if session.pause and session.pause.event.call else []
    place = place_json(frame_site(frame)) if frame else None
    return {
        "id": serial(debugger),
        "subject": staleness.subject_of(session.run),
        "stale": _why_stale(viewer, debugger),
        "title": title,
        "where": where,
        "reasons": [reason.strip("[]") for reason in reasons_of(session)],
        "done": session.pause is None,
        "stopped": session.stopped,
        "stack": [{"module": call.path, "kind": call.kind} for call in calls if call.kind],
        "place": place,
        "source": [(n, text[:400], here) for n, text, here in excerpt_of(frame)],
        "tensors": [(label, value_json(x)) for label, x in tensors_of(session)],
        "locals": _locals(frame) if place else [],
        "breakpoints": [
            {"number": x.number, "enabled": x.enabled, "text": _condition(x)}
            for x in session.breakpoints
        ],
    }


def move(viewer: Viewer, how: Move) -> None:
    """Move the debugger."""
    debugger = _debugger(viewer)
    workspace.announce(debugger)
    workspace.announce(debugger.trace)
    staleness.before_users_code()
    _MOVES[how](debugger)


def add(viewer: Viewer, pattern: str, nonfinite: bool = False) -> None:
    """Set a breakpoint at a pattern, at NaN and inf, or at both together."""
    pattern = unquoted(pattern.strip())
    if not (pattern or nonfinite):
        raise UsageError("Type a pattern, such as *.attn.")
    _debugger(viewer).break_at(pattern or "*:*", when=NONFINITE if nonfinite else None)


def run_to(viewer: Viewer, pattern: str, step: int | None = None) -> None:
    """Break there. If nothing is paused, the trace's call is made again, up to that point.

    An op gives its `step`, since its pattern may fit an earlier op of its module too.
    """
    if paused := viewer.paused:
        if pattern not in map(_condition, session_of(paused).breakpoints):
            paused.break_at(pattern)
        return
    model, (args, kwargs) = run_of(viewer.require_trace()).require_replayer().first_call()
    setup = viewer.graph_setup
    scope = scope_with(setup) if setup and setup.loaded.model is model else scopes.load(model)
    staleness.before_users_code()
    debugger = scope.debug(*args, **kwargs)
    viewer.follow(debugger)
    if step is not None:
        debugger.goto(step)
    debugger.break_at(pattern)
    if step is None:
        debugger.resume()


def change(viewer: Viewer, number: int, enabled: bool | None) -> None:
    """Enable or disable a breakpoint, or with None remove it."""
    for point in (x for x in _debugger(viewer).breakpoints if x.number == number):
        if enabled is None:
            point.remove()
        else:
            point.enabled = enabled


def copy_breakpoints(earlier: Debugger, debugger: Debugger) -> None:
    """Set them again in a new call. One that fits nothing in the model as it is now is dropped."""
    for point in session_of(earlier).breakpoints:
        selector = point.target.selector
        with contextlib.suppress(UsageError):
            debugger.break_at(
                [x.text for x in selector.patterns],
                when=point.when,
                hit=point.hit,
                on="entry" if point.on_entry else "return",
                exclude=[x.text for x in selector.excluded],
            ).enabled = point.enabled


def _why_stale(viewer: Viewer, debugger: Debugger) -> str:
    if viewer.is_inline:
        return ""
    trace = trace_now(debugger)
    later = "" if trace is viewer.trace else "The other sections show a later run."
    return staleness.why_run_is_stale(trace) or later


def _debugger(viewer: Viewer) -> Debugger:
    if viewer.debugger is None:
        raise UsageError("Nothing is being debugged. Press Debug first.")
    return viewer.debugger


def _condition(trap: Any) -> str:
    parts = [str(trap.target.selector), "on entry" if trap.on_entry else ""]
    parts += [f"when {getattr(trap.when, '__name__', trap.when)}" if trap.when else ""]
    return " ".join(filter(None, [*parts, f"on hit {trap.hit}" if trap.hit else ""]))


def _locals(frame: FrameType | None) -> list[tuple[str, str]]:
    variables = list(frame.f_locals.items()) if frame else []
    return [(name, shortened(_brief(value), 120)) for name, value in variables[:_MAX_LOCALS]]


def _brief(value: object) -> str:
    """It never calls a `__repr__` of the user's, which could be slow or raise."""
    if isinstance(value, torch.Tensor):
        return f"{shape_text(None if value.is_nested else value.shape)} {dtype_text(value.dtype)}"
    if type(value) in (bool, int, float, str, type(None), torch.dtype, torch.device):
        return reprlib.repr(value)
    if isinstance(value, tuple) and all(type(x) is int for x in value):
        return shape_text(value)
    if type(value) in (tuple, list, dict) and isinstance(value, tuple | list | dict):
        return f"{type(value).__name__} of {len(value)}"
    return type(value).__name__


STATE = {"debugger": state}
REQUESTS = (move, add, run_to, change)
