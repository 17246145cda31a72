"""Works out what a subscript such as `[0, ..., mask]` selects, and what is wrong with it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.operands import Operand, Rank, Size
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import BROADCAST
from tensorscope.checks.rules.indices import as_torch_reads, can_index, index_exists, is_mask
from tensorscope.record.notation import counted

INDEX_COUNT = define("index-count", "A subscript may not index more axes than the tensor has.")
MASK_SHAPE = define("mask-shape", "A boolean mask must have the shape of the axes that it covers.")


@dataclass(frozen=True)
class Axis:
    """An axis of the selection, and the operand's axis that set its size, if one did."""

    size: int
    source: Size | None = None


@dataclass(frozen=True)
class Pick:
    """An index tensor or mask, and the axis of the input at which it starts."""

    index: Operand
    axis: int
    axes: Sequence[Axis]  # of the index; a mask has one, as long as its count of True


@dataclass(frozen=True)
class SubscriptResult:
    """The axes that a subscript selects, and the index tensors that it does so with."""

    axes: Sequence[Axis]
    picks: Sequence[Pick]  # none for a subscript that gives a view


def subscript(
    x: Operand, items: Sequence[Any]
) -> Generator[Violation, None, SubscriptResult | None]:
    """Yield what is wrong with `x[items]`. Return what it selects, if that can be told."""
    items = [as_torch_reads(item) for item in items]
    if wrong := [found for item in items for found in can_index(item)] or [*_fits_rank(x, items)]:
        yield from wrong
        return None
    parts: list[Axis | Pick] = []
    axis, unindexed = 0, x.ndim - sum(map(_width, items))
    for item in [*items, ...]:
        if item is ...:
            parts += [Axis(x.shape[at], Size(x, at)) for at in range(axis, axis + unindexed)]
            axis, unindexed = axis + unindexed, 0
        elif item is None:
            parts.append(Axis(1))
        elif isinstance(item, slice):
            size = len(range(x.shape[axis])[item])
            parts.append(Axis(size, Size(x, axis) if size == x.shape[axis] else None))
        elif is_mask(item):
            wrong += _covers(item, x, axis)
            if item.device.type == "meta":
                yield from wrong
                return None
            parts.append(Pick(item, axis, [Axis(int(item.elements.count_nonzero()))]))
        elif isinstance(item, Operand) and item.ndim:
            axes = [Axis(size, Size(item, at)) for at, size in enumerate(item.shape)]
            parts.append(Pick(item, axis, axes))
        else:
            wrong += index_exists(x, axis, item)
        axis += _width(item)
    picks = [part for part in parts if isinstance(part, Pick)]
    wrong = wrong or [*_picks_broadcast(picks)]
    selection = None if wrong else SubscriptResult(_arranged(parts), picks)
    yield from wrong
    yield from _picks_exist(x, picks, selection)
    return selection


def _width(item: Any) -> int:
    """How many axes of the input the item indexes."""
    if item is None or item is ...:
        return 0
    return item.ndim if is_mask(item) else 1


def _fits_rank(x: Operand, items: Sequence[Any]) -> Violations:
    indexed = sum(map(_width, items))
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if indexed > x.ndim:
        yield INDEX_COUNT(
            f"{x.is_shape}, with {counted(x.ndim, 'axis', 'axes')}, "
            f"but the subscript indexes {indexed}.",
            Rank(x, wanted=indexed),
            *(Rank(item) for item in items if is_mask(item) and item.ndim > 1),
            hint="" if x.ndim else "`item()` gives the number in a 0-d tensor.",
        )
    elif indexed < x.ndim and ellipses[1:] and any(i is not ... for i in items[ellipses[1] :]):
        yield INDEX_COUNT(f"The subscript of {x} has more than one `...`.")


def _covers(mask: Operand, x: Operand, start: int) -> Violations:
    for own, size in enumerate(mask.shape):
        axis = start + own
        if size != x.shape[axis]:
            yield MASK_SHAPE(
                f"{x.is_shape} and {mask.is_shape}: "
                f"axis {own} of the mask is {size}, but it covers axis {axis}, of {x.shape[axis]}.",
                Size(x, axis, wanted=size),
                Size(mask, own, wanted=x.shape[axis]),
            )


def _meeting(picks: Sequence[Pick]) -> list[list[tuple[Pick, Axis]]]:
    """For each axis of the broadcast indices, those that have it, with sizes of 1 last."""
    rank = max((len(pick.axes) for pick in picks), default=0)
    meeting = [[(p, p.axes[at]) for p in picks if len(p.axes) >= -at] for at in range(-rank, 0)]
    return [sorted(pairs, key=lambda pair: pair[1].size == 1) for pairs in meeting]


def _picks_broadcast(picks: Sequence[Pick]) -> Violations:
    def text(pick: Pick) -> str:
        masked = is_mask(pick.index)
        return f"{pick.index} selects {pick.axes[0].size}" if masked else pick.index.is_shape

    for (first, ours), *rest in _meeting(picks):
        for other, theirs in rest:
            if theirs.size not in (1, ours.size):
                sides = (ours.source, theirs.size), (theirs.source, ours.size)
                yield BROADCAST(
                    f"{text(first)} and {text(other)}: indices are paired "
                    f"element by element, and {ours.size} meets {theirs.size}.",
                    *(replace(source, wanted=wanted) for source, wanted in sides if source),
                )
                break


def _arranged(parts: Sequence[Axis | Pick]) -> list[Axis]:
    """The broadcast indices stand where the picks stood, or first if the picks stood apart."""
    places = [place for place, part in enumerate(parts) if isinstance(part, Pick)]
    picked = [pairs[0][1] for pairs in _meeting([p for p in parts if isinstance(p, Pick)])]
    axes = [part for part in parts if isinstance(part, Axis)]
    start = places[0] if places and places[-1] - places[0] < len(places) else 0
    return [*axes[:start], *picked, *axes[start:]]


def _picks_exist(
    x: Operand, picks: Sequence[Pick], selection: SubscriptResult | None
) -> Violations:
    """Torch reads no index for an empty selection, but does refuse to pick from an empty axis."""
    if not all(axis.size for pick in picks for axis in pick.axes):
        return
    empty = selection is not None and not all(axis.size for axis in selection.axes)
    for pick in picks:
        if not is_mask(pick.index) and not (empty and x.shape[pick.axis]):
            yield from index_exists(x, pick.axis, pick.index)
