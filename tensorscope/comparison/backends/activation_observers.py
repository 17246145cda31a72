"""The observers that find a run's activations once, and show them again in later runs."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from tensorscope.comparison.backends.output_tensors import main_outputs
from tensorscope.comparison.backends.protocol import Visit
from tensorscope.comparison.backends.torch_layers import QuantisedOps
from tensorscope.comparison.outline import Activation
from tensorscope.errors import UsageError
from tensorscope.record.steps import ModuleCall, Record, Statistics, Step, Value
from tensorscope.replay.verifier import live_operands
from tensorscope.torch_compat.compiled_code import is_in_compiled_code
from tensorscope.torch_compat.internals import no_torch_function, storage_key, unobserved
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.torch_compat.wrappers import untransformed
from tensorscope.tracing.observer import Observer, Stopped
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer

MAX_STEPS = 200_000

_FUSABLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer)

# Where a run shows a tensor: an op's name or "inputs" or "outputs", the number of that step or
# call, and the tensor's position there.
Address = tuple[str, int, int]


class AddressObserver(Observer):
    """Gives an address to every tensor that an op makes, or that a module takes or returns.

    Attributes:
        is_busy: It was at work when the run ended, so an exception is its own and not the model's.
    """

    def __init__(self) -> None:
        self.is_busy = False
        self._numbers: dict[ModuleCall, int] = {}

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        raise NotImplementedError

    def at_boundary(
        self, tracer: Tracer, call: ModuleCall | None, side: str, tensors: dict[str, torch.Tensor]
    ) -> None:
        """The "inputs" or "outputs" of a call, or with None, of the whole run."""
        number = -1 if call is None else self._numbers.setdefault(call, len(self._numbers))
        self._show(tracer, side, number, tensors.values())

    def after_run(self, record: Record, undo: UndoStack) -> None:
        """The call has returned, and the model is still as that left it."""

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        tensors = [x for _, x in tensors_in(result, objects=False)]
        self._show(tracer, step.op, step.index, tensors or identify(step.func).written(*arguments))
        return result

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        self.at_boundary(tracer, call, "inputs", dict(tensors_in(arguments, objects=False)))
        return arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        if call.kind:
            self.at_boundary(tracer, call, "outputs", main_outputs(output))
        return output

    def _show(self, tracer: Tracer, kind: str, number: int, tensors: Collection[Any]) -> None:
        self.is_busy = True
        for position, tensor in enumerate(tensors):
            self.see(tracer, (kind, number, position), tensor)
        self.is_busy = False


class OutlineObserver(AddressObserver):
    """Notes what an outline needs and a record lacks.

    Attributes:
        first_seen: For each value, its first address and whether it may be overwritten there.
        boundaries: The "inputs" and "outputs" of each call, by label.
        stored: How to read each weight, as it was before the run wrote to it.
        statistics: Those of the values that no step returned.
        compiled_steps: Those that are reached through a compiled function or module.
        modules: Those that were called, by path.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first_seen: dict[Value, tuple[Address, bool]] = {}
        self.boundaries: dict[tuple[ModuleCall | None, str], dict[str, Value]] = {}
        self.stored: dict[Value, Callable[[], torch.Tensor]] = {}
        self.statistics: dict[Value, Statistics | None] = {}
        self.quantised = QuantisedOps()
        self.compiled_steps: set[int] = set()
        self.modules: dict[str, nn.Module] = {}
        self.met_fusable_layer = False
        self._users_storages: set[int] = set()  # those that were there before the run

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if step.index >= MAX_STEPS:
            self.is_busy = True
            raise UsageError(f"A comparison takes runs of up to {MAX_STEPS:,} steps.")
        if is_in_compiled_code(sys._getframe()):
            self.compiled_steps.add(step.index)
        for value, tensor in live_operands(step, arguments):
            if value.step is None:
                self._users_storages.add(storage_key(tensor))
                if value.origin != "input" and value not in self.stored:
                    written = any(tensor is x for x in op.written(*arguments))
                    self.stored[value] = untransformed(tensor.clone() if written else tensor).detach

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        self.quantised.see_step(step, arguments, result)
        return super().after_op(tracer, step, arguments, result)

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        self.met_fusable_layer |= isinstance(target, _FUSABLE) and not call.training
        if isinstance(target, nn.Module):
            self.modules[call.path] = target
        return super().before_call(tracer, call, target, arguments)

    def at_boundary(
        self, tracer: Tracer, call: ModuleCall | None, side: str, tensors: dict[str, torch.Tensor]
    ) -> None:
        self.boundaries[call, side] = {label: tracer.flow.read(x) for label, x in tensors.items()}
        super().at_boundary(tracer, call, side, tensors)

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        value = tracer.flow.read(tensor)
        if value in self.first_seen:
            return
        self.quantised.see_result(value, tensor)
        if value.position is None:
            self.statistics[value] = statistics(tensor)
        is_ours = value.step is not None and storage_key(tensor) not in self._users_storages
        # The elements of an expanded tensor share their memory.
        is_dense = value.stride is not None and all(
            stride or size == 1 for size, stride in zip(tensor.shape, value.stride, strict=True)
        )
        self.first_seen[value] = address, is_ours and is_dense


class VisitObserver(AddressObserver):
    """Hands the tensor at each wanted address to `visit`."""

    def __init__(self, wanted: dict[Address, Activation], visit: Visit) -> None:
        super().__init__()
        self._wanted, self._visit = wanted, visit

    def see(self, tracer: Tracer, address: Address, tensor: torch.Tensor) -> None:
        if (activation := self._wanted.pop(address, None)) is not None:
            with no_torch_function(), unobserved():
                if tensor.shape != activation.shape:
                    raise Stopped  # the run has taken another path
                self._visit(activation, tensor.data)
