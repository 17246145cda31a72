"""Follows the 0 that a step divided by, or took the log of, back to where it began."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from tensorscope.checks.lineage.axes import axis_sources
from tensorscope.checks.lineage.positions import aligned, source_of
from tensorscope.checks.lineage.tracked import Position, shape_of
from tensorscope.checks.lineage.writes import LostError, written_at
from tensorscope.checks.numerics.zero_numbers import ZeroNumbers
from tensorscope.record.function_steps import FunctionStep, before_return
from tensorscope.record.op_traits import ALIASES, CASTS, CONSTANTS, GATHERS
from tensorscope.record.steps import Record, Statistics, Step, Value
from tensorscope.tracing.ops import args_as_written
from tensorscope.tracing.statistics import statistics

Element = tuple[Value, Position]

_MAX_STEPS = 32  # healthy code can divide by 0 in every layer, so each search has to be cheap
_MAX_COUNTING_STEPS = 6
_COPIES = ALIASES | CASTS | {"clone", "contiguous"}
_ZERO_TO_ZERO = {"abs", "neg", "sqrt", "square", "pow", "tanh"}
_NORMS = {"norm", "vector_norm", "count_nonzero"}  # 0 only if every element is
_TOTALS = {"sum", "mean", "amax", "max", "any"}  # the same, of elements that are not negative
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "einsum", "embedding", "mv", "dot"}
_FLOORS = {"add", "clamp", "clamp_min", "clip"}
_WRITES = {"setitem", "copy_", "fill_", "zero_"}
_LOSSES = {"cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd"}


class ZeroKind(Enum):
    """How a 0 began. Each says what the `value` of a `Zero` is."""

    HELD = (
        auto()
    )  # a tensor from outside, which is all zero under the leading indices in `position`
    ALL_IGNORED = auto()  # labels that all equal `number`, which a loss or a comparison leaves out
    LOST_EPSILON = auto()  # the result of adding `number`, which the dtype cannot hold
    UNDERFLOW = auto()  # the result of a step whose operands were too small for the dtype
    FILLED = auto()  # the result of a step that was told to write 0, which nothing has replaced
    PADDING = auto()  # the result of an embedding, for its padding id `number`
    NOTHING = auto()  # a sum of no elements
    COMPUTED = auto()  # the result of any other step


@dataclass(frozen=True)
class Zero:
    """Where a 0 began."""

    kind: ZeroKind
    value: Value
    position: Position
    number: float = 0


@dataclass(frozen=True)
class ZeroSearch:
    """Walks back along one element. A tensor that is gone is judged by its statistics.

    Attributes:
        record: The run so far.
        tensor_of: The tensor that still holds a value, if there is one and it can be read.
        numbers: The tensors that became a Python 0.
    """

    record: Record
    tensor_of: Callable[[Value], torch.Tensor | None]
    numbers: ZeroNumbers = field(default_factory=ZeroNumbers)

    def follow(self, value: Value, position: Position) -> Zero | None:
        """Where the 0 at this position began; None if the way to it is lost."""
        for _ in range(_MAX_STEPS):
            step = self.record.producer(value)
            if step is None:
                return self._from_outside(value, position)
            if value.replaced_at or (value.position is None and value.before is None):
                return None
            if value.position is None or step.op in _WRITES:  # the first is by way of a view
                back = self._before_write(step, value, position)
                if back is None and value.position is None:
                    return None
            else:
                back = self._back(step, value, position)
            back = back or self._ignored_behind(step) or self._all_zero_operand(step)
            if not isinstance(back, tuple):
                return back or Zero(ZeroKind.COMPUTED, value, position)
            value, position = back
        return None

    def ignored_labels(self, loss: Step) -> Zero | None:
        """The labels, if a loss ignores every one, or a mask made from them left it nothing."""
        if loss.operands and not loss.operands[0].numel:
            return self._none_selected(loss.operands[0])
        if loss.op not in _LOSSES:
            return None
        return self._all_equal(loss.argument(1, "target"), loss.argument(4, "ignore_index", -100))

    def _back(self, step: Step, value: Value, position: Position) -> Element | Zero | None:
        if inner := before_return(step, value):
            return inner, position
        op = step.op.rstrip("_")
        if op in CONSTANTS:
            return Zero(ZeroKind.FILLED, value, position)
        if not step.operands or any(x.shape is None for x in step.operands):
            return None
        first, args = step.operands[0], args_as_written(step)
        if source := source_of(step, value, position):
            return source
        if any(x.is_nonfinite for x in step.operands):  # as in 1 / inf
            return None
        if op in _COPIES | _ZERO_TO_ZERO and first.shape == value.shape and first in args[:1]:
            return self._unless_lost([first], value, position)
        if op == "mul" or (op in ("div", "true_divide") and first is args[0]):
            factors = list(dict.fromkeys(step.operands)) if op == "mul" else [first]
            return None if 0 in args else self._unless_lost(factors, value, position)
        if op in _NORMS | _TOTALS and len(step.operands) == 1:
            return self._reduced(step, value, position)
        if op in _FLOORS and len(step.operands) == 1:
            return _lost_epsilon(step, value, position) or self._unclamped(step, position)
        if op == "add" and all((x := self._stats(term)) and x.min >= 0 for term in step.operands):
            terms = [x for x in step.operands if not self._is_constant(x)]
            return (terms[-1], aligned(position, terms[-1])) if terms else None
        if op in ("ne", "gt", "ge"):
            return self._none_counted(step)
        if op == "embedding" and (row := self._looked_up(step, value, position)):
            return row
        if op == "masked_fill" and step.argument(2, "value") == 0:
            return self._masked(step, value, position)
        if op in _PRODUCTS | GATHERS or op.startswith("conv"):
            data = step.operands[: 1 if op in GATHERS else 2]
            factors = [x for x in data if x.can_be_nan and self._is_all_zero(x)]
            return (factors[0], (0,) * len(shape_of(factors[0]))) if factors else None
        return self.ignored_labels(step)

    def _unclamped(self, step: Step, position: Position) -> Element | None:
        first = step.operands[0]
        is_known = self.tensor_of(first) is not None and step.op != "add"
        return (first, position) if is_known and self._may_be_zero(first, position) else None

    def _all_zero_operand(self, step: Step) -> Element | None:
        """Whatever the op, a 0 from nothing but zeros is theirs."""
        data = [x for x in step.operands if x.can_be_nan and x.numel and not self._is_constant(x)]
        data = [x for x in data if x is not step.kwargs.get("out")]
        is_made = step.op in CONSTANTS or step.op in _WRITES or isinstance(step, FunctionStep)
        if is_made or not data or not all(map(self._is_all_zero, data)):
            return None
        return data[0], (0,) * len(shape_of(data[0]))

    def _ignored_behind(self, step: Step) -> Zero | None:
        """As in `len(labels) - (labels == -100).sum()`, or `~labels.eq(-100)`."""
        for _ in range(_MAX_COUNTING_STEPS):
            bound = step.argument(1, "other")
            if step.op == "eq" and isinstance(bound, int) and bound not in (0, 1):
                return self._all_equal(step.operands[0], bound)
            makers = [self.record.producer(x) for x in step.operands]
            if len(makers) != 1 or makers[0] is None:
                return None
            step = makers[0]
        return None

    def _before_write(
        self, writer: Step, value: Value, position: Position
    ) -> Element | Zero | None:
        """The element that was written there or, if none was, the one that lay there before."""
        before = value.before or writer.operands[0]
        if before.shape != value.shape or isinstance(writer, FunctionStep):
            return None
        try:
            inner = written_at(writer, before, position, self.record, self.tensor_of)
        except LostError:
            return None
        if inner is None:
            return before, position
        if writer.op not in _WRITES:
            return (writer.outputs[0], inner) if writer.outputs else None
        source = writer.args[-1] if writer.op != "zero_" else 0
        if not isinstance(source, Value):
            return Zero(ZeroKind.FILLED, value, position)
        return source, aligned((0,) * len(shape_of(source)) + inner, source)

    def _looked_up(self, step: Step, value: Value, position: Position) -> Element | Zero | None:
        """The row of the table. That of the padding is all zero by design."""
        ids, table = sorted(step.operands[:2], key=lambda x: x.can_be_nan)
        if (held := self.tensor_of(ids)) is None:
            return None
        if (row := int(held[position[:-1]])) == step.argument(2, "padding_idx"):
            return Zero(ZeroKind.PADDING, value, position, row)
        return table, (row, position[-1])

    def _masked(self, step: Step, value: Value, position: Position) -> Element | Zero | None:
        first, mask = step.operands[:2]
        if not self._may_be_zero(mask, aligned(position, mask)):
            return Zero(ZeroKind.FILLED, value, position)
        if self.tensor_of(mask) is not None or self._is_all_zero(mask):
            return first, aligned(position, first)
        return None

    def _unless_lost(
        self, factors: list[Value], value: Value, position: Position
    ) -> Element | Zero | None:
        """The one factor that can be 0 there. If none can, the result was too small to hold."""
        elements = [(x, aligned(position, x)) for x in factors]
        zeros = [x for x in elements if self._may_be_zero(*x)]
        if len(factors) == 1 and self._is_all_zero(value) and not self._is_all_zero(factors[0]):
            zeros = []
        if not zeros and value.can_be_nan:
            return Zero(ZeroKind.UNDERFLOW, value, position)
        if len(zeros) > 1:
            zeros = [x for x in zeros if self._is_all_zero(x[0])][:1] or [
                x for x in zeros if x[0].step is None or not x[0].can_be_nan
            ]
        return zeros[0] if len(zeros) == 1 else None

    def _reduced(self, step: Step, value: Value, position: Position) -> Element | Zero | None:
        """The first of the elements that went into this one stands for them all."""
        first = step.operands[0]
        if not first.numel:
            return self._none_selected(first) or Zero(ZeroKind.NOTHING, value, position)
        stats = self._stats(first)
        if step.op in _TOTALS and (stats is None or stats.min < 0):
            return None  # they may have cancelled
        inner = [0] * len(shape_of(first))
        for axis, index in enumerate(position):
            for _, source_axis in axis_sources(step, value, axis):
                inner[source_axis] = index
        return first, tuple(inner)

    def _none_counted(self, comparison: Step) -> Zero | None:
        """As in `labels != -100` or `labels >= 0`, false everywhere."""
        labels, bound = comparison.operands[0], comparison.argument(1, "other")
        stats = self._stats(labels)
        if stats is None or not isinstance(bound, int):
            return None
        if comparison.op == "ne":  # 0 and 1 are more likely a mask's or a padding token's
            return None if bound in (0, 1) else self._all_equal(labels, bound)
        return self._all_equal(labels, stats.max) if stats.max < 0 else None

    def _none_selected(self, empty: Value) -> Zero | None:
        """As in `logits[labels != -100]`."""
        step = self.record.producer(empty)
        while step and step.operands and not step.operands[0].numel:
            step = self.record.producer(step.operands[0])
        if step is None or step.op not in GATHERS or not (mask := step.operands[-1]).numel:
            return None
        zero = self.follow(mask, (0,) * len(shape_of(mask))) if mask.dtype == torch.bool else None
        return zero if zero and zero.kind is ZeroKind.ALL_IGNORED else None

    def _is_constant(self, value: Value) -> bool:
        step = self.record.producer(value)
        return step is not None and step.op in CONSTANTS

    def _all_equal(self, labels: object, number: float) -> Zero | None:
        if not isinstance(labels, Value) or labels.can_be_nan or labels.dtype == torch.bool:
            return None
        stats = self._stats(labels)
        if stats is None or not stats.min == stats.max == number:
            return None
        return Zero(ZeroKind.ALL_IGNORED, labels, (0,) * len(shape_of(labels)), number)

    def _from_outside(self, value: Value, position: Position) -> Zero | None:
        """The largest part that is all zero: the tensor, a sample, a row or just the element."""
        if (tensor := self.tensor_of(value)) is None:
            return Zero(ZeroKind.HELD, value, position) if value.origin == "input" else None
        parts = (position[:length] for length in range(len(position) + 1))
        part = next((x for x in parts if not tensor[x].any()), None)
        return None if part is None else Zero(ZeroKind.HELD, value, part)

    def _may_be_zero(self, value: Value, position: Position) -> bool:
        if (tensor := self.tensor_of(value)) is not None:
            return bool(tensor[position] == 0)
        return value.stats is None or value.stats.min <= 0 <= value.stats.max

    def _is_all_zero(self, value: Value) -> bool:
        stats = self._stats(value)
        return stats is not None and stats.finite and stats.min == stats.max == 0

    def _stats(self, value: Value) -> Statistics | None:
        if value.stats is None and value.position is None:
            tensor = self.tensor_of(value)
            return None if tensor is None else statistics(tensor)
        return value.stats


def _lost_epsilon(step: Step, value: Value, position: Position) -> Zero | None:
    epsilon = step.argument(1, "other", step.kwargs.get("min"))
    if not (isinstance(epsilon, float) and value.dtype.is_floating_point):
        return None
    info = torch.finfo(value.dtype)
    is_lost = 0 < epsilon <= info.tiny * info.eps / 2  # half of the least subnormal
    return Zero(ZeroKind.LOST_EPSILON, value, position, epsilon) if is_lost else None
