"""Keeps callbacks from firing twice when the pass goes back."""

from typing import Any

from tensorscope.hooks.edits import Edit
from tensorscope.stepping.history import PassHistory
from tensorscope.stepping.pauser import Pauser
from tensorscope.tracing.observer import PointObserver
from tensorscope.tracing.tracer import Tracer


class HookEditReplayer(PointObserver):
    """Makes the callbacks' edits again during a replay, in which the callbacks are muted."""

    def __init__(self, history: PassHistory, pauser: Pauser) -> None:
        self._history, self._pauser = history, pauser

    def listens(self, event: str) -> bool:
        return bool(self._history.hook_edits) and super().listens(event)

    def note(self, name: str, side: str, edit: Edit) -> None:
        self._history.hook_edits.setdefault((self._pauser.moment, name, side), []).append(edit)

    def at(self, tracer: Tracer, kind: str, name: str, side: str, payload: Any) -> Any:
        if self._pauser.recording.hooks.muted:
            for edit in self._history.hook_edits.get((self._pauser.moment, name, side), ()):
                payload = self._pauser.recording.edits.remake(tracer, name, side, payload, edit)
        return payload
