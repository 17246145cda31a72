"""Clocks that tell when a device has done the work that it was given, not when it got it."""

import itertools
from collections.abc import Collection, Sequence
from time import perf_counter
from typing import Any

import torch


class Clock:
    """The host's clock. Before it is read, each accelerator finishes its work.

    Attributes:
        accelerators: Those that the call uses. With none, an op has ended when it returns.
    """

    def __init__(self, accelerators: Collection[torch.device] = ()) -> None:
        self.accelerators = accelerators

    def now(self) -> float:
        for device in self.accelerators:
            torch.get_device_module(device).synchronize(*([device] if device.type != "mps" else []))
        return perf_counter()

    def mark(self) -> Any:
        """A moment, for `intervals`."""
        return self.now()

    def intervals(self, marks: Sequence[Any]) -> list[float]:
        """The seconds from each mark to the next."""
        return [later - earlier for earlier, later in itertools.pairwise(marks)]


class EventClock(Clock):
    """One GPU's clock. A mark is an event in the current stream, so the host does not wait."""

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(*self.accelerators))
        return event

    def intervals(self, marks: Sequence[Any]) -> list[float]:
        self.now()
        # An event in a second stream may come before the one that was recorded before it.
        return [max(x.elapsed_time(y), 0.0) / 1e3 for x, y in itertools.pairwise(marks)]


def clock_for(devices: Collection[torch.device]) -> Clock:
    """Events of different GPUs cannot be compared, so with several the host waits at each mark."""
    accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
    has_events = len(accelerators) == 1 and accelerators[0].type == "cuda"
    return (EventClock if has_events else Clock)(accelerators)
