"""Runs a PyTorch callable for a comparison, and leaves it as it was found."""

import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tensorscope.comparison.backends.activation_observers import (
    Address,
    AddressObserver,
    OutlineObserver,
    VisitObserver,
)
from tensorscope.comparison.backends.output_tensors import output_tensors
from tensorscope.comparison.backends.protocol import UntracedOutputs, Visit
from tensorscope.comparison.backends.record_outline import RecordOutline
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import NOWHERE, Record
from tensorscope.replay.isolated_run import isolated_run, silence_warnings
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.compiled_code import collect_compiled_frames, raise_recompile_limits
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patches import disable_attention_fast_path
from tensorscope.tracing.failure import hide_tracer_frames, read_failure, release_frames
from tensorscope.tracing.observer import Stopped
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.statistics import Meter
from tensorscope.tracing.tracer import Tracer


@dataclass
class _Traced:
    """What is kept of one traced call."""

    record: Record
    crash: Crash | None = None
    in_objects: set[str] = field(default_factory=set)
    texts: dict[str, str] = field(default_factory=dict)


class TorchBackend:
    """The `Backend` for a module or a function."""

    def __init__(self, name: str, model: Callable[..., Any], arguments: Arguments) -> None:
        self._name, self._model, self._arguments = name, model, arguments
        self._addresses: dict[Activation, Address] = {}
        self._readable: list[str] = []  # the labels of the outputs that have values
        self._needs_grad = self._is_compiled = False
        # Of the call that gave the outline: the random state after it, and all that it touched.
        self._rng_after = RngState.now()
        self._met: list[object] = []

    def outline(self) -> RunOutline:
        observer = OutlineObserver()
        traced = self._trace(observer, Meter())
        if traced.crash and _is_for_lack_of_grad(traced.crash) and not self._needs_grad:
            self._needs_grad = True
            return self.outline()
        outline = RecordOutline(self._name, traced.record, observer.stored)
        for (call, side), values in observer.boundaries.items():
            labelled = getattr(outline.call(call), side)
            labelled.update((label, outline.activation(value)) for label, value in values.items())
        self._addresses = {}
        for value, (address, writable) in observer.first_seen.items():
            activation = outline.activation(value)
            activation.writable, self._addresses[activation] = writable, address
            activation.stats = activation.stats or observer.statistics.get(value)
        run, caller = outline.run, users_site(sys._getframe())
        for operation in run.operations:
            if operation.site == caller:  # torch's own modules have no line but the comparison's
                operation.site = NOWHERE
        for label, text in traced.texts.items():
            run.root.outputs[label].text = text
        run.crash, run.in_objects = traced.crash, traced.in_objects
        run.is_compiled = self._is_compiled = observer.met_compiled_code
        run.is_fusable = observer.met_fusable_layer
        run.notes = list(traced.record.notes)
        self._readable = [label for label, x in run.root.outputs.items() if x.stats]
        return run

    def visit(self, activations: Collection[Activation], visit: Visit) -> None:
        self._trace(VisitObserver({self._addresses[x]: x for x in activations}, visit), None)

    def run_untraced(self, in_callers_modes: bool) -> UntracedOutputs | Crash:
        with isolated_run() as run:
            undo, compiled_frames = run.isolation.undo, []
            silence_warnings(undo)  # seen once already
            if self._is_compiled:
                raise_recompile_limits(undo)
                compiled_frames = collect_compiled_frames(undo)
            run.isolation.protect(*self._met)
            snapshot = CallSnapshot.take(self._model, *self._arguments)
            modes = None if in_callers_modes else self._modes()
            try:
                output = run.call(snapshot, modes=modes, traced=False)
            except Exception as error:
                release_frames(error)
                return Crash(error)
            found = output_tensors(output).tensors
            tensors = {x: on_cpu(found[x]).clone() for x in self._readable if x in found}
            other_rng = not RngState.now().same_as(self._rng_after)
            return UntracedOutputs(tensors, bool(compiled_frames), other_rng)

    def _trace(self, observer: AddressObserver, meter: Meter | None) -> _Traced:
        with isolated_run([observer], names=self._model, meter=meter) as run:
            undo, traced = run.isolation.undo, _Traced(run.record)
            # The fused kernels hide their layers. The untraced run has them.
            disable_attention_fast_path(undo)
            self._modes().enter(undo)
            if meter is None:
                silence_warnings(undo)  # seen once already
            try:
                with suppress(Stopped):
                    output = run.call(CallSnapshot.take(self._model, *self._arguments))
                    tensors, traced.in_objects, traced.texts = output_tensors(output)
                    observer.at_boundary(run.tracer, None, "outputs", tensors)
            except Exception as error:
                if observer.is_busy:
                    raise
                traced.crash = _crash(error, run.tracer)
            if meter is not None:
                self._rng_after, self._met = RngState.now(), run.isolation.met
        return traced

    def _modes(self) -> Modes:
        return replace(Modes.now(), grad=self._needs_grad, inference=False)


def _is_for_lack_of_grad(crash: Crash) -> bool:
    return crash.op in ("grad", "backward") or "grad" in message_of(crash.error)


def _crash(error: Exception, tracer: Tracer) -> Crash:
    failure = read_failure(error, tracer, NOWHERE)
    step, module = failure.step, failure.call.path if failure.call else ""
    hide_tracer_frames(error)
    release_frames(error)
    return Crash(error, module, step.op if step else "", step.index if step else None, failure.site)
