"""Keeps the front ends' requests from running beside the user's code.

JupyterLab 4.4 to 4.6 sends comm messages to a subshell, a thread that runs beside the cells. A
kernel also handles them while a cell awaits. But a request may replay the model, which swaps its
modes, its buffers and the random state for a moment.

So requests queue, and run on the main thread when the kernel is handling nothing else. There they
have the cells' grad mode and devices, and an interrupt reaches them. No thread blocks for a queued
request, since the cell that it waits for may need that thread for another widget.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

# IPython's events would not do: a callback that raises gets no `post_execute`, and a cell starts
# even if its `pre_execute` was interrupted.
_RUN_USER_CODE = ("execute_request", "comm_open", "comm_msg", "comm_close")
_RETRY_SECONDS = 0.02
_QUIET_SECONDS = 0.3  # a dragged slider calls back many times, and queued cells follow each other

Job = Callable[[], object]
_Task = asyncio.Task[Any] | None


class Scheduler:
    """Lets a kernel run either one of our jobs or any amount of the user's code, never both."""

    def __init__(self) -> None:
        self._kernel: Any = None
        self._before_users_code: Job = lambda: None
        self._after_callbacks: Job = lambda: None
        self._postponed: dict[Job, object] = {}  # each with a token of its latest request
        self._comm_ids: set[str] = set()
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()  # guards the two below
        self._job_is_running = False
        self._user_tasks: list[_Task] = []  # each is handling a message

    def install(self, kernel: Any, before_users_code: Job, after_callbacks: Job) -> None:
        """Take part in an ipykernel's handling of messages. Further calls do nothing.

        Args:
            kernel: The running one.
            before_users_code: Called before each message that is not ours, while no job runs.
            after_callbacks: A job for when other widgets have run the user's code.
        """
        with self._changed:
            if self._kernel is not None:
                return
            self._kernel = kernel
            self._before_users_code, self._after_callbacks = before_users_code, after_callbacks
            for kind in _RUN_USER_CODE:
                handler = kernel.shell_handlers[kind]
                kernel.shell_handlers[kind] = functools.partial(self._dispatch, handler)
            for task in _messages_under_way(kernel):
                self._user_tasks.append(task)
                task.get_loop().call_soon_threadsafe(task.add_done_callback, self._leave)

    def adopt(self, comm_id: str) -> None:
        """Handle this comm's messages as jobs from now on."""
        self._comm_ids.add(comm_id)

    def submit(self, job: Job) -> None:
        """Run a job after those before it, and after the user's code that is running now."""
        # The context says which message the job's output belongs to.
        self._jobs.append(functools.partial(contextvars.copy_context().run, job))
        if _is_main_thread():
            self._run_jobs()
        else:
            self._wake_main_thread()

    def submit_when_quiet(self, job: Job) -> None:
        """Submit a job once it has not been asked for again for a moment."""
        if self._kernel is None or self._kernel.eventloop:  # a GUI's loop lets no timer fire
            self.submit(job)
            return
        loop, token = self._kernel.io_loop, object()
        self._postponed[job] = token
        loop.add_callback(loop.call_later, _QUIET_SECONDS, self._submit_if_latest, job, token)

    async def _dispatch(
        self, handler: Callable[..., Any], stream: object, ident: object, message: dict[str, Any]
    ) -> None:
        if message["content"].get("comm_id") in self._comm_ids:
            # All of the handler waits: it fires `post_execute`, which closes a cell's figures.
            self.submit(lambda: handler(stream, ident, message))
            return
        task = asyncio.current_task()
        try:
            while not self._enter(task):
                await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(Exception, KeyboardInterrupt):  # the message needs its reply
                self._before_users_code()
            if inspect.isawaitable(result := handler(stream, ident, message)):
                await result
        finally:
            self._leave(task)
            if _calls_back(message):
                self.submit_when_quiet(self._after_callbacks)

    def _submit_if_latest(self, job: Job, token: object) -> None:
        if self._postponed[job] is token:
            self.submit(job)

    def _enter(self, task: _Task) -> bool:
        """Whether the user's code may start.

        A subshell blocks until it may, which keeps its messages in order. The main thread must not:
        it meets a running job only if that job's model has re-entered the event loop.
        """
        with self._changed:
            if not _is_main_thread():
                self._changed.wait_for(lambda: not self._job_is_running)
            if not self._job_is_running:
                self._user_tasks.append(task)
            return not self._job_is_running

    def _leave(self, task: _Task) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._user_tasks.remove(task)
        if self._jobs:
            self._wake_main_thread()

    def _wake_main_thread(self) -> None:
        kernel = self._kernel
        kernel.io_loop.add_callback(self._run_jobs)
        if kernel.eventloop and not _is_main_thread():
            # The loop of `%matplotlib qt` or `%gui` lets go of the main thread only for a message.
            router = kernel.shell_channel_thread
            socket = router.manager.get_shell_channel_to_subshell_socket(None)
            router.io_loop.add_callback(kernel.session.send, socket, "comm_info_request", {})

    def _run_jobs(self) -> None:
        while self._claim():
            try:
                # Out of a callback of the event loop, a KeyboardInterrupt would end the kernel.
                with contextlib.suppress(KeyboardInterrupt), _interruptible():
                    self._jobs.popleft()()
            finally:
                with self._changed:
                    self._job_is_running = False
                    self._changed.notify_all()

    def _claim(self) -> bool:
        """Whether the next job may start."""
        with self._changed:
            # An interrupt may have kept a task from leaving.
            self._user_tasks = [x for x in self._user_tasks if x is None or not x.done()]
            if self._job_is_running or self._user_tasks or not self._jobs:
                return False
            self._job_is_running = True
            return True


def _calls_back(message: dict[str, Any]) -> bool:
    """Whether it is a widget's change or event, as opposed to a cell or a request for states."""
    data = message["content"].get("data")
    return isinstance(data, dict) and data.get("method") in ("update", "custom")


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _messages_under_way(kernel: Any) -> Iterator[asyncio.Task[Any]]:
    """What began before the scheduler was installed, such as the cell that is loading it."""
    for shell in (kernel, *threading.enumerate()):  # a subshell is a thread with an `io_loop`
        if loop := getattr(getattr(shell, "io_loop", None), "asyncio_loop", None):
            for task in asyncio.all_tasks(loop):
                if getattr(task.get_coro(), "__name__", "") == "shell_main":
                    yield task


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Between messages, a kernel ignores interrupts."""
    previous = signal.getsignal(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


scheduler = Scheduler()
