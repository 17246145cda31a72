"""Runs a PyTorch callable for a comparison, and leaves it as it was found."""

import functools
import sys
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from tensorscope.comparison.backends.activation_observers import (
    Address,
    AddressObserver,
    OutlineObserver,
    VisitObserver,
)
from tensorscope.comparison.backends.backward_run import (
    BackwardObserver,
    BackwardOutcome,
    BackwardRequest,
    Differentiated,
    end_gradients,
    keeping_inputs,
)
from tensorscope.comparison.backends.compiled_runs import Outcome, real_outcomes
from tensorscope.comparison.backends.compiled_values import EagerRun, looked_inside
from tensorscope.comparison.backends.deviation import Deviation
from tensorscope.comparison.backends.output_tensors import output_tensors
from tensorscope.comparison.backends.protocol import UntracedOutputs, Visit
from tensorscope.comparison.backends.record_outline import RecordOutline
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Activation, Crash, RunOutline, UsedWeight
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import NOWHERE, Record
from tensorscope.replay.isolated_run import isolated_run, silence_warnings
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patches import disable_attention_fast_path
from tensorscope.tracing.failure import hide_tracer_frames, read_failure, release_frames
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.observer import Stopped
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.tracer import Tracer


@dataclass
class _Traced:
    """What is kept of one traced call."""

    record: Record
    crash: Crash | None = None
    in_objects: set[str] = field(default_factory=set)
    texts: dict[str, str] = field(default_factory=dict)


class TorchBackend:
    """The `Backend` for a module or a function.

    Attributes:
        modules: Those that the run of the outline called, by path.
        deviations: What the compiler does to the ops of compiled code.
    """

    def __init__(
        self,
        name: str,
        model: Callable[..., Any],
        arguments: Arguments,
        differentiable: bool = False,
    ) -> None:
        """A `differentiable` one makes every call with gradients on, for its inputs too."""
        self._name, self._model, self._arguments = name, model, arguments
        self._addresses: dict[Activation, Address] = {}
        self._readable: list[str] = []  # the labels of the outputs that have values
        self._needs_grad = self._differentiable = differentiable
        self._is_compiled = False
        self._run: RunOutline | None = None
        self._leaves: Mapping[UsedWeight, torch.Tensor] = {}  # from the latest backward pass
        # Of the call that gave the outline: the random state after it, and all that it touched.
        self._rng_after = RngState.now()
        self._met: list[object] = []
        self.modules: dict[str, nn.Module] = {}
        self._outcomes: dict[bool, list[Outcome]] = {}  # of compiled code, by `in_callers_modes`
        self.deviations: Mapping[Activation, Deviation] = {}

    def outline(self) -> RunOutline:
        observer = OutlineObserver()
        traced = self._trace(observer, Meter(defer=False))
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
        observer.quantised.mark(outline)
        run, caller = outline.run, users_site(sys._getframe())
        self._run = run
        for operation in run.operations:
            if operation.site == caller:  # torch's own modules have no line but the comparison's
                operation.site = NOWHERE
        for label, text in traced.texts.items():
            run.root.outputs[label].text = text
        run.crash, run.in_objects = traced.crash, traced.in_objects
        run.is_compiled = self._is_compiled = bool(observer.compiled_steps)
        run.is_fusable = observer.met_fusable_layer
        run.notes = list(traced.record.notes)
        self._readable = [label for label, x in run.root.outputs.items() if x.stats]
        self.modules, self._outcomes, self.deviations = observer.modules, {}, {}
        if self._is_compiled and not run.crash:
            paths = {id(module): path for path, module in self.modules.items()}
            self._look_inside_compiled_code(
                EagerRun(run, observer.compiled_steps, paths, self.visit)
            )
        return run

    def visit(
        self,
        activations: Collection[Activation],
        visit: Visit,
        uncompiled: Container[Activation] = (),
    ) -> None:
        """Compiled code shows its compiled values, but for those that are to be `uncompiled`."""
        deviations = {x: y for x, y in self.deviations.items() if x not in uncompiled}
        wanted = set(activations)

        def as_compiled(activation: Activation, tensor: torch.Tensor) -> None:
            if activation in deviations:
                deviations[activation].apply(tensor)
            if activation in wanted:
                visit(activation, tensor)

        addresses = {self._addresses[x]: x for x in (*wanted, *deviations)}
        self._trace(VisitObserver(addresses, as_compiled), None)

    def backward(self, request: BackwardRequest) -> BackwardOutcome:
        """Run again, op by op, and differentiate that call."""
        assert self._run is not None
        observer = BackwardObserver(self._run, self._addresses, request)
        traced = self._trace(observer, None)
        self._leaves = observer.outcome.leaves
        return replace(observer.outcome, crash=traced.crash or observer.outcome.crash)

    def compiled_gradients(
        self, seeds: Mapping[Activation, torch.Tensor]
    ) -> dict[Differentiated, torch.Tensor] | None:
        """Of the weights and inputs, by the compiled code. None if that cannot be compared."""
        assert self._run is not None
        outline, found = self._run, dict[Differentiated, torch.Tensor]()

        def call() -> Outcome:
            with isolated_run() as run:
                undo = run.isolation.undo
                silence_warnings(undo)
                run.isolation.protect(self._model, *self._met)
                self._modes().enter(undo)
                inputs: dict[str, torch.Tensor] = {}
                snapshot = CallSnapshot.take(keeping_inputs(self._model, inputs), *self._arguments)
                try:
                    output = run.call(snapshot, differentiable=True, traced=False)
                    other_rng = not RngState.now().same_as(self._rng_after)
                    found.update(end_gradients(outline, inputs, output, seeds, self._leaves, undo))
                except Exception as error:
                    release_frames(error)
                    return Crash(error)
                return UntracedOutputs({}, other_rng=other_rng)

        real = real_outcomes(call)[0]
        is_real = isinstance(real, UntracedOutputs) and real.ran_compiled and not real.other_rng
        return found if is_real else None

    def run_untraced(self, in_callers_modes: bool) -> UntracedOutputs | Crash:
        if not self._is_compiled:
            return self.run_once(in_callers_modes)
        outcomes = self._compiled_outcomes(in_callers_modes)
        outcomes.reverse()  # compiling for each call would take long, so two take turns
        return outcomes[-1]

    def run_once(self, in_callers_modes: bool) -> UntracedOutputs | Crash:
        """An untraced run. It is for the caller to keep compiled code off dynamo's caches."""
        with isolated_run() as run:
            silence_warnings(run.isolation.undo)  # seen once already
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
            return UntracedOutputs(tensors, other_rng=other_rng)

    def _compiled_outcomes(self, in_callers_modes: bool) -> list[Outcome]:
        if in_callers_modes not in self._outcomes:
            call = functools.partial(self.run_once, in_callers_modes)
            self._outcomes[in_callers_modes] = real_outcomes(call)
        return self._outcomes[in_callers_modes]

    def _look_inside_compiled_code(self, eager: EagerRun) -> None:
        for in_callers_modes in (True, False):
            outcomes = self._compiled_outcomes(in_callers_modes)
            if isinstance(real := outcomes[0], UntracedOutputs):
                if real.ran_compiled:
                    call = functools.partial(self.run_once, in_callers_modes)
                    outcomes[0] = real = looked_inside(real, call, eager)
                    self.deviations = real.deviations or {}
                return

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
                    snapshot = CallSnapshot.take(self._model, *self._arguments)
                    output = run.call(snapshot, differentiable=self._differentiable)
                    tensors, traced.in_objects, traced.texts = output_tensors(output)
                    observer.at_boundary(run.tracer, None, "outputs", tensors)
                    observer.after_run(run.record, undo)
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
