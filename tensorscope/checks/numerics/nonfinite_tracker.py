"""Follows every NaN and inf as the model runs, while the operands can still be looked at.

A finite step costs one look at its statistics. For the others, each output gets a trail that
leads back to its origin: the step that computed it from finite operands, a tensor from outside, or
an infinite constant, which is a mask and no fault until some step turns it into NaN.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorscope.checks.guard import guarded
from tensorscope.checks.numerics import masks, mixed_origins, origins
from tensorscope.checks.numerics.cholesky_audit import CholeskyAudit
from tensorscope.checks.numerics.function_trails import trail_of_result
from tensorscope.checks.numerics.grad_audit import GradientAudit
from tensorscope.checks.numerics.mixed_origins import NanShare
from tensorscope.checks.numerics.op_context import OpContext
from tensorscope.checks.numerics.plain_outputs import nonfinite_numbers
from tensorscope.checks.numerics.trail_index import KINDS, TrailIndex, is_dense
from tensorscope.checks.numerics.trails import NonfiniteOrigin, OriginKind, Trail
from tensorscope.checks.numerics.zero_numbers import NUMBER_READS, ZeroNumbers
from tensorscope.checks.numerics.zeros import ZeroSearch
from tensorscope.checks.operands import widened
from tensorscope.record.function_steps import FunctionStep, before_return
from tensorscope.record.op_traits import PRESERVING
from tensorscope.record.steps import ModuleCall, Record, Statistics, Step, Value
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.internals import (
    no_torch_function,
    storage_key,
    unobserved,
)
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped, tensors_in
from tensorscope.torch_compat.wrappers import no_transforms
from tensorscope.tracing.chunks import without_repeats
from tensorscope.tracing.dataflow import Dataflow
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.statistics import is_readable, statistics
from tensorscope.tracing.tracer import Tracer

LiveOperands = dict[Value, torch.Tensor]


# Besides the ops that only hand elements on, these drop some without their size mattering.
_DISCARDS = re.compile(r"where|masked_|tri[ul]|select_|index_|diag|zero_|fill_|copy_|new_|.*_like$")
_CHECK = "The NaN check"
_MAX_SHARED = 32  # each costs a flag per element, and nearly all are read again soon or never
_OPERAND_KEYWORDS = ("input", "other", "exponent")


class NonfiniteTracker(Observer):
    """Follows each NaN and inf of a run from where it first appears.

    Attributes:
        overflows: The origins at which a finite result did not fit its dtype.
        untraced: The outputs with a NaN or inf that no step's result had, each as the record has
            it and as it was returned.
        unmeasured: The same for those whose statistics were not there when they were returned.
            They arrive from an accelerator after the run, and never if it cannot be read.
        plain_outputs: The NaNs and infs that a call returned in numbers and arrays.
        audit: Checks `.grad` after each backward pass of the user's.
        factorisations: Checks each Cholesky factorisation that passed.
    """

    def __init__(self, replaying: bool = False, stats: bool = True) -> None:
        """Only in a replay may it make an accelerator wait. Without `stats` it sees no op."""
        self._replaying, self._stats = replaying, stats
        self.trails = TrailIndex()
        self.overflows: list[NonfiniteOrigin] = []
        self.untraced: dict[Value, Value] = {}
        self.unmeasured: dict[Value, Value] = {}
        self.plain_outputs: dict[ModuleCall, Statistics] = {}
        self.audit = GradientAudit()
        self.factorisations = CholeskyAudit()
        self._zero_numbers = ZeroNumbers()
        self._shared: dict[Value, list[NanShare]] = {}  # values with NaNs from several origins

    def listens(self, event: str) -> bool:
        return super().listens(event) and (self._stats or event == "after_outermost")

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        """A tensor from outside that an op is about to overwrite has to be measured first."""
        if op.in_place and step.call and step.operands and step.operands[0].step is None:
            for tensor in op.written(*arguments)[:1]:
                if tensor.is_cpu or self._replaying:
                    step.operands[0].stats = step.operands[0].stats or statistics(tensor)

    def after_query(self, tracer: Tracer, op: Op, args: Sequence[Any], result: Any) -> None:
        if op.name in NUMBER_READS and result == 0:
            self._zero_numbers.add(tracer.flow.read(args[0]))

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        for value in step.outputs:
            stats = value.stats
            if stats is not None and (stats.nan or stats.inf):
                guard = guarded(tracer.record, _CHECK)
                with guard, no_torch_function(), unobserved(), grad_mode(False):
                    self._follow(tracer, step, arguments, result)
                    return result
                with guard:
                    self.trails.follow_by_statistics(step)
                return result
            if stats is None and tracer.meter and tracer.meter.saw_vmap and not value.unwritten:
                guard = guarded(tracer.record, _CHECK)
                with guard, no_torch_function(), unobserved(), no_transforms(), grad_mode(False):
                    self.trails.follow_vmapped(
                        tracer.record, step, arguments, result, self._replaying
                    )
                break
        if step.op == "backward":
            with guarded(tracer.record, "The check of `.grad`"):
                self.audit.after_backward(step, tracer.names, tracer.record)
        elif step.op == "cholesky" and step.outputs and tracer.record.complete:
            guard = guarded(tracer.record, "The check of `cholesky`")
            with guard, no_torch_function(), unobserved(), grad_mode(False):
                self.factorisations.after_cholesky(step, main_tensors(arguments)[0], result)
        if self.overflows and step.outputs and _absorbs(step):
            for trail in filter(None, map(self.trails.fault, step.operands)):
                trail.origin.absorbed_by = trail.origin.absorbed_by or step
        return result

    def after_outermost(self, tracer: Tracer, call: ModuleCall, output: Any) -> None:
        with guarded(tracer.record, _CHECK), no_torch_function(), unobserved(), grad_mode(False):
            if counts := nonfinite_numbers(output):
                self.plain_outputs[call] = counts
            if tracer.meter is None or not tracer.record.complete:
                return
            for tensor in main_tensors(output):
                value = tracer.flow.read(tensor)
                self._follow_rewritten(tracer.record, value, tensor)
                for kind in KINDS:
                    if value.across_vmap and (trail := self.trails.get((value.across_vmap, kind))):
                        self.trails[value, kind] = trail
                if value.can_be_nan and not tensor.is_meta:
                    self._measure_returned(tracer.meter, value, tensor)

    def _follow_rewritten(self, record: Record, value: Value, tensor: torch.Tensor) -> None:
        """No op may have read a result since a hook replaced it or a view of it was written to."""
        if value.before is None or value.step is None or value.stride is None:
            return
        value.stats = value.stats or statistics(tensor)
        for kind in KINDS if value.stats else ():
            writer = record.steps[value.step]
            if trail := self.trails.of_unmeasured(record, writer, value, tensor, kind):
                self.trails[value, kind] = trail

    def _measure_returned(self, meter: Meter, value: Value, tensor: torch.Tensor) -> None:
        """A custom kernel or NumPy writes through a pointer, which no step's statistics show."""
        if self.trails.fault(value) or _is_still_finite(value, tensor):
            return
        returned = replace(value, stats=None)
        meter.measure(returned, tensor)
        if returned.stats is None:
            self.unmeasured[value] = returned
        elif has_new_nonfinite(value, returned) and (
            returned.has_nan or not self._is_mask(value, returned, tensor)
        ):
            self.untraced[value] = returned

    def _is_mask(self, value: Value, returned: Value, tensor: torch.Tensor) -> bool:
        return (value, "inf") in self.trails or (
            is_dense(tensor)
            and masks.is_mask_from_outside(returned, widened(without_repeats(tensor)))
        )

    def _follow(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> None:
        op, record = identify(step.func), tracer.record
        written = op.written(*arguments)
        operands = [tensor for _, tensor in tensors_in(arguments, objects=False)]
        # An op that only takes its dtype or shape from a tensor may be given a freed one.
        lost = {id(x) for x in (*written, *itertools.filterfalse(is_readable, operands))}
        if not all(map(is_dense, (*operands, *main_tensors(result)))):
            self.trails.follow_by_statistics(step)
            return
        live = dict(zip(step.operands, operands, strict=False))
        if isinstance(step, FunctionStep):
            self._follow_function(record, step, live, main_tensors(result))
            return
        # One copy of each, since operands are told apart by identity.
        widen = functools.cache(lambda x: x if id(x) in lost else widened(x))
        if any(x.itemsize == 1 for x in operands):
            arguments = mapped(arguments, torch.Tensor, widen, objects=False)
        intact = {value: widen(x) for value, x in live.items() if id(x) not in lost}
        given = [*arguments[0], *(arguments[1][x] for x in _OPERAND_KEYWORDS if x in arguments[1])]
        args = [None if id(x) in lost else x for x in (given[::-1] if op.reflected else given)]
        held = functools.cache(lambda: {value: x for x, value in tracer.flow.live()})
        zeros = ZeroSearch(
            record, lambda x: _if_intact(held().get(x), x, tracer.flow), self._zero_numbers
        )
        for value, output in zip(step.outputs, main_tensors(result) or written, strict=False):
            for kind in KINDS:
                if value.stats is None or not getattr(value.stats, kind):
                    continue
                context = OpContext(
                    step, args, intact, bool(written), value, widened(output), kind, zeros
                )
                self.trails[value, kind] = self._trail_of_output(record, context, arguments, live)
                if written:
                    self.trails.stored[storage_key(output), kind] = self.trails[value, kind]

    def _follow_function(
        self, record: Record, step: FunctionStep, given: LiveOperands, results: list[torch.Tensor]
    ) -> None:
        inner = [before_return(step, value) for value in step.outputs]
        live = given | {x: tensor for x, tensor in zip(inner, results, strict=True) if x}

        def trail_of(value: Value, kind: str) -> Trail | None:
            if (value, kind) in self.trails or not (value in live and _is_unmeasured(value)):
                return self.trails.get((value, kind))
            if value not in step.overwritten:
                value.stats = value.stats or statistics(live[value])
            return self.trails.of_unmeasured(record, step, value, live[value], kind)

        for value, before, tensor in zip(step.outputs, inner, results, strict=True):
            if before in self._shared:
                self._shared[value] = self._shared.pop(before)
            for kind in (x for x in KINDS if value.stats and getattr(value.stats, x)):
                self.trails[value, kind] = trail_of_result(step, value, tensor, kind, trail_of)
                if before is None:
                    self.trails.stored[storage_key(tensor), kind] = self.trails[value, kind]

    def _trail_of_output(
        self, record: Record, context: OpContext, arguments: Arguments, live: LiveOperands
    ) -> Trail:
        carried = self._carried(record, context, live, context.kind)
        if context.kind == "nan":
            if carried and (trail := self._earliest_share(context, arguments, carried)):
                return trail
            carried = carried or self._carried(record, context, live, "inf")
        earlier = min(carried.values(), key=lambda trail: trail.precedence, default=None)
        if earlier is not None and earlier.origin.kind is not OriginKind.MASK:
            return Trail(earlier.origin, context.step, context.value, earlier)
        origin = origins.classify(context, earlier.origin if earlier else None)
        if origin.reason and origin.reason.overflow:
            self.overflows.append(origin)
        is_old_mask = earlier is not None and earlier.origin is origin
        return Trail(origin, context.step, context.value, earlier if is_old_mask else None)

    def _earliest_share(
        self, context: OpContext, arguments: Arguments, carried: dict[Value, Trail]
    ) -> Trail | None:
        """The earliest of several origins with NaNs in the output. None if there is only one."""
        if not (mixed_origins.can_pass(context) and carried.keys() <= context.intact.keys()):
            return None
        new = context.new_nans()
        identities = {trail.origin for trail in carried.values()}
        if new is None and len(identities) == 1 and self._shared.keys().isdisjoint(carried):
            return None
        held = {
            value: self._shared.get(value) or [NanShare(trail, context.intact[value].isnan())]
            for value, trail in carried.items()
        }
        passed = mixed_origins.passed_on(context, arguments, held)
        if new is not None:
            passed.append(
                NanShare(Trail(origins.computed(context, new), context.step, context.value), new)
            )
        if len(passed) > 1:
            self._shared[context.value] = passed
            if len(self._shared) > _MAX_SHARED:
                del self._shared[next(iter(self._shared))]
        return passed[0].trail if passed else None

    def _carried(
        self, record: Record, context: OpContext, live: LiveOperands, kind: str
    ) -> dict[Value, Trail]:
        """The trails that the output may take over from its operands."""
        trails = {x: self.trails[x, kind] for x in live if (x, kind) in self.trails}
        # Once a fault is on its way, measuring every weight that it meets would be waste.
        if mixed_origins.can_pass(context) or all(
            x.origin.kind is not OriginKind.FAULT for x in trails.values()
        ):
            for value in [x for x in live if x not in trails and _is_unmeasured(x)]:
                if value.stats is None and value in context.intact:
                    value.stats = statistics(live[value])
                if trail := self.trails.of_unmeasured(
                    record, context.step, value, live[value], kind
                ):
                    trails[value] = trail
        return {value: trail for value, trail in trails.items() if context.takes(value, kind)}


def has_new_nonfinite(value: Value, returned: Value) -> bool:
    """Whether an output was returned with NaNs or infs that the step which made it did not give."""
    was_measured = value.stats is not None and value.position is not None and not value.unwritten
    if returned.stats is None or value.stats is None or not was_measured:
        return returned.is_nonfinite
    return returned.stats.nan > value.stats.nan or returned.stats.inf > value.stats.inf


def _if_intact(tensor: torch.Tensor | None, value: Value, flow: Dataflow) -> torch.Tensor | None:
    """The tensor, if it still holds this value and can be read."""
    if tensor is None or flow.read(tensor) is not value or not is_readable(tensor):
        return None
    return widened(tensor) if is_dense(tensor) else None


def _is_unmeasured(value: Value) -> bool:
    if not value.can_be_nan or value.device.type == "meta":
        return False
    return value.position is None or (value.stats is None and value.unwritten)


def _is_still_finite(value: Value, tensor: torch.Tensor) -> bool:
    """A sum is finite only if every element is, and costs a fraction of the statistics."""
    is_ordinary = tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize > 1
    return (
        value.stats is not None
        and is_ordinary
        and is_dense(tensor)
        and is_readable(tensor)
        and math.isfinite(without_repeats(tensor).sum())
    )


def _absorbs(step: Step) -> bool:
    """Whether this step's finite result depends on how large its operands were."""
    if isinstance(step, FunctionStep):  # the ops inside it have shown that
        return False
    if step.outputs[0].dtype.is_floating_point:
        return not (step.op in PRESERVING or _DISCARDS.match(step.op))
    return step.op in ("argmax", "argmin", "argsort")
