"""Answers a front end's requests, and tells every front end when what it shows has changed.

A request is `{id, method, params}`, and `method` names a function of `panels/`. The reply is
`{id, result}` or `{id, error}`, and a push is `{state}`. `extension/src/protocol.ts` has the types.
"""

import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorscope.errors import TensorscopeError
from tensorscope.jupyter.interrupting import interruptible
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
from tensorscope.jupyter.viewer import Subject

PROTOCOL = 1  # the sidebar and the kernel can come from different environments
Send = Callable[[dict[str, Any], Sequence[bytes]], None]

_REQUESTS: dict[str, Callable[..., Any]] = {
    f"{panel.__name__.rpartition('.')[2]}.{function.__name__}": function
    for panel in (compare, cutting, findings, graph, hooks, model, stepper, steps, tensor)
    for function in panel.REQUESTS
}
_open: list["Service"] = []
_lock = threading.RLock()  # JupyterLab 4.4 has comm handlers run on threads, beside a cell


class Service:
    def __init__(self, subject: Subject, send: Send) -> None:
        self._subject, self._send = subject, send
        self._state: dict[str, Any] | None = None

    def handle(self, message: Mapping[str, Any]) -> None:
        with _lock:
            if message["method"] == "connect":  # a view has appeared, or its page was reloaded
                self.close()
                _open.append(self)
                reply, buffers = dict[str, Any](result=None), list[bytes]()
            else:
                reply, buffers = self._answer(message["method"], message.get("params", {}))
            publish()
            self._send({"id": message["id"], **reply}, buffers)

    def close(self) -> None:
        with _lock:
            _open[:] = [service for service in _open if service is not self]
            self._state = None
            self._subject.forget()

    def _answer(self, method: str, params: Mapping[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
        try:
            with interruptible():
                result = _REQUESTS[method](self._subject, **params)
        except (Exception, KeyboardInterrupt) as error:  # a comm would swallow it
            return {"error": _message(error)}, []
        return ({}, [result]) if isinstance(result, bytes) else ({"result": result}, [])

    def _publish(self) -> None:
        try:
            state = _state(self._subject)
        except Exception as error:
            state = {"protocol": PROTOCOL, "failure": _message(error)}
        if state != self._state:
            self._state = state
            self._send({"state": state}, [])


def publish() -> None:
    with _lock:
        for service in _open:
            service._publish()


def cell_ran(result: object) -> None:
    """The cell may have changed anything, even the tensor that a view has in hand."""
    with _lock:
        for service in _open:
            service._subject.forget()
        publish()


def _state(subject: Subject) -> dict[str, Any]:
    selection = subject.selection
    return {
        "protocol": PROTOCOL,
        "version": subject.version,
        "scope": model.state(),
        "hooks": hooks.state(),
        "debugger": stepper.state(subject),
        "trace": steps.state(subject),
        "comparison": compare.state(),
        "selection": {"step": selection.step, "node": selection.node, "kept": selection.kept},
    }


def _message(error: BaseException) -> str:
    if isinstance(error, TensorscopeError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return "".join(traceback.format_exception_only(error)).strip()[:2000]
