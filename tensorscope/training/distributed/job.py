"""A watch's place among the processes of a job.

Ranks signal each other through the process group's store. That is no collective: no request
waits for another rank to make one, and every wait here has a deadline.
"""

import os
import secrets
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from tensorscope.torch_compat.process_groups import has_group, has_peers

# A backward pass has just brought the ranks together, so they arrive together.
_SECONDS_TO_ARRIVE, _SECONDS_TO_SAVE = 2.0, 30.0
_watches: Counter[Path | None] = Counter()


class Job:
    """This rank's view of a distributed job, through which the ranks agree on when to stop.

    It keeps the rank and world size, since the loop may destroy its process group on the way out.
    """

    def __init__(self, directory: Path | None) -> None:
        self.rank, self.world_size = _from_launcher()
        self.name = os.environ.get("TORCHELASTIC_RUN_ID", "")  # tells its files from older ones
        self.has_joined = False
        self.last_iteration: int | None = None  # once the ranks have agreed to stop
        self._stops = 0  # a loop may catch one and go on
        _watches[directory] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._watch = f"{attempt}/{directory}/{_watches[directory]}"

    def detect_group(self) -> None:
        """Join the process group once there is one. A script makes it after the watch has begun."""
        if self.has_joined or not has_group():
            return
        self.has_joined = True
        self.rank = torch.distributed.get_rank()
        self.world_size = torch.distributed.get_world_size()
        self.name = self._agree(self._watch, secrets.token_hex(8))
        if self.is_stopping():  # that was a watch in which this rank had no part
            self.name = secrets.token_hex(8)
        self._count("watching", 1)

    def is_stopping(self) -> bool:
        """Whether any rank has asked to stop."""
        return self._count(self._arrived) > 0

    def stops_at(self, iteration: int) -> bool:
        """Ask to stop, and return whether the ranks do so in this iteration.

        A NaN may be in one rank's shard alone. The others are then in the next iteration already,
        and would wait for ever for a rank that left now. They hear of it at their next step.
        """
        if self.last_iteration is None:
            self._count(self._arrived, 1)
            last = iteration + (
                not _wait(lambda: self._have_all(self._arrived), _SECONDS_TO_ARRIVE)
            )
            self.last_iteration = int(self._agree(f"{self.name}/last/{self._stops}", str(last)))
        return iteration >= self.last_iteration

    def stop(self) -> None:
        """Wait for the others to save, since a launcher ends every rank once one has exited."""
        _wait(lambda: self._have_all(self._arrived), _SECONDS_TO_ARRIVE)
        _wait(lambda: self._count("saved") >= self._count(self._arrived), _SECONDS_TO_SAVE)
        self._stops, self.last_iteration = self._stops + 1, None

    def finish(self) -> None:
        """Wait for the others at the loop's end, in case one has failed in its last step."""
        self._count("finished", 1)
        _wait(lambda: self.is_stopping() or self._have_all("finished"), _SECONDS_TO_ARRIVE)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Hold the launcher's signal back until the block ends."""
        previous, held = signal.getsignal(signal.SIGTERM), []
        holds = self.world_size > 1 and previous is not None
        holds = holds and threading.current_thread() is threading.main_thread()
        if holds:
            signal.signal(signal.SIGTERM, lambda *_: held.append(True))
        try:
            yield
        finally:
            if holds:
                signal.signal(signal.SIGTERM, previous)
            if held:
                signal.raise_signal(signal.SIGTERM)
        self._count("saved", 1)

    @property
    def _arrived(self) -> str:
        return f"arrived/{self._stops}"

    def _have_all(self, key: str) -> bool:
        return self._count(key) >= self._count("watching")

    def _count(self, key: str, more: int = 0) -> int:
        if self.has_joined and has_peers():
            with suppress(RuntimeError):  # the process that held the store has gone
                return int(_store().add(f"tensorscope/{self.name}/{key}", more))
        return 0

    def _agree(self, key: str, proposal: str) -> str:
        """The value that the first rank proposed for this key."""
        if has_peers():
            with suppress(RuntimeError):
                return str(_store().compare_set(f"tensorscope/{key}", "", proposal), "utf-8")
        return proposal


def _wait(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _store() -> Any:
    assert torch.distributed.group.WORLD is not None
    return torch.distributed.group.WORLD.get_group_store()


def _from_launcher() -> tuple[int, int]:
    with suppress(KeyError, ValueError):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if 0 <= rank < size:
            return rank, size
    return 0, 1
