"""Gives a deeply nested model back the stack that the tracer's own frames take."""

import sys
import threading

SHALLOW = 16  # nested module calls; few models go deeper
_FRAMES_PER_CALL = 2  # the wrap of `Module.__call__`, and `run_call`
_FRAMES_AT_THE_TOP = 60  # for setting a run up, and for the observers of one op


class RecursionLimit:
    """Python's limit, raised by no more than is ours, so that a runaway recursion still fails."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._extra: dict[object, int] = {}
        self._base: int | None = None

    def make_room(self, user: object, depth: int) -> None:
        with self._lock:
            self._base = self._base or sys.getrecursionlimit()
            self._extra[user] = _FRAMES_AT_THE_TOP + _FRAMES_PER_CALL * depth
            sys.setrecursionlimit(self._base + max(self._extra.values()))

    def release(self, user: object) -> None:
        with self._lock:
            self._extra.pop(user, None)
            if self._base is not None and not self._extra:
                sys.setrecursionlimit(self._base)
                self._base = None


recursion_limit = RecursionLimit()
