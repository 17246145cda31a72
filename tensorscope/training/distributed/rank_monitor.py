"""What one rank of a job sees of an iteration as it runs: its modules' outputs, its losses, and
its own gradients before they are reduced.

It is the record where there can be no replay. And as every rank sees these in the same order, the
rank that meets a NaN first is the one where it first appeared.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tensorscope.record.gradients import Gradients, ParameterGradient
from tensorscope.record.steps import NOWHERE, ModuleCall, Record, Site, Value
from tensorscope.torch_compat.internals import local_part, no_torch_function, own_parameters
from tensorscope.torch_compat.nesting import Arguments, first_tensor, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import autograd_graph
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import joined
from tensorscope.tracing.nodes import is_leaf_node
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.measurements import local_values

_MAX_OBSERVATIONS = 100_000  # since the last step; then it starts afresh
_KEY = "tensorscope monitor"


@dataclass
class BoundaryTensor:
    """A tensor that passed between modules, or a parameter."""

    returned_by: ModuleCall | None = None  # the outermost
    given_to: ModuleCall | None = None  # the latest, and so the innermost
    parameter: str = ""
    shape: tuple[int, ...] = ()  # of that


@dataclass
class Observation:
    """One measurement. Its `moment` counts those before it, alike on every rank."""

    kind: str  # "input", "output", "loss" or "gradient"
    moment: int
    site: Site
    call: ModuleCall | None = None
    value: Value | None = None
    total: torch.Tensor | None = None  # of a loss or a gradient, which get no other statistics
    boundary: BoundaryTensor = field(default_factory=BoundaryTensor)

    @property
    def number(self) -> float | None:
        """The total, if there is one. After a device-side assert it cannot be read."""
        with suppress(RuntimeError):
            return None if self.total is None else float(self.total)
        return None

    @property
    def is_bad(self) -> bool:
        """An inf in the forward pass may be a mask, so only a NaN counts there."""
        if (number := self.number) is not None:
            return not math.isfinite(number)
        return self.value is not None and self.value.has_nan


class RankMonitor(Observer):
    """Measures this rank's module outputs, losses and gradients, in the order in which they come.

    Its numbers stay on their device unless the iteration fails.
    """

    def __init__(self) -> None:
        self.site = NOWHERE  # of the outermost call that is running
        self._parameters: dict[int, str] = {}
        self.clear()

    def clear(self) -> None:
        self._meter = Meter()
        self.modules: dict[ModuleCall, Any] = {}
        self.observations: list[Observation] = []
        self.moment = 0

    def forget_passes(self) -> None:
        """Drop all up to the end of the last backward pass, whose batch the loop has skipped."""
        ends = (n for n, x in enumerate(self.observations, 1) if x.total is not None)
        del self.observations[: max(ends, default=0)]

    def before_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> None:
        if len(self.observations) > _MAX_OBSERVATIONS:
            self.clear()
        for _, tensor in tensors_in(arguments, objects=False):
            if tensor.is_floating_point():
                self._measure("input", call, tensor).name = tracer.flow.read(tensor).name

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        self.modules[call] = target
        for tensor in (*arguments[0], *arguments[1].values()):
            if isinstance(tensor, torch.Tensor):
                self._boundary(tensor).given_to = call
        return arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        if (tensor := first_tensor(output)) is not None:
            call.output = self._measure("output", call, tensor)
            boundary = self._boundary(tensor)
            boundary.returned_by, boundary.given_to = call, None
        return output

    def before_backward(
        self, undo: UndoStack, losses: Sequence[torch.Tensor], loss: torch.Tensor
    ) -> None:
        """For a backward pass from `losses`, for which `loss` is the one number."""
        self._observe(Observation("loss", self.moment, self.site, total=loss))
        with no_torch_function():
            leaves = [x for x in autograd_graph(losses) if is_leaf_node(x)]
        for node in leaves:
            observe = functools.partial(self._observe_leaf, node.variable)
            undo.callback(node.register_prehook(observe).remove)

    def record(self) -> Record:
        self._meter.fetch()
        for call in self.modules:
            call.start = call.stop = 0
        seconds = sum(call.seconds for call in self.modules if call.parent is None)
        return Record(calls=list(self.modules), seconds=seconds)

    def gradients(self) -> Gradients | None:
        """Whether each parameter's was finite before it was reduced."""
        rows: dict[str, ParameterGradient] = {}
        for seen in self.observations:
            if (name := seen.boundary.parameter) and (name not in rows or seen.is_bad):
                if seen.number is None:
                    return None
                status = "nonfinite" if seen.is_bad else "ok"
                rows[name] = ParameterGradient(name, seen.boundary.shape, status)
        return Gradients(parameters=list(rows.values())) if rows else None

    def innermost_failure(self) -> str:
        return next((call.path for call in reversed(self.modules) if call.failed), "")

    def _observe(self, seen: Observation) -> None:
        self.observations.append(seen)
        # One rank may evaluate while the others do not. Gradients are off in a backward pass too.
        self.moment += seen.total is not None or torch.is_grad_enabled()

    def _measure(self, kind: str, call: ModuleCall, tensor: torch.Tensor) -> Value:
        with no_torch_function():
            value = describe(part := local_part(tensor))
            self._meter.measure(value, part)
        self._observe(Observation(kind, self.moment, self.site, call, value))
        return value

    def _boundary(self, tensor: torch.Tensor) -> BoundaryTensor:
        # Asking for `grad_fn` raises for a view that autograd has given up on.
        with no_torch_function(), suppress(RuntimeError):
            node: Any = tensor.grad_fn
            if node is not None:
                boundaries: dict[int, BoundaryTensor] = node.metadata.setdefault(_KEY, {})
                if (position := tensor.output_nr) not in boundaries:
                    boundary = boundaries[position] = BoundaryTensor()
                    node.register_prehook(lambda x: self._observe_gradient(boundary, x[position]))
                return boundaries[position]
        return BoundaryTensor()

    def _observe_leaf(self, leaf: torch.Tensor, gradients: Sequence[torch.Tensor | None]) -> None:
        """FSDP differentiates temporary parameters, which a module has only while it runs."""
        if isinstance(leaf, nn.Parameter) and id(leaf) not in self._parameters:
            self._parameters[id(leaf)] = ""
            for call, module in self.modules.items():
                for key, parameter in own_parameters(module).items():
                    self._parameters[id(parameter)] = joined(call.path, key)
        name = self._parameters.get(id(leaf), "")
        self._observe_gradient(
            BoundaryTensor(parameter=name, shape=tuple(leaf.shape)), gradients[0]
        )

    def _observe_gradient(self, boundary: BoundaryTensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            with no_torch_function(), suppress(RuntimeError):  # a dtype that has no sum
                part = local_values(gradient)
                total = part.sum(dtype=torch.promote_types(part.dtype, torch.float32))
                self._observe(
                    Observation("gradient", self.moment, self.site, total=total, boundary=boundary)
                )
