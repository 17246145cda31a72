"""A watch's place among the processes of a job.

Ranks signal each other through the process group's store. That is no collective: no request
waits for another rank to make one.
"""

import os
import secrets
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from tensorscope.torch_compat.process_groups import has_group, has_peers

_watches: Counter[Path | None] = Counter()


class Job:
    """This rank's view of a distributed job, and the keys that its watch shares with the others.

    It keeps the rank and world size, since the loop may destroy its process group on the way out.
    With no other rank to ask, or once the store has gone, every key is empty.

    Attributes:
        name: The same on all ranks of one watch. It tells their files from older ones.
        stops: Whether a NaN or inf stops this watch. If not, no rank waits for it.
        is_uneven: The ranks may take different numbers of steps, as in DDP's `join`.
    """

    def __init__(self, directory: Path | None, stops: bool) -> None:
        self.rank, self.world_size = _from_launcher()
        self.name = secrets.token_hex(8)
        if self.world_size > 1:
            self.name = os.environ.get("TORCHELASTIC_RUN_ID", "")
        self.has_joined = self.is_uneven = False
        self.stops = stops
        _watches[directory] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._watch = f"{attempt}/{directory}/{_watches[directory]}"

    def detect_group(self) -> None:
        """Join the process group once there is one. A script makes it after the watch has begun."""
        if self.has_joined or not has_group():
            return
        self.has_joined, self.name = True, ""
        self.rank = torch.distributed.get_rank()
        self.world_size = torch.distributed.get_world_size()
        self.name = self.agree(self._watch, secrets.token_hex(8))
        if self.count("failed"):  # that was a watch in which this rank had no part
            self.name = secrets.token_hex(8)
        self.count("joined", self.stops)
        self.count("watching", self.stops)

    def leave(self) -> None:
        """No rank need wait for this one any more."""
        self.count("watching", -self.stops)

    def count(self, key: str, more: int = 0) -> int:
        """Add to a counter, and return it."""
        return int(self._ask("add", key, int(more)) or 0)

    def agree(self, key: str, proposal: str) -> str:
        """The value that the first rank proposed for this key."""
        answer = self._ask("compare_set", key, "", proposal)
        return proposal if answer is None else str(answer, "utf-8")

    def read(self, key: str) -> str:
        """What has been agreed for this key, if anything has. A plain `get` would wait."""
        return self.agree(key, "")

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

    def _ask(self, request: str, key: str, *values: object) -> Any:
        if self.has_joined and has_peers():
            assert torch.distributed.group.WORLD is not None
            with suppress(RuntimeError):  # the process that held the store has gone
                store = torch.distributed.group.WORLD.get_group_store()
                return getattr(store, request)(f"tensorscope/{self.name}/{key}", *values)
        return None


def _from_launcher() -> tuple[int, int]:
    with suppress(KeyError, ValueError):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if 0 <= rank < size:
            return rank, size
    return 0, 1
