"""The trails of one run, and those that can be told without looking at an op's operands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorscope.checks.numerics import masks
from tensorscope.checks.numerics.op_context import nonfinite_at
from tensorscope.checks.numerics.reasons import Reason
from tensorscope.checks.numerics.trails import NonfiniteOrigin, OriginKind, Trail
from tensorscope.checks.operands import widened
from tensorscope.record.op_traits import PARTIAL_FILLS, SCATTERS, UNINITIALISED
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.internals import (
    is_wrapper_tensor,
    storage_key,
)
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.wrappers import untransformed
from tensorscope.tracing.chunks import without_repeats
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.statistics import (
    first_position,
    is_readable,
    statistics,
)

KINDS = ("nan", "inf")
_UNWRITTEN = Reason("some was never written, or was written outside the traced ops")


class TrailIndex(dict[tuple[Value, str], Trail]):
    """The way that each non-finite value came, by value and "nan" or "inf".

    Attributes:
        stored: The trails of writes by storage, for its other views.
    """

    def __init__(self) -> None:
        self.stored: dict[tuple[int, str], Trail] = {}

    def fault(self, value: Value) -> Trail | None:
        """How this value came to be non-finite; None if it is finite or merely masked."""
        found = (self.get((value, kind)) for kind in KINDS)
        return next((x for x in found if x and x.origin.kind is not OriginKind.MASK), None)

    def follow_vmapped(
        self, record: Record, step: Step, arguments: Arguments, result: Any, may_wait: bool
    ) -> None:
        """The record has no statistics of one sample's tensors, so all are looked at together."""
        outputs = list(map(untransformed, main_tensors(result)))
        if len(outputs) != len(step.outputs) or not (may_wait or outputs[0].is_cpu):
            return
        wholes = [
            replace(describe(x, step.index, i), stats=statistics(x)) for i, x in enumerate(outputs)
        ]
        if not any(x.is_nonfinite for x in wholes):
            return
        for value, tensor in zip(step.operands, main_tensors(arguments), strict=False):
            if value.step is None and value.can_be_nan and is_dense(x := untransformed(tensor)):
                whole = replace(value, shape=x.shape, stats=statistics(x))
                for kind in KINDS:
                    if trail := self.of_unmeasured(record, step, whole, x, kind):
                        self[value, kind] = trail
        self.follow_by_statistics(step, wholes)

    def follow_by_statistics(self, step: Step, wholes: Sequence[Value] = ()) -> None:
        """By the statistics alone, which say where it first appears but not why.

        Under `vmap`, `wholes` stand for the outputs, with all their samples.
        """
        operands = [value for operand in step.operands for value in operand.history()]
        earlier = next(filter(None, map(self.fault, operands)), None)
        is_masked = masks.has_infinite_constant(step) or any(
            (operand, "inf") in self for operand in operands
        )
        for output, value in zip(step.outputs, wholes or step.outputs, strict=True):
            for kind in KINDS:
                if value.stats and getattr(value.stats, kind):
                    origin_kind = (
                        OriginKind.MASK if is_masked and kind == "inf" else OriginKind.FAULT
                    )
                    origin = NonfiniteOrigin(origin_kind, step, value, reason=Reason(""))
                    self[output, kind] = Trail(
                        earlier.origin if earlier else origin, step, value, earlier
                    )

    def of_unmeasured(
        self, record: Record, reader: Step, value: Value, tensor: torch.Tensor, kind: str
    ) -> Trail | None:
        """Find or start a trail for a value that no measured step gave."""
        if value.stats is not None and not getattr(value.stats, kind):
            return None
        if value.across_vmap and (value.across_vmap, kind) in self:
            return self[value.across_vmap, kind]
        history = list(value.history())
        first = history[-1]
        trails = [self[x, kind] for x in history[1:] if (x, kind) in self]
        stored = self.stored.get((storage_key(tensor), kind))
        # Torch reuses storage keys, so a write from before the tensor existed went elsewhere.
        if stored and value.before and stored.step.index >= (first.step or 0):
            trails.append(stored)
        if not trails and (maker := allocation_of(first, record)):
            empty = maker.outputs[0]
            origin = NonfiniteOrigin(OriginKind.UNINITIALISED, maker, empty, reason=_UNWRITTEN)
            trails.append(Trail(origin, maker, empty))
        if trails or value.stats is None or not is_readable(tensor):
            return min(trails, key=lambda trail: trail.precedence, default=None)
        if kind == "inf" and masks.is_mask_from_outside(value, widened(tensor)):
            self[value, kind] = Trail(
                NonfiniteOrigin(OriginKind.MASK, reader, value), reader, value
            )
            return self[value, kind]
        if first.step is None and value is not first and not any(x.replaced_at for x in history):
            first.stats, value = value.stats, first  # the writes to its views brought none
        # A fault is not remembered, so that each reader starts its own path.
        origin = NonfiniteOrigin(
            OriginKind.FAULT,
            reader,
            value,
            first_position(nonfinite_at(without_repeats(tensor), kind)),
        )
        return Trail(origin, reader, value)


def allocation_of(value: Value, record: Record) -> Step | None:
    """The `empty` step whose memory this value shows, if no traced op has written to it since."""
    while value.unwritten and (step := record.producer(value)):
        if step.op in UNINITIALISED:
            return step
        if step.op in SCATTERS or step.op in PARTIAL_FILLS or not step.operands:
            break
        value = step.operands[0]
    return None


def is_dense(tensor: torch.Tensor) -> bool:
    """Other layouts lack the ops that pick out elements, and a DTensor might start a collective."""
    is_special = tensor.is_nested or tensor.is_quantized
    is_wrapped = is_wrapper_tensor(tensor) or untransformed(tensor) is not tensor
    return tensor.layout is torch.strided and not (is_special or is_wrapped)
