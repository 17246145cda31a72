"""Keeps the tracer out of what follows the model: its time, and a running `torch.jit.trace`."""

from collections.abc import Callable
from math import inf
from time import perf_counter
from typing import Any

from tensorscope.torch_compat.jit_traces import jit_trace, set_jit_trace

# Seconds. Torch takes up to about this long to hand an op or a call over to the tracer.
HANDOVER = 30e-6


class Handover:
    """Passes control between the model and the tracer.

    Attributes:
        seconds: Of the ops, and of the model's code between them if it outlasts a hand-over.
        held_trace: The graph that `torch.jit.trace` is recording, while the tracer has control.
    """

    __slots__ = ("_started", "held_trace", "seconds")

    def __init__(self) -> None:
        self.seconds, self._started = 0.0, inf
        self.held_trace: object = None

    def to_model(self) -> None:
        """The model's code goes on."""
        if self.held_trace is not None:
            set_jit_trace(self.held_trace)
            self.held_trace = None
        self._started = perf_counter()

    def to_tracer(self) -> None:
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
