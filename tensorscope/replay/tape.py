"""A run's snapshots, indexed by step.

A run is a row of segments: its outermost calls and, in a `with` body, the ops between them. A
segment's arguments name earlier steps where they can, and only tensors from outside are copied.
So `generate` keeps no KV cache per token: a replay computes it again.
"""

import bisect
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.hooks.edits import Edits
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.op_traits import EXPOSING, draws_random_numbers
from tensorscope.record.steps import ModuleCall, Opaque, Step, Value
from tensorscope.replay.lone_reads import LoneRead, lone_reads
from tensorscope.replay.saved_tensors import Saved
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.tensor_store import Slot, TensorStore
from tensorscope.replay.weights import WeightsChecksum
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import no_torch_function, storage_key, unobserved
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.dataflow import Dataflow
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import HandedOn, Op
from tensorscope.tracing.tracer import Tracer


@dataclass(eq=False, slots=True)
class Segment:
    """One outermost call, or one op outside any.

    Attributes:
        call: None for a lone op.
        length: How many steps a lone op has. A custom function has those of its forward too.
        results: The call's outputs, with statistics even if the steps have none.
        weights_before: If the call may have written to its own weights, their checksums at its
            start. The snapshot then has those at its end.
    """

    start: int
    snapshot: CallSnapshot
    call: ModuleCall | None = None
    results: list[Value] = field(default_factory=list)
    weights_before: Sequence[WeightsChecksum] = ()
    length: int = 1

    @property
    def steps(self) -> range:
        stop = self.start + self.length if self.call is None else self.call.stop
        return range(self.start, sys.maxsize if stop is None else stop)

    @property
    def needs(self) -> list[Value]:
        """The outputs of earlier steps that it takes."""
        return [slot.source for slot in self.snapshot.slots if isinstance(slot.source, Value)]


class Tape(Observer):
    """Takes a snapshot at each segment of a run."""

    def __init__(self, edits: Edits, has_body: bool) -> None:
        """Only a `with` body has ops outside the calls."""
        self.segments: list[Segment] = []
        self.reads: list[LoneRead] = []
        self.edits = edits
        self.meter = Meter()
        self.loss: Callable[[Any], torch.Tensor] | None = None  # of the latest `backward`
        self._has_body = has_body
        self._store: _StepStore | None = None
        self._rng: RngState | None = None
        self._running: Segment | None = None
        self._function: Segment | None = None  # of the outermost custom function outside any call
        self._written: Container[int] = ()  # storages
        self._activations: list[weakref.ref[torch.Tensor]] = []

    def listens(self, event: str) -> bool:
        is_for_lone_ops = event in ("op_starts", "after_op", "function_starts", "after_query")
        return super().listens(event) and (self._has_body or not is_for_lone_ops)

    def function_starts(self, tracer: Tracer, step: FunctionStep, arguments: Arguments) -> None:
        if step.call is not None or step.outer is not None:
            return
        self._function = None
        if not _opaque_among((*step.args, *step.kwargs.values())):
            self._function = Segment(step.start, CallSnapshot(step.func, self._random_state()))
            self._function.snapshot.modes = step.modes
            self._function.snapshot.hold_arguments(arguments, self._store_for(tracer), False)

    def after_query(self, tracer: Tracer, op: Op, args: Sequence[Any], result: Any) -> None:
        self.reads += lone_reads(tracer, op, args, result)

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if op.name in EXPOSING:
            self._store_for(tracer).exposed.add(storage_key(arguments[0][0]))
            self.reads += lone_reads(tracer, op, arguments[0], None)
        if step.call is not None or op.name == "set_grad" or not tracer.record.complete:
            return
        if isinstance(step, FunctionStep) and not step.is_kernel:
            return
        snapshot = CallSnapshot(
            step.func, self._random_state() if draws_random_numbers(step.op) else None
        )
        opaque = _opaque_among((*step.args, *step.kwargs.values()))
        if step.op in ("backward", "grad") or opaque:
            why = f"took a {opaque[0].kind}, which was not kept" if opaque else _NEEDS_BACKWARD
            snapshot.obstacle = _cannot_replay(step, why)
        else:
            snapshot.hold_arguments(arguments, self._store_for(tracer), objects=False)
        self._running = Segment(step.index, snapshot)

    def before_write(self, tracer: Tracer, tensors: Sequence[torch.Tensor]) -> None:
        if self._store is not None and self._store.uncopied:
            self._store.copy_before_write(tensors)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if step.call is None and isinstance(step, FunctionStep) and not step.is_kernel:
            self._end_function(tracer, step, result)
        elif step.call is None and self._running is not None:
            self.segments.append(self._running)
            self._running = None
        return result

    def op_failed(self, tracer: Tracer, step: Step, arguments: Arguments, error: Exception) -> None:
        self.after_op(tracer, step, arguments, None)

    def before_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> None:
        self._running = None
        if tracer.record.complete:
            store, rng = self._store_for(tracer), self._random_state()
            self._running = Segment(
                call.start, CallSnapshot.take(target, *arguments, store, rng), call
            )
            self._running.snapshot.add_checksums()
            self.segments.append(self._running)

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if self._running is not None and call.kind:
            snapshot = self._running.snapshot
            if snapshot.state is not None and id(target) not in snapshot.state.seen:
                snapshot.include(target)
                snapshot.add_checksums()
        return arguments

    def after_outermost(self, tracer: Tracer, call: ModuleCall, output: Any) -> None:
        segment = self._end_call(tracer)
        if segment is not None and tracer.meter is None:
            with no_torch_function():
                for tensor in main_tensors(output):
                    result = Value(None, tensor.dtype, tensor.device, None)
                    self.meter.measure(result, tensor)
                    segment.results.append(result)

    def outermost_failed(self, tracer: Tracer, call: ModuleCall, error: Exception) -> None:
        self._end_call(tracer)

    def close(self, flow: Dataflow) -> None:
        """The run has ended, perhaps in the middle of a call."""
        self._written, self._activations = flow.written_storages(), flow.live_outputs()
        if self._running is not None:
            self._running.snapshot.seal()
        self._running = self._function = self._store = None
        self.meter.fetch()

    def activations(self) -> list[torch.Tensor]:
        """The outputs of steps that something still holds."""
        return [x for x in (reference() for reference in self._activations) if x is not None]

    def has_changed(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether any of these shares an input's or buffer's memory that has changed since the run.

        Versions would miss a batch norm's running statistics, `.data` and NumPy.
        """
        copies: dict[int, list[Saved]] = {}
        for saved in {x for segment in self.segments for x in segment.snapshot.saved_tensors()}:
            if saved.layout is not None and saved.layout.storage not in self._written:
                copies.setdefault(saved.layout.storage, []).append(saved)
        with no_torch_function(), unobserved():
            pairs = ((x, saved) for x in tensors for saved in copies.pop(storage_key(x), ()))
            return not all(saved.matches(tensor) for tensor, saved in pairs)

    def _end_function(self, tracer: Tracer, step: FunctionStep, result: Any) -> None:
        """It is repeated whole if it can be, so that a replay has its gradient and its kernels.
        One that calls the model leaves that call its own snapshot."""
        if not tracer.record.complete:
            return
        first = bisect.bisect_left(self.segments, step.start, key=lambda x: x.start)
        whole = self._function if step.outer is None else None
        if whole is not None and not any(x.call for x in self.segments[first:]):
            whole.length, self._function = step.index + 1 - step.start, None
            self.segments[first:] = [whole]
        else:
            snapshot = CallSnapshot(HandedOn(step.func.__name__), None)
            numbers = [x for x in (*step.args, *step.kwargs.values()) if type(x) in (int, float)]
            store = self._store_for(tracer)
            store.earlier = dict(zip(step.outputs, step.returned, strict=True))
            snapshot.hold_arguments(((*numbers, *main_tensors(result)), {}), store)
            store.earlier = {}
            if step.raw:
                snapshot.obstacle = _cannot_replay(step, "wrote through a pointer")
            self.segments.append(Segment(step.index, snapshot))

    def _end_call(self, tracer: Tracer) -> Segment | None:
        segment, self._running = self._running, None
        if segment is not None:
            snapshot = segment.snapshot
            snapshot.seal()
            if tracer.flow.was_written(snapshot.parameters) or any(
                x.first_written() is not None for x in snapshot.weights
            ):
                segment.weights_before = snapshot.weights
                snapshot.weights = [WeightsChecksum(x.parameters) for x in snapshot.weights]
        return segment

    def _random_state(self) -> RngState:
        self._rng = RngState.now(self._rng)
        return self._rng

    def _store_for(self, tracer: Tracer) -> "_StepStore":
        self._store = self._store or _StepStore(tracer.flow)
        return self._store


_NEEDS_BACKWARD = "depends on a backward pass"


class _StepStore(TensorStore):
    """Saves each value of a run once, and none that an earlier step can make again."""

    def __init__(self, flow: Dataflow) -> None:
        super().__init__()
        self.uncopied: dict[int, set[Saved]] = {}  # by storage
        self.exposed: set[int] = set()  # storages that may have changed with no new value
        self.earlier: dict[Value, Value] = {}  # a function's results, as its ops gave them
        self._flow = flow

    def argument(self, tensor: torch.Tensor) -> Slot:
        value = self._flow.read(tensor)
        value = self.earlier.get(value, value)
        if value.position is not None:
            return Slot(value, None)
        return Slot(None, self.save(self._key(value, tensor), tensor, _label(value), copy=True))

    def member(self, tensor: torch.Tensor, is_buffer: bool) -> Saved:
        value = self._flow.read(tensor)
        # A cache that grows by `cat` is a new tensor at each call, and would never be freed.
        is_activation = value.position is not None and not is_buffer
        copy = is_buffer or is_activation
        saved = self.save(self._key(value, tensor), tensor, _label(value), copy)
        if is_activation and not saved.is_copy and saved.size > self.room:
            saved.drop()
        elif not saved.is_copy:
            self.uncopied.setdefault(storage_key(tensor), set()).add(saved)
        return saved

    def _key(self, value: Value, tensor: torch.Tensor) -> object:
        return object() if self.exposed and storage_key(tensor) in self.exposed else value

    def copy_before_write(self, tensors: Sequence[torch.Tensor]) -> None:
        with no_torch_function(), unobserved():
            for tensor in tensors:
                for saved in self.uncopied.pop(storage_key(tensor), ()):
                    self.copy(saved)


def _cannot_replay(step: Step, why: str) -> str:
    return (
        f"Step {step.index} ({step.op}) ran outside the model and {why}, so it cannot be "
        f"replayed. Keep values with a hook, as in scope.hook(':{step.op}')."
    )


def _opaque_among(arguments: Iterable[object]) -> list[Opaque]:
    found = [x for x in arguments if type(x) is Opaque]
    return found + [y for x in arguments if type(x) in (list, tuple) for y in _opaque_among(x)]  # type: ignore[arg-type]


def _label(value: Value) -> str:
    return f"The {value.origin or 'tensor'} {value.name}".rstrip()
