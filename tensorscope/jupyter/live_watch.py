"""Keeps an output under the cell up to date while a watch runs.

A request would wait for the cell, and so would a widget after a reload of the page. So the kernel
updates a plain output by its display id, which every front end shows and saves, and which the
sidebar overhears. A thread of our own does that, so a step of the loop takes no part in it.
"""

import contextvars
import itertools
import threading
import time
import uuid
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ipykernel.zmqshell import ZMQDisplayPublisher
from IPython.core.getipython import get_ipython

from tensorscope.jupyter.watch_frames import FRAME, FollowedWatch, WatchFrame
from tensorscope.session.watching import WatchSession
from tensorscope.torch_compat.undo import UndoStack

# Seconds between pushes. A watch's last one is not held back, and may be the second in a second.
_PAUSE = 1.0
# A server keeps every push for a page that has gone, so a long run's become rarer.
_SHARE_OF_RUN, _LONGEST_PAUSE = 0.01, 10.0
_SHARE_OF_PROCESSOR = 0.02
_OUTPUTS_PER_CELL = 6  # a sweep's further watches take turns in the last
_KEPT = 16  # outputs, for a page that has missed their end
_SHARED_NOTE = "This cell has started many watches. The later ones take turns in this output."


@dataclass(eq=False)
class _Output:
    """One display. It lets go of its watch once it has shown how that ended.

    Attributes:
        is_shown: If not, there are only updates, for the sidebar.
        is_placed: Whether it has been sent, and so has its place under the cell.
    """

    watch: FollowedWatch | None
    publisher: Any
    is_shown: bool
    is_placed: bool = False
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # has its cell
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    bundle: dict[str, Any] = field(default_factory=dict)
    news: object = None
    due: float = 0.0
    cost: float = 0.0  # of the latest push, in seconds

    def push(self) -> None:
        if (watch := self.watch) is None:
            return
        began, self.news = time.thread_time(), watch.news
        has_ended = watch.session.status != "running"  # first, since it may end meanwhile
        try:
            self.bundle = watch.bundle(self.key)
        except Exception as bug:  # it must not end the loop
            self.bundle = {"text/plain": f"The live view failed with {bug!r}. The watch goes on."}
        self.send()
        if has_ended:
            self.watch = None
        pause = min((time.time() - watch.started) * _SHARE_OF_RUN, _LONGEST_PAUSE)
        # The lesser of two, or one import or garbage collection would hold the view for a minute.
        before, self.cost = self.cost, time.thread_time() - began
        self.due = time.monotonic() + max(pause, min(before, self.cost) / _SHARE_OF_PROCESSOR)

    def send(self) -> None:
        is_new, self.is_placed = self.is_shown and not self.is_placed, True
        options = {"transient": {"display_id": self.key}, "update": not is_new}
        self.context.copy().run(self.publisher.publish, self.bundle, **options)

    @property
    def is_due(self) -> bool:
        watch = self.watch
        return watch is not None and (time.monotonic() >= self.due or watch.news != self.news)


class LiveWatches:
    """The outputs of a kernel's watches, and the thread that updates them.

    Attributes:
        numbers: Each watch's, from 1.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer can end a watch
        self._outputs: deque[_Output] = deque()
        self._of_cell: list[_Output] = []
        self.numbers = weakref.WeakKeyDictionary[WatchSession, int]()
        self._counter = itertools.count(1)
        self._thread: threading.Thread | None = None
        self._pushed_at = 0.0

    def follow(self, session: WatchSession, is_shown: bool, undo: UndoStack) -> None:
        """Show a watch that is starting, and keep that up to date until `undo` has closed."""
        shell = get_ipython()
        if shell is None or not isinstance(shell.display_pub, ZMQDisplayPublisher):
            return  # as in a terminal, or under %%capture
        shell.events.register("post_run_cell", self._after_cell)
        is_main = threading.current_thread() is threading.main_thread()
        cell = shell.displayhook.prompt_count if is_main else None
        self.numbers[session] = next(self._counter)
        watch = FollowedWatch(session, self.numbers[session], cell)
        with self._lock:
            # In a sweep of short watches, an output is first sent when its watch has ended.
            is_hurried = bool(self._of_cell) and time.monotonic() - self._pushed_at < _PAUSE
            most = 1 if is_hurried and not is_shown else _OUTPUTS_PER_CELL
            alike = [x for x in self._of_cell if x.is_shown == is_shown]
            idle = list(filter(_has_ended, alike[most - 1 :]))
            output = idle[-1] if idle else _Output(watch, shell.display_pub, is_shown)
            undo.callback_once(self._end, watch, None if idle else output)
            if idle:
                output.watch, watch.note = watch, _SHARED_NOTE
            else:
                self._add(output)
                if is_shown and not is_hurried:
                    self._push(output)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="tensorscope", daemon=True)
                self._thread.start()

    def resend(self, key: str) -> bool:
        """Repeat an output's latest push for a page that has missed it, if that is still known."""
        with self._lock:
            known = [x for x in self._outputs if x.key == key and FRAME in x.bundle]
            for output in known:
                output.send()
        return bool(known)

    def latest(self) -> WatchFrame | None:
        """What was last pushed of the latest watch."""
        with self._lock:
            frames = [x.bundle[FRAME] for x in self._outputs if FRAME in x.bundle]
        return max(frames, key=lambda x: x["number"], default=None)

    def _add(self, output: _Output) -> None:
        self._outputs.append(output)
        self._of_cell.append(output)
        for old in [x for x in self._outputs if x.watch is None][:-_KEPT]:
            self._outputs.remove(old)

    def _push(self, output: _Output) -> None:
        output.push()
        self._pushed_at = time.monotonic()

    def _end(self, watch: FollowedWatch, own: _Output | None) -> None:
        watch.ended = time.time()
        with self._lock:
            if own is not None:
                self._push(own)

    def _after_cell(self, result: object) -> None:
        with self._lock:
            for output in filter(_has_ended, self._of_cell):
                output.push()
            self._of_cell = []

    def _run(self) -> None:
        """Watches that run side by side take turns, so the pushes do not multiply."""
        while True:
            time.sleep(_PAUSE)
            with self._lock:
                if not any(x.watch for x in self._outputs):
                    self._thread = None
                    return
                due = [x for x in self._outputs if x.is_due]
                if due and time.monotonic() - self._pushed_at >= _PAUSE:
                    self._push(min(due, key=lambda x: x.due))


def _has_ended(output: _Output) -> bool:
    return output.watch is None or output.watch.session.status != "running"


live_watches = LiveWatches()
