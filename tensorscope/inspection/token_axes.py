"""Follows an axis back to the token ids that its positions stand for."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tensorscope.checks.lineage import axes
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.record.op_traits import (
    CONCATENATIONS,
    CONSTANTS,
    GATHERS,
    PRESERVING,
    RESHAPES,
    SCATTERS,
)
from tensorscope.record.steps import Record, Step, Value

# These can keep an axis's length, and still move its elements.
_REORDERING = (GATHERS - {"getitem"}) | SCATTERS
_REORDERING |= {"flip", "roll", "sort", "argsort", "topk", "pad", "constant_pad_nd"}


class TokenSpan(NamedTuple):
    """Some positions along one axis of the ids that an `embedding` step looked up."""

    step: Step
    axis: int
    positions: range


class _Place(NamedTuple):
    """Positions of an axis that has this `size`, perhaps merged with `inner` elements after it."""

    value: Value
    axis: int
    size: int
    inner: int
    positions: range


class TokenAxes:
    """The tokens of a run are what its largest embedding table was given from outside."""

    def __init__(self, record: Record) -> None:
        self._record = record
        lookups = [x for x in record.steps if x.op == "embedding" and x.outputs]
        firsts = {_table(x).name or id(_table(x)): x for x in reversed(lookups)}
        sizes = [_rows(x) for x in firsts.values() if self._is_data(ids_of(x))]
        self._lookups = {x.index for x in lookups if _rows(x) == max(sizes, default=None)}

    def spans(self, value: Value, axis: int) -> list[TokenSpan]:
        """The tokens along an axis, in order. None, unless every position has one."""
        shape, spans = shape_of(value), []
        if not (self._lookups and shape):
            return []
        pending = [_Place(value, axis % len(shape), shape[axis], 1, range(shape[axis]))]
        while pending:
            found = self._search(pending.pop())
            if isinstance(found, TokenSpan):
                spans.append(found)
            elif not found:
                return []
            else:
                pending += reversed(found)
        return spans

    def _search(self, start: _Place) -> TokenSpan | list[_Place]:
        """Its tokens, or else the parts that it was joined from, as a KV cache is."""
        pending, seen = [start], {start}
        parts: list[_Place] = []
        while pending:
            place = pending.pop()
            step = self._record.producer(place.value)
            if step is None or place.value not in step.outputs:  # or written through a view
                continue
            shape = shape_of(place.value)
            is_whole = shape[place.axis] == place.size
            if step.op == "embedding":
                if step.index in self._lookups and is_whole and place.axis < len(shape) - 1:
                    return TokenSpan(step, place.axis, place.positions)
            elif earlier := list(_before(step, place)):
                pending += [x for x in reversed(earlier) if x not in seen]
                seen.update(earlier)
            elif step.op in CONCATENATIONS and is_whole:
                parts = parts or list(_parts(step, place))
        return parts

    def _is_data(self, ids: Value) -> bool:
        """Positions come from `arange`, a count along a mask, a buffer or an input named so."""
        pending, seen = [ids], {ids}
        while pending:
            value = pending.pop()
            if (step := self._record.producer(value)) is None:
                if value.origin != "buffer" and "position" not in value.name:
                    return True
            elif step.op in ("tensor", "as_tensor", "randint"):
                return True
            elif step.op != "cumsum" and step.op not in CONSTANTS:
                given = step.operands[:1] if step.op in PRESERVING else step.operands
                pending += [x for x in given if x not in seen and x.dtype is not torch.bool]
                seen.update(given)
        return False


def ids_of(step: Step) -> Value:
    """`F.embedding` takes the ids first, and `torch.embedding` the table."""
    return next(x for x in step.operands if not x.can_be_nan)


def _table(step: Step) -> Value:
    return next(x for x in step.operands if x.can_be_nan)


def _rows(step: Step) -> int:
    return shape_of(_table(step))[0]


def _before(step: Step, place: _Place) -> Iterator[_Place]:
    shape = shape_of(place.value)
    if step.op in _REORDERING or not step.operands:
        return
    if step.op in RESHAPES:
        source = step.operands[0]
        found = axes.within_reshape(shape_of(source), shape, place.axis, place.size, place.inner)
        if found is not None:
            yield place._replace(value=source, axis=found[0], inner=found[1])
        elif place.size == 1 and shape_of(source):  # one new token, merged into the batch
            yield place._replace(value=source, axis=0, inner=1)
        return
    if step.op in ("getitem", "slice"):
        if (cuts := axes.subscript(step)) and (cut := cuts[place.axis]):
            yield from _before_slice(step.operands[0], *cut, place)
        return
    for source, axis in axes.axis_sources(step, place.value, place.axis):
        if shape_of(source)[axis] == shape[place.axis]:
            yield place._replace(value=source, axis=axis)


def _before_slice(source: Value, axis: int, cut: slice, place: _Place) -> Iterator[_Place]:
    length, kept = shape_of(source)[axis], shape_of(place.value)[place.axis]
    if length == kept:
        yield place._replace(value=source, axis=axis)
    elif kept == place.size and not any(isinstance(x, Value) for x in (cut.start, cut.stop)):
        taken, own = range(length)[cut], place.positions
        if len(taken) == kept:
            yield _Place(source, axis, length, 1, taken[own.start : own.stop : own.step])


def _parts(step: Step, place: _Place) -> Iterator[_Place]:
    start, wanted = 0, place.positions
    for part in (x for x in step.operands if x.numel):
        length = shape_of(part)[place.axis]
        first, stop = (len(range(wanted.start, x, wanted.step)) for x in (start, start + length))
        if own := wanted[first:stop]:
            positions = range(own.start - start, own.stop - start, own.step)
            yield _Place(part, place.axis, length, 1, positions)
        start += length
