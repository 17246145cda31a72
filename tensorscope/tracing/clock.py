"""Times the model without the tracer."""

from math import inf
from time import perf_counter

# Seconds. Torch takes up to about this long to hand an op or a call over to the tracer.
HANDOVER = 30e-6


class ModelClock:
    """Counts the ops, and the model's own code between them where that outlasts a hand-over."""

    __slots__ = ("_started", "seconds")

    def __init__(self) -> None:
        self.seconds, self._started = 0.0, inf

    def start(self) -> None:
        """The model's code goes on."""
        self._started = perf_counter()

    def stop(self) -> None:
        """The tracer takes over, if it has not already."""
        gap, self._started = perf_counter() - self._started - HANDOVER, inf
        if gap > 0.0:
            self.seconds += gap
