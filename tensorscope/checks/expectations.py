"""The user's own conditions on the values at hook points."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.search import SearchCache, find_cause
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.numerics.findings import nonfinite_cause
from tensorscope.checks.numerics.nonfinite_tracker import NonfiniteTracker
from tensorscope.checks.operands import Dtype, Operand, Rank, Size, Values
from tensorscope.checks.rules.conditions import first_outside
from tensorscope.errors import UsageError
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import dtype_text, nonfinite_text, number_text, shape_text
from tensorscope.record.steps import Gap, ModuleCall, Record, Statistics, Value
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.tracing.statistics import first_position, statistics
from tensorscope.tracing.tracer import Tracer

EXPECTED_SHAPE = define("expected-shape", "The value must have the shape given to `expect`.")
EXPECTED_DTYPE = define("expected-dtype", "The value must have the dtype given to `expect`.")
EXPECTED_FINITE = define("expected-finite", "The value must be finite, as `expect` was told.")
EXPECTED_RANGE = define("expected-range", "The value must lie in the range given to `expect`.")

Extent = int | str | EllipsisType | None


@dataclass(frozen=True)
class Expectation:
    """The conditions of one `scope.expect`. Those that are None or False are not checked."""

    shape: tuple[Extent, ...] | None
    dtype: torch.dtype | None
    finite: bool
    range: tuple[float, float] | None


def parse_expectation(
    shape: Sequence[Extent] | None,
    dtype: torch.dtype | str | None,
    finite: bool,
    limits: Sequence[float | None] | None,
) -> Expectation:
    """Validate the arguments of `scope.expect`.

    Args:
        shape: Sizes, names for sizes that must agree, None for any size, and at most one `...`.
        dtype: A dtype or its name.
        finite: Whether NaN and inf are faults.
        limits: The least and the greatest value, each None for no limit.

    Raises:
        UsageError: If one is malformed, or none is given.
    """
    if shape is None and dtype is None and not finite and limits is None:
        raise UsageError("Say what to expect: a shape, a dtype, finite=True or a range.")
    if shape is not None and not (
        isinstance(shape, tuple | list)
        and all(isinstance(size, int | str | EllipsisType | None) for size in shape)
        and shape.count(...) <= 1
    ):
        raise UsageError(
            "A shape is a tuple of sizes, names, None for any size and at most one `...`, such "
            f"as ('batch', None, 768); got {shape!r}."
        )
    parsed = (
        getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    )
    if not isinstance(parsed, torch.dtype | None):
        raise UsageError(f"{dtype!r} is not a torch dtype, such as torch.float16 or 'int64'.")
    span = None if limits is None else _parse_range(limits)
    return Expectation(None if shape is None else tuple(shape), parsed, finite, span)


def _parse_range(limits: Sequence[float | None]) -> tuple[float, float]:
    if isinstance(limits, tuple | list) and len(limits) == 2:
        low, high = limits
        span = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        if span[0] <= span[1]:
            return span
    raise UsageError(f"A range is (low, high), with None for no limit; got {limits!r}.")


class Inspector:
    """Checks expectations during one run. A named size holds for one outermost call."""

    def __init__(self, tracker: NonfiniteTracker) -> None:
        self._tracker = tracker
        self._sizes: dict[str, tuple[int, str]] = {}
        self._outermost: ModuleCall | None = None
        self._found: dict[object, Finding] = {}
        self._gaps: dict[object, Gap] = {}
        self._cache: SearchCache = {}
        self._shown: set[Value] = set()  # the non-finite values that are in some finding's chain

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def inspect(
        self, tracer: Tracer, expected: Expectation, name: str, tensor: torch.Tensor
    ) -> None:
        """Hold one tensor to an expectation. Each condition fails once for each hook point.

        Args:
            tracer: The running trace. Its record gets a gap for what cannot be checked.
            expected: The conditions.
            name: The hook point.
            tensor: What passes through it.
        """
        outermost = tracer.current.stack()[0] if tracer.current else self._outermost
        if outermost is not self._outermost:
            self._outermost, self._sizes, self._cache = outermost, {}, {}
        record = tracer.record
        with guarded(record, "The check of an expectation"), no_torch_function():
            operand = Operand(name or "output", tracer.flow.read(tensor), tensor)
            for index, violation in enumerate(self._violations(expected, operand, record)):
                if (key := (expected, name, violation.check, index)) not in self._found:
                    found = finding(violation, [operand], self._cause(violation, operand, record))
                    if operand.value.step is not None:
                        found = at_step(found, record.steps[operand.value.step])
                    self._found[key] = replace(found, module=name.partition(":")[0])

    def _cause(self, violation: Violation, x: Operand, record: Record) -> Cause:
        if violation.check is EXPECTED_FINITE:
            return nonfinite_cause(self._tracker, x.value, self._shown)
        return find_cause(violation.suspects, record, None, len(record.steps) - 1, self._cache)

    def _violations(self, expected: Expectation, x: Operand, record: Record) -> Iterator[Violation]:
        if expected.shape is not None and x.value.shape is None:
            self._skip(record, expected, "shape", f"{x} is a nested tensor")
        elif expected.shape is not None:
            yield from self._shape(expected.shape, x)
        if expected.dtype not in (None, x.dtype) and expected.dtype is not None:
            wanted = dtype_text(expected.dtype)
            yield EXPECTED_DTYPE(f"{x.is_dtype}; expected {wanted}.", Dtype(x, expected.dtype))
        if not expected.finite and expected.range is None:
            return
        if not x.is_readable or (stats := statistics(x.tensor)) is None:
            self._skip(record, expected, "values", f"the elements of {x} cannot be read")
            return
        is_dense = x.value.stride is not None and not x.tensor.is_quantized
        if expected.finite and not stats.finite:
            where = first_position(~x.elements.isfinite()) if is_dense else ()
            first = f", the first at {shape_text(where)}" if where else ""
            yield EXPECTED_FINITE(f"{x} has {nonfinite_text(stats)}{first}.")
        if expected.range is not None and x.dtype.is_complex:
            self._skip(record, expected, "range", f"{x} is complex")
        elif expected.range is not None:
            yield from _outside_range(x, stats, *expected.range, is_dense)

    def _skip(self, record: Record, expected: Expectation, what: str, reason: str) -> None:
        """One gap for each condition, however many hook points it has."""
        text = f"An expectation of the {what} was not checked: {reason}."
        record.add_gap(self._gaps.setdefault((expected, what), Gap("skipped", text)))

    def _shape(self, shape: tuple[Extent, ...], x: Operand) -> Iterator[Violation]:
        against = f"{x.is_shape}; expected {shape_text(['...' if s is ... else s for s in shape])}"
        sizes = list(shape)
        if ... in sizes:
            at = sizes.index(...)
            sizes[at : at + 1] = [None] * (x.ndim - len(sizes) + 1)
        if len(sizes) != x.ndim:
            yield EXPECTED_SHAPE(f"{against}.", Rank(x, len(sizes)))
            return
        for axis, (size, actual) in enumerate(zip(sizes, x.shape, strict=True)):
            why = ""
            if isinstance(size, str) and size != "*":
                label, (size, where) = size, self._sizes.setdefault(size, (actual, x.name))
                why = f", which `{label}` was at `{where}`"
            if isinstance(size, int) and size not in (-1, actual):
                details = f"{against}: axis {axis} is {actual}, not {size}{why}."
                yield EXPECTED_SHAPE(details, Size(x, axis, size))


def _outside_range(
    x: Operand, stats: Statistics, low: float, high: float, is_dense: bool
) -> Iterator[Violation]:
    if not (stats.min < low or stats.max > high or not stats.finite):
        return
    span = f"expected {number_text(low)} to {number_text(high)}"
    if is_dense:
        if found := first_outside(x, low, high):
            yield EXPECTED_RANGE(f"{found}; {span}.", Values(x, low, high))
    elif stats.min < low or stats.max > high:
        extreme = stats.min if stats.min < low else stats.max
        yield EXPECTED_RANGE(f"{x} reaches {number_text(extreme)}; {span}.")
    elif stats.nan or (math.isfinite(low) and math.isfinite(high)):
        yield EXPECTED_RANGE(f"{x} has {nonfinite_text(stats)}; {span}.")
