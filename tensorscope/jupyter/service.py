"""Answers a front end's requests, and tells every front end when what it shows has changed.

A request is `{id, method, params}`, and `method` names a function of `panels/`. The kernel sends
`{started: id}` when its turn has come, and then `{id, result}` or `{id, error}`. A push is
`{state}`. `extension/src/protocol.ts` has the types. The scheduler runs one request at a time.
"""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorscope.errors import TensorscopeError
from tensorscope.jupyter import staleness
from tensorscope.jupyter.panels import (
    compare,
    extraction,
    findings,
    graph,
    hooks,
    model,
    stepper,
    steps,
    tensor,
)
from tensorscope.jupyter.scheduler import scheduler
from tensorscope.jupyter.viewer import Viewer
from tensorscope.loading.files import UntrustedFileError

PROTOCOL = 3  # the sidebar and the kernel can come from different environments
Send = Callable[[dict[str, Any], Sequence[bytes]], None]

_REQUESTS: dict[str, Callable[..., Any]] = {
    f"{panel.__name__.rpartition('.')[2]}.{function.__name__}": function
    for panel in (compare, extraction, findings, graph, hooks, model, stepper, steps, tensor)
    for function in panel.REQUESTS
}
_connected: list["Service"] = []


class Service:
    """The kernel's end of the conversation with one front end."""

    def __init__(self, viewer: Viewer, send: Send) -> None:
        self.viewer, self._send = viewer, send
        self._state: dict[str, Any] | None = None
        self.frozen: str | None = None  # what to show from now on, in place of the views

    def handle(self, message: Mapping[str, Any]) -> None:
        """Answer a request, after pushing whatever state it has changed."""
        reply, buffers = dict[str, Any](error=_message(KeyboardInterrupt())), list[bytes]()
        try:
            self._send({"started": message["id"]}, [])
            reply, buffers = self._answer(message["method"], message.get("params", {}))
            sys.stdout.flush()  # the front end listens for a request's output until its reply
            sys.stderr.flush()
            _push_states()
        finally:  # or an interrupt would leave the front end waiting
            self._send({"id": message["id"], **reply}, buffers)

    def close(self) -> None:
        """Push nothing more, until the front end connects again."""
        _connected[:] = [service for service in _connected if service is not self]
        self._state = None
        self.viewer.clear_cache()

    def push_state(self) -> None:
        """Send the state if it has changed. Finding it may replay the model."""
        try:
            frozen = {"protocol": PROTOCOL, "frozen": self.frozen}
            state = _state(self.viewer) if self.frozen is None else frozen
        except (Exception, KeyboardInterrupt) as error:
            state = {"protocol": PROTOCOL, "failure": _message(error)}
        if state != self._state:
            self._state = state
            self._send({"state": state}, [])

    def _answer(self, method: str, params: Mapping[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
        if method == "connect":  # a view has appeared, or its page was reloaded
            self.close()
            _connected.append(self)
            return {"result": None}, []
        try:
            result = _REQUESTS[method](self.viewer, **params)
        except (Exception, KeyboardInterrupt, SystemExit) as error:  # a comm would swallow it
            return {"error": _message(error)}, []
        return ({}, [result]) if isinstance(result, bytes) else ({"result": result}, [])


def after_cell(result: object) -> None:
    """Bring the front ends up to date: a cell may change anything, even a cached tensor."""
    for service in _connected:
        service.viewer.clear_cache()
    staleness.note_current()
    if _connected:
        scheduler.submit(_push_states)  # a cell on another subshell may still be running


def _push_states() -> None:
    for service in _connected:
        service.push_state()


def _state(viewer: Viewer) -> dict[str, Any]:
    selection = viewer.selection
    return {
        "protocol": PROTOCOL,
        "version": viewer.version,
        "scope": model.state(),
        "hooks": hooks.state(),
        "graphHooks": hooks.graph_state(viewer),
        "debugger": stepper.state(viewer),
        "trace": steps.state(viewer),
        "comparison": compare.state(),
        "bisection": compare.plan_state(),
        "selection": {"step": selection.step, "node": selection.node, "kept": selection.kept},
    }


def _message(error: BaseException) -> str:
    if isinstance(error, UntrustedFileError):  # a click is too little to run a file's code
        advice = f"load it in a cell: `%tensorscope load {str(error.path)!r} --trust`"
        return f"{error.path} {error.reason}. If you trust its source, {advice}."
    if isinstance(error, TensorscopeError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return "".join(traceback.format_exception_only(error)).strip()[:2000]
