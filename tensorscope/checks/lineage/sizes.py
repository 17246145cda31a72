"""Follows the size of one axis through a step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorscope.checks.lineage import axes
from tensorscope.checks.lineage.tracked import BackStep, Tracked, shape_of
from tensorscope.record.notation import shape_text
from tensorscope.record.op_traits import PERMUTATIONS, REDUCTIONS, RESHAPES
from tensorscope.record.steps import Step, Value

_NO_END = 2**63 - 1  # how an exported graph writes an open slice


def follow_size(step: Step, tracked: Tracked) -> BackStep:
    """Follow the size of one axis back through a step."""
    assert tracked.axis is not None
    if step.op in RESHAPES and step.operands:
        return _through_reshape(step, tracked, tracked.axis)
    size = shape_of(tracked.value)[tracked.axis]
    sources = axes.axis_sources(step, tracked.value, tracked.axis)
    kept = [
        replace(tracked, value=x, axis=axis) for x, axis in sources if shape_of(x)[axis] == size
    ]
    if lost := slice_loss(
        step, tracked.axis, lambda length: length * tracked.scale == tracked.wanted
    ):
        return BackStep(kept, lost, explains=True)
    if kept:
        return _rearranged(step, tracked, kept)
    scales = axes.WINDOWED.search(step.op) or _slice_stride(step, tracked.axis) > 1
    if sources and scales and size and sources[0][0].numel and not tracked.is_merged:
        return _through_window(step, tracked, *sources[0])
    if sources:
        return BackStep(
            effect=f"The size went from {shape_of(sources[0][0])[sources[0][1]]} to {size}"
        )
    return BackStep(effect=f"The {tracked.found} was set")


def slice_loss(step: Step, axis: int, would_fit: Callable[[int], bool]) -> str:
    """How a slice came to be shorter than a length that would fit; empty if it is not."""
    cuts = axes.subscript(step) if step.op in ("getitem", "slice") else None
    if not cuts or (source := cuts[axis]) is None:
        return ""
    whole, cut = shape_of(step.operands[0])[source[0]], source[1]
    start, stop, stride = cut.start or 0, whole if cut.stop is None else cut.stop, cut.step or 1
    if not all(isinstance(bound, int) for bound in (start, stop, stride)) or stop == _NO_END:
        return ""
    start, stop = (bound + whole if bound < 0 else bound for bound in (start, stop))
    asked, got = len(range(start, stop, stride)), shape_of(step.outputs[0])[axis]
    if asked != got and would_fit(asked):
        return f"A slice asked for {asked} but quietly got {got}"
    return f"A slice kept {got} of the {whole}" if whole != got and would_fit(whole) else ""


def _through_reshape(step: Step, tracked: Tracked, axis: int) -> BackStep:
    source = step.operands[0]
    before, after = shape_of(source), shape_of(tracked.value)
    made = f"The {tracked.found} was made from {shape_text(before)}"
    place = axes.within_reshape(before, after, axis, tracked.found, tracked.inner)
    if place is None:
        return BackStep([*_factors(source, tracked, axis)], made)
    earlier = replace(tracked, value=source, axis=place[0], inner=place[1])
    if earlier.is_merged and not tracked.is_merged:
        return BackStep([earlier], made)  # the search drops this if the size turns up whole again
    return _rearranged(step, tracked, [earlier]) if "squeeze" in step.op else BackStep([earlier])


def _factors(source: Value, tracked: Tracked, axis: int) -> Iterator[Tracked]:
    """Each of the axes that were merged into this one, if it alone could make up the clash."""
    if tracked.wanted is None or tracked.is_merged or tracked.scale != 1 or not source.numel:
        return
    sizes, inner = shape_of(source), math.prod(shape_of(tracked.value)[axis + 1 :])
    for index, size in enumerate(sizes):
        after = math.prod(sizes[index + 1 :])
        within = after % inner == 0 and (inner * tracked.found) % (after * size) == 0
        wanted, remainder = divmod(tracked.wanted * size, tracked.found)
        if within and size > 1 and not remainder:
            yield Tracked(source, size, wanted, index)


def _rearranged(step: Step, tracked: Tracked, kept: list[Tracked]) -> BackStep:
    """The size is unchanged, but another, the wanted one, may have been in its place."""
    new, old = tracked.axis, kept[0].axis
    assert new is not None
    assert old is not None
    before, after = shape_of(kept[0].value), shape_of(tracked.value)
    if tracked.wanted in (None, tracked.found) or tracked.is_merged or tracked.scale != 1:
        return BackStep(kept)
    effect = (
        f"The {tracked.found} became {'the last axis' if new == len(after) - 1 else f'axis {new}'}"
    )
    is_torchs_own = step.call is not None and step.call.builtin  # as `batch_first` transposes
    if step.op in PERMUTATIONS and old != new and not is_torchs_own:
        moved = [after[to] for to, source in enumerate(axes.permutation(step)) if to != source]
        if tracked.wanted in (after if step.op == "permute" else moved):
            return BackStep(kept, effect, explains=True)
    elif step.op == "einsum":
        if _swaps_with_wanted(step, tracked, new):
            return BackStep(kept, effect, explains=True)
    elif len(after) < len(before) and kept[0].value is step.operands[0]:
        lost = len(before) - len(after)
        lost_behind = lost - (old - new)
        broadcasts = (
            lost_behind > 0 and tracked.found in tracked.leftwards[lost_behind - 1 : lost_behind]
        )
        if broadcasts or tracked.wanted in {before[x] for x in (new, new + lost) if x != old}:
            can_keep = broadcasts and step.op in REDUCTIONS
            hint = f"Pass `keepdim=True` to `{step.op}`." if can_keep else ""
            effect += f" when {shape_text(before)} became {shape_text(after)}"
            return BackStep(kept, effect, explains=True, hint=hint)
    return BackStep(kept)


def _swaps_with_wanted(step: Step, tracked: Tracked, axis: int) -> bool:
    """Whether the wanted size lay in this place in an operand, and the op put it elsewhere."""
    after = shape_of(tracked.value)
    return any(
        source_axis - len(shape_of(source)) == axis - len(after)
        for other, size in enumerate(after)
        if size == tracked.wanted
        for source, source_axis in axes.axis_sources(step, tracked.value, other)
    )


def _through_window(step: Step, tracked: Tracked, source: Value, axis: int) -> BackStep:
    """Convolution, pooling and resizing derive a size from the one before."""
    before, after = shape_of(source)[axis], tracked.found
    stride = max(
        _stride(step, axis - len(shape_of(source))), _slice_stride(step, tracked.axis or 0)
    )
    ratio = 1 / stride if stride > 1 else after / before if after % before == 0 else 1
    earlier = replace(
        tracked,
        value=source,
        axis=axis,
        found=before,
        scale=tracked.scale * ratio,
        shrink=tracked.shrink * stride,
    )
    exact = before / stride
    if before % stride and abs(after - exact) < 1 and tracked.wanted is not None:
        gap = tracked.wanted - after * tracked.scale
        if abs(gap) <= tracked.scale and gap * (exact - after) > 0:
            way = "down" if after == math.floor(exact) else "up"
            effect = f"{before} / {stride} was rounded {way} to {after}"
            return BackStep([earlier], effect, explains=True, rounds=True)
    return BackStep([earlier], f"The size went from {before} to {after}")


def _slice_stride(step: Step, axis: int) -> int:
    """The 2 of `x[::2]`, on this axis of the result."""
    cuts = axes.subscript(step) if step.op == "getitem" else None
    cut = cuts[axis] if cuts else None
    return cut[1].step if cut and isinstance(cut[1].step, int) else 1


def _stride(step: Step, back: int) -> int:
    """By how much the step means to shrink that axis."""
    given = None
    if "conv" in step.op and "transpose" not in step.op:
        given = step.argument(3, "stride")
    elif "pool" in step.op and "adaptive" not in step.op and "unpool" not in step.op:
        given = step.argument(2, "stride") or step.argument(1, "kernel_size")
    elif isinstance(factor := step.kwargs.get("scale_factor"), float):
        given = round(1 / factor)
    strides = axes.as_list(given or 1)
    stride = strides[max(back, -len(strides))]
    return stride if isinstance(stride, int) else 1
