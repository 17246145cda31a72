"""Clean-up that one interrupt cannot cut short.

Python can raise a `KeyboardInterrupt` on entry to any function, `__exit__` included, so an
`ExitStack` or a `finally` may never get to do its work. A `with` statement, though, lets go of its
`__exit__` however it ends, and a weak reference sees that happen.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from tensorscope.record.exceptions import traceback_entries

Exit = Callable[[type[BaseException] | None, BaseException | None, TracebackType | None], None]

_GENERATOR_EXIT = type(contextlib.contextmanager(iter)(())).__exit__.__code__


class ExitThrough:
    """The `__exit__` of a context manager whose clean-up is on an `UndoStack`."""

    def __init__(self, stack_of: Callable[[Any], "UndoStack"]) -> None:
        self._stack_of = stack_of

    def __get__(self, manager: object, kind: type) -> Exit:
        return self._unbound if manager is None else self._stack_of(manager).guarded_exit()  # type: ignore[return-value]

    def _unbound(self, manager: object, kind: object, error: Any, traceback: object) -> None:
        self._stack_of(manager).close(error)


class UndoStack:
    """Callbacks that run last first when a `with` block ends.

    Add each before the change that it undoes. It must be harmless if that change was never made,
    and if it runs twice: one that is interrupted is called again. Unlike a generator's context
    manager, this never writes to the user's exception, which may be frozen.

    Attributes:
        error: While the callbacks run, what ended the block.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._callbacks: list[tuple[Callable[[], object], bool]] = []
        self._guard: weakref.ref[Exit] | None = None

    def callback(self, function: Callable[..., object], /, *args: Any) -> None:
        self._callbacks.append((functools.partial(function, *args), True))

    def callback_once(self, function: Callable[..., object], /, *args: Any) -> None:
        """For work that is no clean-up, which the user may well want to interrupt."""
        self._callbacks.append((functools.partial(function, *args), False))

    def close(self, error: BaseException | None = None) -> None:
        """Run every callback, whatever the others raise."""
        try:
            self._unwind(error)
        except Exception:
            self.close(error)  # the callback that failed has been dropped
            raise
        except BaseException as interrupt:
            self._unwind(interrupt if error is None else error)
            raise

    def guarded_exit(self) -> Exit:
        exit_ = functools.partial(self._exit)
        if not self._callbacks:  # a `with` statement asks before it enters
            self._guard = weakref.ref(exit_, self._abandoned)
        return exit_

    def __enter__(self) -> Self:
        return self

    __exit__ = ExitThrough(lambda self: self)

    def _exit(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _abandoned(self, reference: object) -> None:
        self.close(KeyboardInterrupt())

    def _unwind(self, error: BaseException | None) -> None:
        self.error, callbacks = error, self._callbacks
        if error is not None and not isinstance(error, Exception):
            _close_abandoned_generators(error)
        while callbacks:
            callback, is_repeatable = callbacks[-1]
            height = len(callbacks) - 1
            if not is_repeatable:
                del callbacks[height:]
            try:
                callback()
            except Exception:
                del callbacks[height:]
                raise
            del callbacks[height:]
        self.error = self._guard = None


def _close_abandoned_generators(interrupt: BaseException) -> None:
    """A `contextmanager` that was interrupted on its way out would finish only once the traceback
    is gone. Torch has one that then pushes the tracer back on the stack of function modes."""
    for entry in traceback_entries(interrupt):
        if entry.tb_frame.f_code is _GENERATOR_EXIT:
            manager = entry.tb_frame.f_locals.get("self")
            if manager is not None and not manager.gen.gi_running:
                manager.gen.close()
