"""Replays a region, and takes all that a function needs from it."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorscope.errors import ReplayError
from tensorscope.extraction.bodies import copy_of
from tensorscope.extraction.op_recorder import OpRecorder
from tensorscope.extraction.regions import Region, descendants
from tensorscope.extraction.statements import OpStatement, Variable
from tensorscope.record.op_traits import EXPOSING, FUSED, VALUE_READS
from tensorscope.record.steps import ModuleCall, Record, Site, Value
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.verifier import check_repeats
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import function_modes, no_torch_function, set_function_modes
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.module_names import argument_names
from tensorscope.tracing.observer import Stopped
from tensorscope.tracing.ops import identify
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer, active_tracer

_READS = VALUE_READS | EXPOSING | {"index", "is_nonzero"}


@dataclass(frozen=True)
class RegionCall:
    """How a cluster was called."""

    call: ModuleCall  # the replay's
    module: nn.Module | None  # a copy
    arguments: Arguments  # with a variable for each tensor
    variables: list[Variable]
    settings: dict[str, Any]  # the arguments by name
    modes: Modes
    rng: RngState


@dataclass(frozen=True)
class RegionOutput:
    """One result of a region."""

    variable: Variable
    value: Value  # with its statistics
    after: int  # how many statements had run


class RegionRecorder(OpRecorder):
    """Replays a region, and records its statements, its call and its outputs."""

    def __init__(self, replayer: Replayer, region: Region) -> None:
        super().__init__(replayer, region.steps)
        self.region = region
        self.entry: RegionCall | None = None
        self.outputs: list[RegionOutput] = []
        self.value_reads: list[tuple[Value, Site]] = []  # by Python, where no statement sees
        self.replayed = Record()
        self._wanted = {value: place for place, value in enumerate(region.outputs)}
        self._outputs_by_value: dict[Value, RegionOutput] = {}
        self._ends = max(region.steps, default=-1) + 1

    def record(self, grad: bool) -> None:
        call = self.region.call
        with UndoStack() as undo:
            if not ran_fused(self.replayer.record):  # one more mode would turn that path off
                undo.callback(set_function_modes, modes := function_modes())
                set_function_modes([*modes, _ValueReads(self.value_reads)])
            with self.replaying(
                undo, self.chosen, grad, call.stack()[:1] if call else ()
            ) as replay:
                self.replayed = replay.record

    def sites_that_read(self, inputs: Collection[Variable]) -> list[Site]:
        """Where Python, in the region, read the value of a tensor that depends on the inputs."""
        values = {value for value, variable in self.known.items() if variable in inputs}
        steps = descendants(self.replayed, range(len(self.replayed.steps)), values)
        return [site for x, site in self.value_reads if x in values or x.step in steps]

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        wanted = self.region.call
        if (
            wanted is None
            or self.entry is not None
            or (call.path, call.kind) != (wanted.path, wanted.kind)
        ):
            return arguments
        if self.position(tracer) == wanted.start:
            self.value_reads.clear()
            names = argument_names(target, len(arguments[0]))
            named = dict(zip(names, arguments[0], strict=True)) | arguments[1]
            with no_torch_function():
                variables = [
                    self.variable(tracer, tensor, hint="" if path.startswith("args[") else path)
                    for name, argument in named.items()
                    for path, tensor in tensors_in(argument, name)
                ]
                templates = mapped(
                    arguments, torch.Tensor, lambda x: self.variable(tracer, x), copy_all=True
                )
                module = copy_of(target) if isinstance(target, nn.Module) else None
            settings = _plain_settings(
                vars(module) if module is not None else {}
            ) | _plain_settings(named)
            self.entry = RegionCall(
                call, module, templates, variables, settings, Modes.now(), RngState.now()
            )
        return arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        if self.entry is not None and call is self.entry.call:
            with no_torch_function():
                self.outputs = [
                    self._output(self.variable(tracer, tensor), tensor)
                    for tensor in main_tensors(output)
                ]
            if self.outputs and self.region.call and self.region.call.output:
                before = self.region.call.output
                check_repeats(self.region.title, before, self.outputs[0].value.stats)
            raise Stopped
        return output

    def statement_recorded(
        self, tracer: Tracer, statement: OpStatement, made: list[torch.Tensor]
    ) -> None:
        if self.entry is not None:
            return
        values, ran = statement.step.outputs, self.position(tracer) + 1
        for value, variable, tensor in zip(values, statement.makes, made, strict=False):
            if value in self._wanted:
                self._outputs_by_value[value] = self._output(variable, tensor)
                check_repeats(
                    f"step {value.step}",
                    value,
                    self._outputs_by_value[value].value.stats,
                )
        if ran >= self._ends:
            for value in self._wanted.keys() - self._outputs_by_value.keys():
                self._outputs_by_value[value] = self._rewritten(value)
            self.outputs = [self._outputs_by_value[value] for value in self.region.outputs]
            raise Stopped

    def _rewritten(self, value: Value) -> RegionOutput:
        """A result of the model that was last written to through a view."""
        variable = next((self.known[x] for x in value.history() if x in self.known), None)
        if variable is None:
            raise ReplayError(
                f"Step {value.step} is inside a custom autograd function, which cannot be cut "
                "open. Choose the function's own step."
            )
        return RegionOutput(variable, value, len(self.statements))

    def _output(self, variable: Variable, tensor: torch.Tensor) -> RegionOutput:
        value = describe(tensor)
        value.stats, value.unwritten = statistics(tensor), variable.value.unwritten
        return RegionOutput(variable, value, len(self.statements))


class _ValueReads(TorchFunctionMode):
    """Notes the calls that only read, such as `item` or `if x:`, which no observer is shown."""

    def __init__(self, reads: list[tuple[Value, Site]]) -> None:
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, op = active_tracer(), identify(func)
        if tracer and op.name in _READS and not op.cast and (not op.query or not tracer.paused):
            site = users_site(sys._getframe())
            self._reads += [(tracer.flow.read(tensor), site) for tensor in main_tensors(args)]
        return func(*args, **(kwargs or {}))


def ran_fused(record: Record) -> bool:
    return any(step.op in FUSED for step in record.steps)


def _plain_settings(members: dict[str, Any]) -> dict[str, Any]:
    """The numbers, flags and words among a module's attributes or a call's arguments."""

    def is_plain(item: object) -> bool:
        if type(item) in (tuple, torch.Size):
            return all(map(is_plain, item))  # type: ignore[call-overload]
        return type(item) in (bool, int, float, str)

    return {key: x for key, x in members.items() if not key.startswith("_") and is_plain(x)}
