"""Notes, during a run, what a replay will need.

A run is a row of segments: its outermost calls and, in a `with` body, the ops between them. A
segment's arguments name earlier steps where they can, and only tensors from outside are copied.
So `generate` keeps no KV cache per token: a replay computes it again.
"""

import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.hooks.edits import Edits
from tensorscope.record.steps import ModuleCall, Step, Value
from tensorscope.replay.attributes import Attributes, Change
from tensorscope.replay.snapshot import ModuleState, Safe, Saved
from tensorscope.torch_compat.cuda import current_stream
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import main_tensors, mapped, tensors_in
from tensorscope.tracing.module_names import root_module
from tensorscope.tracing.observer import Arguments, Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.statistics import Meter
from tensorscope.tracing.tracer import Tracer

RANDOM_OPS = re.compile(
    r"rand|bernoulli|multinomial|normal|uniform|dropout|poisson|exponential|gumbel"
)


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor in a segment's arguments."""

    value: Value


@dataclass(eq=False, slots=True)
class Segment:
    start: int
    target: Callable[..., Any]
    modes: Modes
    call: ModuleCall | None = None  # None for a lone op
    arguments: Any = None  # with a `Slot` for each tensor; None if they could not be copied
    needs: list[Value] = field(default_factory=list)  # outputs of earlier steps
    saved: dict[Value, Saved] = field(default_factory=dict)  # tensors from outside
    rng: RngState | None = None
    state: ModuleState | None = None
    changes: list[Change] = field(default_factory=list)  # by a model's first call, to its modules
    results: list[Value] = field(default_factory=list)  # with statistics, even if steps have none
    stream: torch.cuda.Stream | None = field(default_factory=current_stream)

    @property
    def steps(self) -> range:
        stop = self.start + 1 if self.call is None else self.call.stop
        return range(self.start, sys.maxsize if stop is None else stop)


class Tape(Observer):
    def __init__(self, edits: Edits, has_body: bool) -> None:
        """Only a `with` body has ops outside the calls."""
        self._has_body = has_body
        self.segments: list[Segment] = []
        self.edits = edits
        self.meter = Meter()
        self.loss: Callable[[Any], torch.Tensor] | None = None  # of the latest `backward`
        self._safe = Safe()
        self._rng: RngState | None = None
        self._state = ModuleState()  # of the latest outermost call
        self._lone: Segment | None = None
        self._met: set[int] = set()
        self._attributes = Attributes()  # of the modules that the running call is the first to use

    def listens(self, event: str) -> bool:
        return super().listens(event) and (self._has_body or event not in ("op_starts", "after_op"))

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if step.call is not None or not tracer.record.complete:
            return
        segment = Segment(step.index, step.func, Modes.now())
        with no_torch_function():
            for _, tensor in tensors_in(arguments, objects=False):
                self._slot(tracer, segment, tensor)
        if RANDOM_OPS.search(step.op):
            segment.rng = self._rng = RngState.now(self._rng)
        self._lone = segment

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if step.call is None and self._lone is not None:
            self.segments.append(self._lone)
            self._lone = None
        return result

    def op_failed(self, tracer: Tracer, step: Step, arguments: Arguments, error: Exception) -> None:
        self.after_op(tracer, step, arguments, None)

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if id(target) not in self._state.modules and tracer.record.complete:
            module = root_module(target)
            if module is not None:
                self._state.include(module, lambda x: self._safe.save(tracer.flow.read(x), x))
                if id(module) not in self._met:
                    for key in self._state.modules.keys() - self._met:
                        self._attributes.include(self._state.modules[key][0])
                        self._met.add(key)
        return arguments

    def after_outermost(self, tracer: Tracer, call: ModuleCall, output: Any) -> None:
        self._note_changes()
        if tracer.meter is None and tracer.record.complete:
            with no_torch_function():
                for tensor in main_tensors(output):
                    result = Value(None, tensor.dtype, tensor.device, None)
                    self.meter.measure(result, tensor)
                    self.segments[-1].results.append(result)

    def outermost_failed(self, tracer: Tracer, call: ModuleCall, error: Exception) -> None:
        self._note_changes()

    def before_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> None:
        if not tracer.record.complete:
            return
        self._state = ModuleState()
        self._rng = RngState.now(self._rng)
        segment = Segment(call.start, target, Modes.now(), call)
        segment.rng, segment.state = self._rng, self._state
        self.segments.append(segment)
        # An object that refuses to be copied costs the replay, never the run.
        with no_torch_function(), contextlib.suppress(Exception):
            segment.arguments = mapped(
                arguments, torch.Tensor, lambda x: self._slot(tracer, segment, x), copy_all=True
            )

    def _note_changes(self) -> None:
        """Later calls are left out: their old attributes would keep a call's tensors each."""
        attributes, self._attributes = self._attributes, Attributes()
        if made := attributes.changes():
            self.segments[-1].changes = made

    def _slot(self, tracer: Tracer, segment: Segment, tensor: torch.Tensor) -> Slot:
        value = tracer.flow.read(tensor)
        if value.position is None:
            segment.saved[value] = self._safe.save(value, tensor)
        else:
            segment.needs.append(value)
        return Slot(value)
