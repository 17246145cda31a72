"""Keeps callbacks from firing twice when the pass goes back."""

from typing import Any

from tensorscope.hooks.edits import Edit
from tensorscope.stepping.history import History
from tensorscope.stepping.pauser import Pauser
from tensorscope.tracing.observer import PointObserver
from tensorscope.tracing.tracer import Tracer


class HookRepeater(PointObserver):
    """While history repeats, callbacks are muted, and this makes the edits that they made."""

    def __init__(self, history: History, pauser: Pauser) -> None:
        self._history, self._pauser = history, pauser

    def listens(self, event: str) -> bool:
        return bool(self._history.by_hooks) and super().listens(event)

    def note(self, name: str, side: str, edit: Edit) -> None:
        self._history.by_hooks.setdefault((self._pauser.moment, name, side), []).append(edit)

    def at(self, tracer: Tracer, kind: str, name: str, side: str, payload: Any) -> Any:
        if self._pauser.run.hooks.muted:
            for edit in self._history.by_hooks.get((self._pauser.moment, name, side), ()):
                payload = self._pauser.run.edits.remake(tracer, name, side, payload, edit)
        return payload
