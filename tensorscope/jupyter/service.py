"""Answers a front end's requests, and tells every front end when what it shows has changed.

`protocol.py` has the messages. The scheduler runs one request at a time.
"""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorscope.errors import TensorscopeError
from tensorscope.jupyter import staleness
from tensorscope.jupyter.message_size import fitted
from tensorscope.jupyter.model_changes import model_changes
from tensorscope.jupyter.protocol import PROTOCOL, REQUESTS, STATE, Failed, Frozen, Reply, Started
from tensorscope.jupyter.scheduler import scheduler
from tensorscope.jupyter.viewer import Viewer
from tensorscope.loading.files import UntrustedFileError

Send = Callable[[Mapping[str, object], Sequence[bytes]], None]

_MAX_ERROR = 2000  # characters

_connected: list["Service"] = []


class Service:
    """The kernel's end of the conversation with one front end."""

    def __init__(self, viewer: Viewer, send: Send) -> None:
        self.viewer, self._send = viewer, send
        self._state: Mapping[str, object] = {}
        self.frozen: str | None = None  # what to show from now on, in place of the views

    def handle(self, message: Mapping[str, Any]) -> None:
        """Answer a request, after pushing whatever state it has changed."""
        key = message["id"]
        reply, buffers = Reply(id=key, error=_message(KeyboardInterrupt())), list[bytes]()
        try:
            self._send(Started(started=key), [])
            reply, buffers = self._answer(key, message["method"], message.get("params", {}))
            sys.stdout.flush()  # the front end listens for a request's output until its reply
            sys.stderr.flush()
            _push_states()
        finally:  # or an interrupt would leave the front end waiting
            self._send(reply, buffers)

    def close(self) -> None:
        """Push nothing more, until the front end connects again."""
        _connected[:] = [service for service in _connected if service is not self]
        self._state = {}
        self.viewer.clear_cache()

    def push_state(self) -> None:
        """Send the state if it has changed. Finding it may replay the model."""
        state: Mapping[str, object]
        try:
            if self.frozen is None:
                state = {"protocol": PROTOCOL} | {key: x(self.viewer) for key, x in STATE.items()}
            else:
                state = Frozen(protocol=PROTOCOL, frozen=self.frozen)
            state = fitted(state)
        except (Exception, KeyboardInterrupt) as error:
            state = Failed(protocol=PROTOCOL, failure=_message(error))
        if state != self._state:
            self._state = state
            self._send({"state": state}, [])

    def _answer(
        self, key: str, method: str, params: Mapping[str, Any]
    ) -> tuple[Reply, list[bytes]]:
        if method == "connect":  # a view has appeared, or its page was reloaded
            self.close()
            _connected.append(self)
            return Reply(id=key, result=None), []
        try:
            result = fitted(REQUESTS[method](self.viewer, **params))
        except (Exception, KeyboardInterrupt, SystemExit) as error:  # a comm would swallow it
            return Reply(id=key, error=_message(error)), []
        if isinstance(result, bytes):
            return Reply(id=key), [result]
        return Reply(id=key, result=result), []


def after_cell(result: object = None) -> None:
    """Bring the front ends up to date: a cell may change anything, even a cached tensor."""
    for service in _connected:
        service.viewer.clear_cache()
    staleness.after_users_code()
    if _connected:
        scheduler.submit(_push_states)  # a cell on another subshell may still be running
    _catch_up_later()


def _push_states() -> None:
    for service in _connected:
        service.push_state()
    _catch_up_later()


def _catch_up_later() -> None:
    """A walk over a model is then in front of no reply, and of no cell that is queued."""
    if model_changes.is_behind:
        scheduler.submit_when_quiet(_catch_up)


def _catch_up() -> None:
    if model_changes.catch_up():
        _push_states()


def _message(error: BaseException) -> str:
    if isinstance(error, UntrustedFileError):  # a click is too little to run a file's code
        advice = f"load it in a cell: `%tensorscope load {str(error.path)!r} --trust`"
        return f"{error.path} {error.reason}. If you trust its source, {advice}."
    if isinstance(error, TensorscopeError):
        return str(error)[:_MAX_ERROR]
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return "".join(traceback.format_exception_only(error)).strip()[:_MAX_ERROR]
