"""How a process-wide replacement is shared among its users, and taken back."""

import threading
from collections.abc import Callable
from typing import Any

from tensorscope.torch_compat.undo import UndoStack

_INHERITED = object()


class Patch:
    """A replacement of one attribute, in place from its first user until after its last.

    Acquiring and releasing can be repeated, which finishes a call that was interrupted.
    """

    def __init__(self, owner: Callable[[], Any], name: str, wrap: Callable[[Any], Any]) -> None:
        """`owner` is asked only when needed, and `wrap` makes the replacement from the original."""
        self._owner, self._name, self._wrap = owner, name, wrap
        self._lock = threading.RLock()
        self._uses: list[tuple[object, object]] = []
        self._saved: tuple[Any, Any] | None = None  # the owner, and what it had of its own

    def hold(self, undo: UndoStack) -> None:
        """Keep it in place until the stack closes."""
        user = object()
        undo.callback(self.release, user)
        self.acquire(user)

    def acquire(self, user: object, purpose: object = None) -> None:
        with self._lock:
            self._uses.append((user, purpose))
            if self._saved is None:
                owner, name = self._owner(), self._name
                holders = getattr(owner, "__mro__", (owner,))
                replacement = self._wrap(next(vars(x)[name] for x in holders if name in vars(x)))
                self._saved = owner, vars(owner).get(name, _INHERITED)
                setattr(owner, name, replacement)

    def release(self, user: object, purpose: object = None) -> None:
        """With no purpose, for all of them."""
        with self._lock:
            self._uses = [x for x in self._uses if x[0] is not user or purpose not in (None, x[1])]
            if not self._uses and self._saved is not None:
                owner, original = self._saved
                if original is not _INHERITED:
                    setattr(owner, self._name, original)
                elif self._name in vars(owner):
                    delattr(owner, self._name)
                self._saved = None

    def users(self) -> list[object]:
        return [user for user, _ in self._uses]

    def purposes(self, user: object) -> list[object]:
        return [purpose for other, purpose in self._uses if other is user]
