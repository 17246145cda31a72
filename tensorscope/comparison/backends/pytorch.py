"""Runs a PyTorch callable for a comparison, and leaves it as it was found."""

import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.backends import mha

from tensorscope.comparison.backends.activation_observers import (
    Address,
    AddressObserver,
    OutlineObserver,
    VisitObserver,
)
from tensorscope.comparison.backends.output_tensors import output_tensors
from tensorscope.comparison.backends.protocol import UntracedOutputs, Visit
from tensorscope.comparison.backends.record_outline import RAN_EAGERLY, RecordOutline
from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Activation, Crash, RunOutline
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import NOWHERE, ModuleCall, Record
from tensorscope.replay.isolation import copy_args, rehearsal
from tensorscope.replay.verifier import Undoer
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import tensors_in
from tensorscope.tracing.failure import hide_tracer_frames, read_failure, release_frames
from tensorscope.tracing.module_names import Names, root_module
from tensorscope.tracing.observer import Arguments, Observer, Stopped
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.statistics import Meter
from tensorscope.tracing.tracer import Tracer


@dataclass
class _Traced:
    """What is kept of one traced call."""

    record: Record
    crash: Crash | None = None
    in_objects: Collection[str] = ()
    texts: Collection[tuple[str, str]] = ()


class TorchBackend:
    """The `Backend` for a module or a function."""

    def __init__(self, name: str, model: Callable[..., Any], arguments: Arguments) -> None:
        self._name, self._model, self._arguments = name, model, arguments
        self._addresses: dict[Activation, Address] = {}
        self._readable: list[str] = []  # the labels of the outputs that have values
        self._needs_grad = False
        self._rng_after = RngState.now()
        self._modules: list[torch.nn.Module] = []
        self._written: list[torch.Tensor] = []
        self._generators: list[torch.Generator] = []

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
        for label, text in traced.texts:
            run.root.outputs[label].text = text
        run.crash, run.in_objects = traced.crash, set(traced.in_objects)
        run.is_compiled, run.is_fusable = observer.met_compiled_code, observer.met_fusable_layer
        # A caveat says more exactly what became of compiled code.
        run.notes = [x for x in traced.record.notes if not x.startswith(RAN_EAGERLY)]
        self._readable = [label for label, x in run.root.outputs.items() if x.stats]
        return run

    def visit(self, activations: Collection[Activation], visit: Visit) -> None:
        self._trace(VisitObserver({self._addresses[x]: x for x in activations}, visit), None)

    def run_untraced(self, in_callers_modes: bool) -> UntracedOutputs | Crash:
        with ExitStack() as undo:
            undo.callback(RngState.now().restore)
            for module in self._modules:
                undo.enter_context(rehearsal(module))
            for tensor in self._written:
                undo.callback(tensor.data.copy_, tensor.data.clone())
            for generator in self._generators:
                undo.callback(generator.set_state, generator.get_state())
            if not in_callers_modes:
                undo.enter_context(torch.inference_mode(False))
                undo.enter_context(torch.set_grad_enabled(self._needs_grad))
            undo.enter_context(warnings.catch_warnings(action="ignore"))  # seen once already
            # Compiled code is specialised on the inputs' strides, which a copy may not have.
            args, kwargs = copy_args(self._arguments)
            for _, tensor in tensors_in(self._arguments):
                undo.callback(_restore, tensor.data, tensor.data.clone())
            try:
                output = self._model(*args, **kwargs)
            except Exception as error:
                release_frames(error)
                return Crash(error)
            found = output_tensors(output).tensors
            tensors = {x: on_cpu(found[x]).clone() for x in self._readable if x in found}
            return UntracedOutputs(tensors, not RngState.now().same_as(self._rng_after))

    def _trace(self, observer: AddressObserver, meter: Meter | None) -> _Traced:
        with ExitStack() as undo:
            undo.callback(RngState.now().restore)
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.set_grad_enabled(self._needs_grad))
            # The fused kernels hide their layers. The untraced run has them.
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if meter is None:
                undo.enter_context(warnings.catch_warnings(action="ignore"))  # seen once already
            args, kwargs = copy_args(self._arguments, clone=True)
            keeper, undoer = _Keeper(undo), Undoer(undo)
            tracer = Tracer(Names(root_module(self._model)), meter, [keeper, undoer, observer])
            traced = _Traced(tracer.record)
            try:
                tracer.start(sys._getframe())
                with suppress(Stopped):
                    output = tracer.run(self._model, args, kwargs)
                    tracer.paused = True
                    tensors, traced.in_objects, texts = output_tensors(output)
                    traced.texts = texts.items()
                    observer.at_boundary(tracer, None, "outputs", tensors)
            except Exception as error:
                tracer.paused = True
                if observer.is_busy:
                    raise
                traced.crash = _crash(error, tracer)
            finally:
                tracer.stop()
                tracer.flow.forget()
            if meter is not None:
                self._rng_after, self._modules = RngState.now(), keeper.modules
                self._written, self._generators = undoer.written, keeper.generators
        return traced


def _restore(tensor: torch.Tensor, before: torch.Tensor) -> None:
    if tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference():
        tensor.copy_(before)


def _is_for_lack_of_grad(crash: Crash) -> bool:
    return crash.op in ("grad", "backward") or "grad" in message_of(crash.error)


def _crash(error: Exception, tracer: Tracer) -> Crash:
    failure = read_failure(error, tracer, NOWHERE)
    step, module = failure.step, failure.call.path if failure.call else ""
    hide_tracer_frames(error)
    release_frames(error)
    return Crash(error, module, step.op if step else "", step.index if step else None, failure.site)


class _Keeper(Observer):
    """Protects each model as it is met, since a function does not say which it will call."""

    def __init__(self, undo: ExitStack) -> None:
        self.modules: list[torch.nn.Module] = []
        self.generators: list[torch.Generator] = []
        self._undo = undo
        self._kept: set[torch.nn.Module] = set()

    def before_op(self, tracer: Tracer, op: Any, arguments: Arguments) -> Arguments:
        if isinstance(generator := arguments[1].get("generator"), torch.Generator):
            self.generators.append(generator)
        return arguments

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if (module := root_module(target)) is not None and module not in self._kept:
            self._kept.update(module.modules())
            self.modules.append(module)
            with no_torch_function():
                self._undo.enter_context(rehearsal(module))
        return arguments
