"""A thread that takes turns with its caller.

A greenlet would leak `no_grad`, autocast and the tracer into the notebook. The turn is kept
in a variable, because an interrupt would put a pair of semaphores out of step.
"""

import ctypes
import threading
from collections.abc import Callable

from tensorscope.replay.random_states import RandomStates
from tensorscope.stepping.thread_state import ThreadState, cell_variables
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.observer import Stopped

_SECONDS_TO_REACH_AN_OP = 1  # for a stopped pass, before it is stopped where it is
_SECONDS_TO_UNWIND = 5  # more, for one that is stuck outside Python


class Worker:
    """Runs a pass in its own thread, and only while the caller waits for it."""

    def __init__(self, work: Callable[[], None], thread_state: ThreadState, seed: RngState) -> None:
        """The work draws from `seed` onwards, whatever is drawn elsewhere while it is paused."""
        self.finished = False
        self.interrupted = False  # the caller wants the turn back at the next chance
        self._seed = self._own_rng = self._caller_rng = seed
        self._random = RandomStates()
        self._has_thread = self._running = self._stopping = self._unwinding = False
        self._error: BaseException | None = None
        self._cell_variables = cell_variables()
        # Only the lock's own `__exit__` is no Python function, which an interrupt could skip.
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._thread = threading.Thread(
            target=thread_state.context.copy().run,
            args=(self._main, work, thread_state),
            name="tensorscope-debugger",
            daemon=True,
        )

    @property
    def has_turn(self) -> bool:
        return self._running and not self._stopping

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def advance(self) -> None:
        """Let the work run until it pauses or ends, and raise whatever it raised."""
        try:
            if not (self._has_thread or self._stopping):
                self._start_thread()
            with self._lock:
                self._cell_variables, self.interrupted = cell_variables(), False
                self._running = not self.finished
            self._await_turn()
        except KeyboardInterrupt:
            self.interrupted = True
            self._await_turn()
            raise
        error, self._error = self._error, None
        if error is not None:
            raise error

    def wait_for_pause(self) -> None:
        """Wait for the turn. After a second interrupt, the work may still have it."""
        if not self._stopping:  # `stop` has waited as long as is reasonable
            self._await_turn()

    def stop(self) -> None:
        with self._lock:
            self._stopping = self.interrupted = True
            self.finished = self.finished or not self._has_thread
            self._running = not self.finished
            self._turn.notify_all()
        if self.is_this_thread or not self._has_thread:  # the collector can run anywhere
            return
        self._thread.join(_SECONDS_TO_REACH_AN_OP)
        with self._lock:
            if not self._unwinding:  # a loop with no op in it would never pause
                self._unwinding = True
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stopped))
        self._thread.join(_SECONDS_TO_UNWIND)

    def pause(self) -> None:
        """For the work to call: give the turn away, and return once it is back."""
        cuda.wait()  # each side may be on a stream of its own, and reads what the other wrote
        self._own_rng = self._random_state()
        self._caller_rng.restore(self._own_rng)
        with self._lock:
            self._running = self._stopping
            self._turn.notify_all()
        self._take_turn()

    def _random_state(self) -> RngState:
        with no_torch_function():
            return self._random.now()

    def _start_thread(self) -> None:
        """A thread that comes up only after an interrupt finds itself stopped, and ends."""
        try:
            self._thread.start()
            self._has_thread = True
        except BaseException as error:
            self.stop()
            # `start` waits on a plain lock, and an interrupt there can surface as its misuse.
            if isinstance(error, RuntimeError) and isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    def _await_turn(self) -> None:
        with self._lock:
            self._turn.notify_all()
            while self._running:
                self._turn.wait(0.1)  # on Windows, only a timed wait can be interrupted
        if self.finished and self._has_thread:
            self._thread.join()

    def _take_turn(self) -> None:
        with self._lock:
            self._turn.wait_for(lambda: self._running or self._stopping)
            self._unwinding = self._stopping
        for variable, value in self._cell_variables.items():
            variable.set(value)
        cuda.wait()
        self._caller_rng = self._random_state()
        self._own_rng.restore(self._caller_rng)
        if self._unwinding:
            raise Stopped

    def _main(self, work: Callable[[], None], thread_state: ThreadState) -> None:
        try:
            self._take_turn()
            with UndoStack() as undo:
                thread_state.enter(undo)
                work()
        except Stopped:
            pass
        except BaseException as error:
            self._error = error
        finally:
            with self._lock:
                self._unwinding = True
            cuda.wait()
            # If nothing else drew numbers meanwhile, the generators end as after a plain call.
            if self._stopping or not self._caller_rng.same_as(self._seed):
                self._caller_rng.restore()
            with self._lock:
                self.finished, self._running = True, False
                self._turn.notify_all()
