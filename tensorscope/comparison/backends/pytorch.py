"""Runs a PyTorch callable for a comparison, and leaves it as it was found."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch.backends import mha

from tensorscope.comparison.backends.record_outline import Outline
from tensorscope.comparison.outline import Activation, Crash, RunOutline, Visit
from tensorscope.errors import UsageError
from tensorscope.graph.from_record import run_graph
from tensorscope.record.graph import Structure
from tensorscope.record.steps import NOWHERE, ModuleCall, Record, Statistics, Step, Value
from tensorscope.replay.isolation import copy_args, rehearsal
from tensorscope.replay.verifier import Undoer, live_operands
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import no_torch_function, storage_key, unobserved
from tensorscope.torch_compat.nesting import mapped, tensors_in
from tensorscope.tracing.failure import hide_tracer_frames, read_failure, release_frames
from tensorscope.tracing.module_names import Names, root_module
from tensorscope.tracing.observer import Arguments, Observer, Stopped
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.statistics import Meter, statistics
from tensorscope.tracing.tracer import Tracer

MAX_STEPS = 200_000

# Where a run shows a tensor: an op's name or "input" or "output", the number of that step or
# call, and the tensor's position there.
Address = tuple[str, int, int]


class TorchBackend:
    def __init__(self, name: str, model: Callable[..., Any], arguments: Arguments) -> None:
        self._name, self._model, self._arguments = name, model, arguments
        self._addresses: dict[Activation, Address] = {}
        self._record = Record()
        self._needs_grad = False

    def survey(self) -> RunOutline:
        surveyor = _Surveyor()
        record, crash = self._trace(surveyor, Meter())
        differentiates = crash and (crash.op in ("grad", "backward") or "grad" in str(crash.error))
        if differentiates and not self._needs_grad:
            self._needs_grad = True
            return self.survey()
        self._record, outline = record, Outline(self._name, record, surveyor.stored)
        for (call, side), values in surveyor.labelled.items():
            labelled = getattr(outline.call(call), side)
            labelled.update((label, outline.activation(value)) for label, value in values.items())
        self._addresses = {}
        for value, (address, writable) in surveyor.sightings.items():
            activation = outline.activation(value)
            activation.writable, self._addresses[activation] = writable, address
            activation.stats = activation.stats or surveyor.statistics.get(value)
        caller = users_site(sys._getframe())
        for operation in outline.run.operations:
            if operation.site == caller:  # torch's own modules have no line but the comparison's
                operation.site = NOWHERE
        outline.run.crash = crash
        outline.run.notes = list(record.notes)
        return outline.run

    def visit(self, activations: Collection[Activation], visit: Visit) -> None:
        """Run again and show each point as it is made. What `visit` writes to it goes on."""
        wanted = {self._addresses[activation]: activation for activation in activations}
        self._trace(_Visitor(wanted, visit), None)

    def optimised_outputs(self) -> None:
        """It has no other way to run."""

    def structure(self) -> Structure:
        return run_graph(self._name, self._record, ()).structure

    def _trace(self, observer: "_Events", meter: Meter | None) -> tuple[Record, Crash | None]:
        root, crash = root_module(self._model), None
        with ExitStack() as undo:
            undo.callback(RngState.now().restore)
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.set_grad_enabled(self._needs_grad))
            # The fused kernels hide their layers, and zero padded positions as no export does.
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if meter is None:
                undo.enter_context(warnings.catch_warnings(action="ignore"))  # seen once already
            args, kwargs = copy_args(self._arguments, clone=True)
            tracer = Tracer(Names(root), meter, [_Keeper(undo), Undoer(undo), observer])
            try:
                tracer.start(sys._getframe())
                with suppress(Stopped):
                    observer.returned(tracer, tracer.run(self._model, args, kwargs))
            except Exception as error:
                tracer.paused = True
                if observer.is_busy:  # then it is no error of the model's
                    raise
                crash = _crash(error, tracer)
            finally:
                tracer.stop()
                tracer.flow.forget()
        return tracer.record, crash


def _crash(error: Exception, tracer: Tracer) -> Crash:
    failure = read_failure(error, tracer, NOWHERE)
    step, module = failure.step, failure.call.path if failure.call else ""
    hide_tracer_frames(error)
    release_frames(error)
    return Crash(error, module, step.op if step else "", step.index if step else None, failure.site)


class _Keeper(Observer):
    """Rehearses each model as it is met, since a function does not say which it will call."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._kept: set[torch.nn.Module] = set()

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if (module := root_module(target)) is not None and module not in self._kept:
            self._kept.update(module.modules())
            with no_torch_function():
                self._undo.enter_context(rehearsal(module))
        return arguments


class _Events(Observer):
    """Gives every tensor that an op makes, or a module takes or returns, its address."""

    def __init__(self) -> None:
        self.is_busy = False
        self._numbers: dict[ModuleCall, int] = {}

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        raise NotImplementedError

    def at_port(
        self, tracer: Tracer, call: ModuleCall | None, side: str, tensors: dict[str, torch.Tensor]
    ) -> None:
        number = -1 if call is None else self._numbers.setdefault(call, len(self._numbers))
        self._show(tracer, side, number, tensors.values())

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        tensors = [x for _, x in tensors_in(result, objects=False)]
        self._show(tracer, step.op, step.index, tensors or identify(step.func).written(*arguments))
        return result

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        self.at_port(tracer, call, "inputs", dict(tensors_in(arguments, objects=False)))
        return arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        if call.kind:
            self.at_port(tracer, call, "outputs", dict(_results(output)))
        return output

    def returned(self, tracer: Tracer, output: Any) -> None:
        tracer.paused = True
        output = mapped(output, (np.ndarray, np.generic, float, int), _as_tensor, objects=False)
        self.at_port(tracer, None, "outputs", dict(_results(output)))

    def _show(self, tracer: Tracer, kind: str, number: int, tensors: Collection[Any]) -> None:
        self.is_busy = True
        for position, tensor in enumerate(tensors):
            self.see(tracer, (kind, number, position), tensor)
        self.is_busy = False


def _results(output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """As for a hook, the tensors in objects count only if there are no others."""
    return iter(list(tensors_in(output, objects=False)) or tensors_in(output))


def _as_tensor(number: Any) -> Any:
    array = np.array(number, dtype=np.float32 if type(number) is float else None)
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else number


class _Surveyor(_Events):
    def __init__(self) -> None:
        super().__init__()
        self.sightings: dict[Value, tuple[Address, bool]] = {}  # and whether it can be written to
        self.labelled: dict[tuple[ModuleCall | None, str], dict[str, Value]] = {}
        self.stored: dict[Value, Callable[[], torch.Tensor]] = {}
        self.statistics: dict[Value, Statistics | None] = {}  # of what no step returned
        self._borrowed: set[int] = set()  # the storages that were there before the run

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if step.index >= MAX_STEPS:
            self.is_busy = True
            raise UsageError(f"A comparison takes runs of up to {MAX_STEPS:,} steps.")
        for value, tensor in live_operands(step, arguments):
            if value.step is None:
                self._borrowed.add(storage_key(tensor))
                if value.origin != "input" and value not in self.stored:
                    written = any(tensor is x for x in op.written(*arguments))
                    self.stored[value] = (tensor.clone() if written else tensor).detach

    def at_port(
        self, tracer: Tracer, call: ModuleCall | None, side: str, tensors: dict[str, torch.Tensor]
    ) -> None:
        self.labelled[call, side] = {label: tracer.flow.read(x) for label, x in tensors.items()}
        super().at_port(tracer, call, side, tensors)

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        value = tracer.flow.read(tensor)
        if value in self.sightings:
            return
        if value.position is None:
            self.statistics[value] = statistics(tensor)
        is_ours = value.step is not None and storage_key(tensor) not in self._borrowed
        # An expanded tensor has fewer cells than elements.
        has_cells = value.stride is not None and all(
            stride or size == 1 for size, stride in zip(tensor.shape, value.stride, strict=True)
        )
        self.sightings[value] = address, is_ours and has_cells and not tensor.is_quantized


class _Visitor(_Events):
    def __init__(self, wanted: dict[Address, Activation], visit: Visit) -> None:
        super().__init__()
        self._wanted, self._visit = wanted, visit

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        if (activation := self._wanted.pop(address, None)) is not None:
            with no_torch_function(), unobserved():
                if tensor.shape != activation.shape:
                    raise Stopped  # the run has taken another path
                self._visit(activation, tensor.data)
