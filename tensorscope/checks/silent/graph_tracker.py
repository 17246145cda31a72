"""Notes which values have an autograd graph behind them, and each place where one ends."""

import linecache
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.silent.producers import carried, is_state, upstream
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.op_traits import EXPOSING
from tensorscope.record.steps import NOWHERE, Site, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, node_of, storage_key
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import Sites
from tensorscope.tracing.tracer import Tracer

NO_GRAD, REWRAPPED = "no_grad", "rewrapped"

_REWRAPS = re.compile(r"^[^#]*\b(Variable|Parameter)\(")
_LINES_AHEAD = 8
_NUMBER_READS = ("item", "float", "tolist")


@dataclass(frozen=True, eq=False)
class Cut:
    """A place past which no gradient goes back.

    Attributes:
        how: The op, `NO_GRAD` or `REWRAPPED`.
        step: The op's step or, for a call that is no step, a step next to it.
        sources: What went in.
        number: What came out, if that is a Python number.
        position: For a call that is no step, how many steps came before it.
    """

    how: str
    step: Step
    site: Site
    module: str
    sources: tuple[Value, ...]
    number: float | None = None
    position: int = 0


class GraphTracker(Observer):
    """Follows `requires_grad` through a run.

    Attributes:
        connected: The values from which a gradient would reach something that asks for one.
        hollow: Those that have a graph only because a lone number was marked as needing one.
        cuts: By the value that came out.
        exits: The reads that took elements out of torch, in order.
    """

    def __init__(self, is_active: bool = True) -> None:
        self.connected: set[Value] = set()
        self.hollow: set[Value] = set()
        self.cuts: dict[Value, Cut] = {}
        self.exits: list[Cut] = []
        self._is_active, self._sites = is_active, Sites()
        self._early: list[Callable[[Step], Cut]] = []  # exits before the first step
        self._no_grad = NOWHERE  # the line that switched gradients off, while they are off
        self._latest: tuple[Value | None, int] = (None, 0)  # the last result, and its storage

    def listens(self, event: str) -> bool:
        return self._is_active and super().listens(event)

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if self._early:
            self.exits, self._early = [make(step) for make in self._early], []
        if not self.connected.issuperset(step.operands):
            with no_torch_function():
                self._meet_all(tracer, step.args, arguments[0])
                if step.kwargs:
                    self._meet_all(tracer, step.kwargs.values(), arguments[1].values())
        if op.name in EXPOSING and step.operands:
            self._note_exit(tracer, op.name, step.operands[0], None)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        connected = self.connected
        if isinstance(step, FunctionStep):
            if step.outer is not None or step.is_kernel:
                return result
            inner = tracer.record.steps[step.start : step.index]
            operands = [*step.operands, *(x for y in inner for x in y.operands if x.step is None)]
        elif tracer.function is not None:  # its ops are not differentiated, and it may be
            return result
        else:
            operands = step.operands
        if connected.isdisjoint(operands):
            if self.hollow and not self.hollow.isdisjoint(step.operands):
                self.hollow.update(step.outputs)
            if self.cuts and step.outputs and type(result) is torch.Tensor:
                self._latest = step.outputs[0], storage_key(result)
            return result
        tensors = (result,) if isinstance(result, torch.Tensor) else main_tensors(result)
        with no_torch_function():
            for value, tensor in zip(step.outputs, tensors, strict=False):
                self._latest = value, storage_key(tensor)
                if node_of(tensor) is not None or (
                    tensor.requires_grad and _is_first(tensor, arguments)
                ):
                    connected.add(value)
                    continue
                if step.op == "requires_grad_":  # a frozen weight is no cut
                    continue
                given = carried(step) if operands is step.operands else dict.fromkeys(operands)
                if sources := tuple(x for x in given if x in connected):
                    self.cuts[value] = self._cut(step, sources)
        return result

    def after_query(self, tracer: Tracer, op: Op, args: Sequence[Any], result: Any) -> None:
        if tracer.function is not None:
            return
        if not (args and isinstance(args[0], torch.Tensor)):
            if torch.is_grad_enabled():
                self._no_grad = NOWHERE
            elif self._no_grad is NOWHERE:
                self._no_grad = self._sites.users(sys._getframe())
        elif op.name in _NUMBER_READS:
            number = result if isinstance(result, float) else None
            with no_torch_function():
                self._meet(tracer, source := tracer.flow.read(args[0]), args[0])
            self._note_exit(tracer, op.name, source, number)

    def after_outermost(self, tracer: Tracer, call: object, output: Any) -> None:
        with no_torch_function():
            for tensor in main_tensors(output):
                self._meet(tracer, tracer.flow.read(tensor), tensor)

    def _meet(self, tracer: Tracer, value: Value, tensor: torch.Tensor) -> None:
        """A tensor can get a graph with no op, by its attribute or from code that is unseen."""
        if value in self.connected or value in self.hollow:
            return
        if value.step is None and not is_state(value) and node_of(tensor) is None:
            self._note_rewrapping(tracer, value, tensor)
        if not tensor.requires_grad:
            return
        if node_of(tensor) is not None:
            self.cuts.pop(value, None)
        is_marked = node_of(tensor) is None and (value.step is not None or value in self.cuts)
        (self.hollow if is_marked and value.numel == 1 else self.connected).add(value)

    def _meet_all(self, tracer: Tracer, templates: Iterable[Any], given: Iterable[Any]) -> None:
        for template, argument in zip(templates, given, strict=False):
            if (kind := type(template)) is Value:
                if template.origin == "parameter" and template.name:
                    if argument.requires_grad:
                        self.connected.add(template)
                elif template not in self.connected:
                    self._meet(tracer, template, argument)
            elif kind is list or kind is tuple:
                self._meet_all(tracer, template, argument)

    def _note_rewrapping(self, tracer: Tracer, value: Value, leaf: torch.Tensor) -> None:
        """`Variable(x)` and `Parameter(x)` are no ops, but their result lies in `x`'s memory."""
        latest, storage = self._latest
        if latest is None or latest.shape != value.shape or storage != storage_key(leaf):
            return
        if latest in self.connected and (step := tracer.record.producer(latest)):
            self.cuts[value] = Cut(REWRAPPED, step, _rewrapping(step.site), step.module, (latest,))
        elif earlier := self.cuts.keys() & upstream([latest], tracer.record, self._is_past_cut):
            self.cuts[value] = max((self.cuts[x] for x in earlier), key=lambda x: x.step.index)

    def _is_past_cut(self, value: Value) -> bool:
        return value not in self.cuts

    def _cut(self, step: Step, sources: tuple[Value, ...]) -> Cut:
        if torch.is_grad_enabled():
            return Cut(step.op, step, step.site, step.module, sources)
        site = step.site if self._no_grad is NOWHERE else self._no_grad
        return Cut(NO_GRAD, step, site, step.module, sources)

    def _note_exit(self, tracer: Tracer, how: str, source: Value, number: float | None) -> None:
        steps = tracer.record.steps
        self._latest = None, 0  # what comes back may get the key of a storage that has been freed
        if not (self.connected and tracer.record.complete):
            return
        place = self._sites.users(sys._getframe()), tracer.path

        def exit_after(step: Step, position: int = len(steps)) -> Cut:
            return Cut(how, step, *place, (source,), number, position)

        if steps:
            self.exits.append(exit_after(steps[-1]))
        else:
            self._early.append(exit_after)


def _rewrapping(made_at: Site) -> Site:
    """No event tells of a `Variable`, so its line is looked for below the op that made its data."""
    for site in (made_at.shown, made_at.shown.caller or NOWHERE):
        for line in range(site.line, site.line + _LINES_AHEAD):
            if _REWRAPS.search(linecache.getline(site.file, line)):
                return site if line == site.line else replace(site, line=line, code=None, offset=0)
    return made_at


def _is_first(tensor: torch.Tensor, arguments: Arguments) -> bool:
    return bool(arguments[0]) and tensor is arguments[0][0]
