"""Times the model without the tracer."""

from collections.abc import Callable
from math import inf
from time import perf_counter
from typing import Any

from tensorscope.torch_compat.jit_traces import jit_trace, set_jit_trace

# Seconds. Torch takes up to about this long to hand an op or a call over to the tracer.
HANDOVER = 30e-6


class ModelClock:
    """Counts the ops, and the model's own code between them where that outlasts a hand-over.

    While it is stopped it also holds a running `torch.jit.trace`, which is to see only the model.
    """

    __slots__ = ("_started", "held_trace", "seconds")

    def __init__(self) -> None:
        self.seconds, self._started = 0.0, inf
        self.held_trace: object = None

    def start(self) -> None:
        """The model's code goes on."""
        if self.held_trace is not None:
            set_jit_trace(self.held_trace)
            self.held_trace = None
        self._started = perf_counter()

    def stop(self) -> None:
        """The tracer takes over, if it has not already."""
        gap, self._started = perf_counter() - self._started - HANDOVER, inf
        if gap > 0.0:
            self.seconds += gap
        if (trace := jit_trace()) is not None:
            self.held_trace = trace
            set_jit_trace(None)

    def in_held_trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call one of the model's ops, where the trace sees it."""
        set_jit_trace(self.held_trace)
        self.held_trace = None
        try:
            return function(*args)
        finally:
            self.held_trace = jit_trace()
            set_jit_trace(None)
