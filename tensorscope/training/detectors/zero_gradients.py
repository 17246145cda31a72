"""Finds the op that leaves a layer's gradient at zero, update after update."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tensorscope.checks.silent.gradient_cuts import losses_of
from tensorscope.checks.silent.host_copies import is_ordinary
from tensorscope.checks.silent.producers import line_of, upstream
from tensorscope.checks.silent.zero_gradients import (
    ZERO_GRADIENT,
    Blockage,
    Stage,
    blockages,
    faint_limit,
    has_converged,
)
from tensorscope.checks.silent.zero_reasons import Kind
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, node_of, unobserved
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.nodes import leaves_of
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.events import Audit, Backward, Update
from tensorscope.training.measurements import HostTransfer

_UPDATES = 3  # in a row with no gradient, before that is a finding
_RECOVERY = 5  # in a row with one, before it is taken back
_SECOND_LOOK = 32  # from this iteration on, audits look again at what they found harmless


class GradientMeter(Observer):
    """Measures the gradient that comes to each step's results, while `is_on`.

    Attributes:
        lengths: Still on their devices, one for each pass that came by.
        hooked: The values that a gradient could come to.
        names: The parameters, by id.
        older: Those behind each tensor that was made before the audit, as a generator's sample is.
    """

    def __init__(self) -> None:
        self.lengths: list[tuple[Value, torch.Tensor]] = []
        self.hooked: set[Value] = set()
        self.record, self.is_on = Record(), False
        self.names: dict[int, str] = {}
        self.older: dict[Value, list[Value]] = {}
        self.undo = UndoStack()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        written = arguments[0][:1] if result is None else result
        with no_torch_function():
            for value, tensor in zip(step.outputs, main_tensors(written), strict=False):
                if (node := node_of(tensor)) is not None:
                    hook = functools.partial(self._measure, value, tensor.output_nr)
                    self.undo.callback(node.register_prehook(hook).remove)
                    self.hooked.add(value)
        return result

    def loose_ends(self) -> list[Value]:
        """The losses, and the results that only a later pass could come through."""
        losses = losses_of(self.record)
        used = upstream(losses, self.record, self.hooked.__contains__)
        return [*losses, *(x for x in self.record.results if x not in used)]

    def _measure(self, value: Value, position: int, gradients: Sequence[Any]) -> None:
        with no_torch_function(), unobserved():
            if self.is_on and is_ordinary(gradient := gradients[position]):
                wide = torch.promote_types(gradient.dtype, torch.float32)
                length = torch.linalg.vector_norm(gradient.detach(), dtype=wide)
                self.lengths.append((value, length))


@dataclass
class _Streak:
    """The updates in a row in which one parameter's gradient was faint."""

    first: int
    length: int = 0
    is_explained: bool = False  # an audit has looked for the reason


@dataclass
class _Reported:
    parameters: set[int] = field(default_factory=set)
    recovered: int = 0


class ZeroGradients(Detector):
    """The norms of every update say which parameters starve. Only then does an audit measure the
    gradient at each op, to find the one that stops it."""

    checks = (ZERO_GRADIENT,)
    min_updates = _UPDATES
    reads_gradients = True

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._streaks: dict[int, _Streak] = {}
        self._reported: dict[object, _Reported] = {}
        self._vectors: set[int] = set()  # a bias that cancels is left with rounding errors
        self._meter: GradientMeter | None = None
        self._earlier: GradientMeter | None = None  # of a graph that outlives its audit
        self._not_before, self._patience = 0, 2  # so that parts which come and go cost few audits

    def start(self, undo: UndoStack) -> None:
        undo.callback(self._unhook)

    def before_backward(self, backward: Backward, undo: UndoStack) -> None:
        for meter in (self._meter, self._earlier):
            if meter is not None:
                undo.callback(setattr, meter, "is_on", False)
                meter.is_on = True

    def before_update(self, update: Update) -> None:
        norms = update.norms
        if not norms or update.skipped or update.shares:
            return
        self.loop.checked.add(ZERO_GRADIENT.code)
        limit = faint_limit(norms.values())
        if self._streaks or self._reported or min(norms.values()) < limit:
            self._count(update, limit)
        if (earlier := self._earlier) is not None:
            self._earlier = None
            self._conclude(earlier, update, earlier.loose_ends())

    def observers(self, audit: Audit) -> Iterable[Observer]:
        is_late = audit.iteration >= _SECOND_LOOK
        streaks = (x for x in self._streaks.values() if is_late or not x.is_explained)
        if any(x.length >= _UPDATES - 1 for x in streaks):
            self._meter = GradientMeter()
            return [self._meter]
        return ()

    def audited(self, audit: Audit) -> None:
        meter, self._meter = self._meter, None
        self._vectors = {id(x) for _, x in audit.names.parameters() if x.ndim < 2}
        if meter is None:
            return
        meter.record, meter.names = audit.record, {id(x): n for n, x in audit.names.parameters()}
        flow = audit.tracer.flow
        for tensor, value in flow.live():
            if value.step is None and node_of(tensor) is not None:
                meter.older[value] = [flow.read(x) for x in leaves_of(tensor)]
        if (update := audit.update) is not None and (ripe := self._ripe(update)):
            self._conclude(meter, update, losses_of(audit.record))
            for streak in ripe:
                streak.is_explained = True
        elif self._earlier is None and audit.passes:
            # The next update may be theirs, as a generator's is, or more passes may be to come.
            self._earlier = meter
        else:
            meter.undo.close()

    def _count(self, update: Update, limit: float) -> None:
        norms, streaks = update.norms, self._streaks
        faint = {x for x, norm in norms.items() if norm < limit}
        faint = {x for x in faint if not (norms[x] and x in self._vectors)}
        for key in [x for x in streaks if x in norms and x not in faint]:
            del streaks[key]
        for key in faint:
            if key in streaks or any(key in x.parameter_ids for x in update.passes):
                streaks.setdefault(key, _Streak(update.iteration)).length += 1
        for line, reported in list(self._reported.items()):
            if not reported.parameters.isdisjoint(norms):
                is_dead = not reported.parameters.isdisjoint(faint)
                reported.recovered = 0 if is_dead else reported.recovered + 1
            if reported.recovered >= _RECOVERY:
                self.loop.findings.withdraw(ZERO_GRADIENT.code, line)
                del self._reported[line]
        is_due = any(x.length >= _UPDATES - 1 and not x.is_explained for x in streaks.values())
        if is_due and update.iteration >= self._not_before:
            self.loop.wants_audit = True
            if self._meter is not None:
                self._not_before = update.iteration + self._patience
                self._patience *= 2
                self.loop.wants_audit = not self._ripe(update)

    def _ripe(self, update: Update) -> list[_Streak]:
        return [
            x for key, x in self._streaks.items() if key in update.norms and x.length >= _UPDATES
        ]

    def _conclude(self, meter: GradientMeter, update: Update, ends: Sequence[Value]) -> None:
        meter.undo.close()
        if self._ripe(update):
            norms = {meter.names[x]: norm for x, norm in update.norms.items() if x in meter.names}
            report = functools.partial(self._report, meter, ends, norms)
            self.loop.when_read([length for _, length in meter.lengths], report)

    def _report(
        self,
        meter: GradientMeter,
        ends: Sequence[Value],
        norms: Mapping[str, float],
        transfer: HostTransfer,
    ) -> None:
        record, ids = meter.record, {name: key for key, name in meter.names.items()}
        gradients: dict[Value, float] = {}
        for value, length in meter.lengths:
            gradients[value] = max(transfer.number(length), gradients.get(value, 0))
        ends = [x for x in ends if x in gradients]
        graphless = {x for step in record.steps for x in step.outputs} - meter.hooked
        for blockage in blockages(record, ends, gradients, norms, graphless, meter.older):
            keys = {ids[x.name] for x in blockage.parameters} & self._streaks.keys()
            streaks = [self._streaks[x] for x in keys if self._streaks[x].length >= _UPDATES]
            if streaks and _is_fault(blockage, first := min(x.first for x in streaks), ends):
                count, line = max(x.length for x in streaks), line_of(blockage.step.site)
                found = blockage.finding(f", in {count:,} updates in a row")
                self.loop.findings.add(replace(found, step=None, iteration=first), line)
                self._reported.setdefault(line, _Reported()).parameters.update(keys)

    def _unhook(self) -> None:
        for meter in filter(None, (self._meter, self._earlier)):
            meter.undo.close()


def _is_fault(blockage: Blockage, first: int, losses: Sequence[Value]) -> bool:
    """A gradient that ends after training has begun may have been switched off, or be done."""
    kind, op = blockage.reason.kind, blockage.step.op
    if kind is not Kind.SATURATED:
        is_hinge = kind is Kind.OTHER and ("margin" in op or "hinge" in op)
        return first < _UPDATES and not is_hinge
    is_unmeant = blockage.stage is Stage.HIDDEN or blockage.is_total or first < _UPDATES
    return is_unmeant and not has_converged(losses)
