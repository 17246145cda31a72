"""Replays a region, and takes all that a function needs from it."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorscope.errors import ReplayError
from tensorscope.extraction.bodies import copy_of
from tensorscope.extraction.guards import Read, ReadMode, size_conditions, value_condition
from tensorscope.extraction.op_recorder import OpRecorder
from tensorscope.extraction.read_sites import (
    ReadSite,
    is_argument_of,
    is_only_reported,
    is_shortcut_not_taken,
)
from tensorscope.extraction.regions import Reach, Region
from tensorscope.extraction.statements import Guard, OpStatement, Variable
from tensorscope.record.op_traits import FUSED
from tensorscope.record.steps import ModuleCall, Record, Site, Step, Value
from tensorscope.record.value_sizes import ValueSized
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.verifier import check_repeats
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import function_modes, no_torch_function, set_function_modes
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.module_names import argument_names
from tensorscope.tracing.observer import Stopped
from tensorscope.tracing.statistics import statistics
from tensorscope.tracing.tracer import Tracer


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
    """Replays a region, and records its statements and guards, its call and its outputs."""

    def __init__(
        self, replayer: Replayer, region: Region, for_guards: Collection[int] = ()
    ) -> None:
        """`for_guards` are further steps to record, as `missing_steps` gives them."""
        super().__init__(replayer, {*region.steps, *for_guards})
        self.region = region
        self.entry: RegionCall | None = None
        self.outputs: list[RegionOutput] = []
        self.read_by_python: set[Variable] = set()
        self._reach = Reach(replayer.record, region)
        self._numbers: dict[int, int] = {}  # of the trace's steps, by the replay's
        self._unrecorded: set[int] = set()  # Python read their results, and they were not chosen
        self._value_sized = ValueSized()
        self._wanted = {value: place for place, value in enumerate(region.outputs)}
        self._outputs_by_value: dict[Value, RegionOutput] = {}
        self._ends = max(region.steps, default=-1) + 1
        self._sites = {x for at in region.steps for x in _stack(replayer.record.steps[at].site)}
        self._lone_reads = [
            x
            for x in (() if region.call else replayer.tape.reads)
            if x.position < self._ends
            and self._needs_guard(ReadSite(x.site, None), x.number)
            and self._is_recorded(x.position, {x.value.step} - {None}, {x.value.name})  # type: ignore[arg-type]
        ]

    def record(self, grad: bool) -> None:
        call = self.region.call
        with UndoStack() as undo:
            undo.callback(set_function_modes, modes := function_modes())
            set_function_modes([*modes, ReadMode(self._guard)])
            with self.replaying(undo, self.chosen, grad, call.stack()[:1] if call else ()):
                pass

    def missing_steps(self) -> set[int]:
        """Those that no output needs and a guard does, as the `sum` of `if x.sum() > 0:`."""
        return self._reach.leading_to(self._unrecorded)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        self._value_sized.note(step)
        self._numbers[step.index] = self.position(tracer)
        return super().after_op(tracer, step, arguments, result)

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
        self._guard_lone_reads(tracer, dict(zip(statement.makes, made, strict=False)))
        values, ran = statement.step.outputs, self.position(tracer) + 1
        for value, variable, tensor in zip(values, statement.makes, made, strict=False):
            if value in self._wanted:
                self._outputs_by_value[value] = self._output(variable, tensor)
                check_repeats(
                    f"step {value.step}",
                    value,
                    self._outputs_by_value[value].value.stats,
                )
        if ran >= self._ends and not self.outputs:
            for value in self._wanted.keys() - self._outputs_by_value.keys():
                self._outputs_by_value[value] = self._rewritten(value)
            self.outputs = [self._outputs_by_value[value] for value in self.region.outputs]
            if not self.region.ends_run:  # or a branch may yet choose what to return
                raise Stopped

    def _guard(self, tracer: Tracer, read: Read) -> None:
        with no_torch_function():
            values = list(map(tracer.flow.read, read.tensors))
            is_sized = any(map(self._value_sized.holds, values))
            if (read.is_of_size and not is_sized) or not self._may_vary(tracer, values):
                return
            self.read_by_python.update(self.variable(tracer, x) for x in read.tensors)
            if not self._needs_guard(source := ReadSite(read.site, sys._getframe()), read.answer):
                return
            conditions = [*size_conditions(read, source)] if is_sized else []
            conditions += [] if read.is_of_size else [value_condition(read, source)]
            for code, given in conditions:
                args = [self.variable(tracer, x) if torch.is_tensor(x) else x for x in given]
                self._add_guard(tracer, source.site, code, args)

    def _needs_guard(self, source: ReadSite, answer: object) -> bool:
        """An assertion has one only if its test is known. Its whole value would refuse too much."""
        if is_shortcut_not_taken(site := source.site, answer):
            return False
        has_test = isinstance(answer, bool) or source.predicates() is not None
        return not is_only_reported(site, not has_test) or is_argument_of(site, self._sites)

    def _guard_lone_reads(self, tracer: Tracer, made: dict[Variable, torch.Tensor]) -> None:
        """Each as soon as a statement has made or taken its tensor."""
        for lone in [x for x in self._lone_reads if x.value in self.known]:
            self._lone_reads.remove(lone)
            variable = self.known[lone.value]
            tensor = variable.captured.tensor if variable.captured else None
            if (tensor := made.get(variable, tensor)) is not None:
                read = Read("item", ((tensor,), {}), lone.number)
                code, (_, *rest) = value_condition(read, ReadSite(lone.site, None))
                self._add_guard(tracer, lone.site, code, [variable, *rest])

    def _add_guard(self, tracer: Tracer, site: Site, code: str, args: Sequence[Any]) -> None:
        step = Step(self.position(tracer), "bool", bool, (), {}, [], tracer.current, site)
        reads = [x for x in args if isinstance(x, Variable)]
        guard = Guard(step, bool, (tuple(args), {}), reads, Modes.now(), condition=code)
        self.statements.append(guard)

    def _may_vary(self, tracer: Tracer, values: Sequence[Value]) -> bool:
        """Whether a read of these is the function's to guard, and statements have made them."""
        if self.is_in_whole_function:  # which reads them again at each call
            return False
        if self.region.call is not None:
            return self.entry is not None
        versions = [x for value in values for x in value.history()]
        steps = {self._numbers.get(x.step, -1) for x in versions if x.step is not None}
        names = {x.name for x in versions if x.step is None}
        return self._is_recorded(self.position(tracer), steps, names)

    def _is_recorded(self, position: int, steps: set[int], names: set[str]) -> bool:
        """For a read within the region's reach. If it is not, its steps are noted as missing."""
        if not self._reach.includes(position, steps, names):
            return False
        self._unrecorded |= (missing := steps & self._reach.steps - set(self.chosen))
        return not missing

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


def _stack(site: Site | None) -> Iterator[Site]:
    while site is not None and not site.starts_run:
        yield site
        site = site.caller


def ran_fused(record: Record) -> bool:
    return any(step.op in FUSED for step in record.steps)


def _plain_settings(members: dict[str, Any]) -> dict[str, Any]:
    """The numbers, flags and words among a module's attributes or a call's arguments."""

    def is_plain(item: object) -> bool:
        if type(item) in (tuple, torch.Size):
            return all(map(is_plain, item))  # type: ignore[call-overload]
        return type(item) in (bool, int, float, str)

    return {key: x for key, x in members.items() if not key.startswith("_") and is_plain(x)}
