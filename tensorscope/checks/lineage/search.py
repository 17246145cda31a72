"""Walks back from every suspect at once, and picks the best explanation.

A step that quietly lost or swapped something, and so explains the clash, beats the nearest step
that set the offending property, which beats an origin. An input beats the model's own state.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch

from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.axes import WINDOWED
from tensorscope.checks.lineage.elements import follow_element, may_hold
from tensorscope.checks.lineage.queries import Trail, trail_of
from tensorscope.checks.lineage.sizes import follow_size
from tensorscope.checks.lineage.tracked import Clue, Move, shape_of
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.operands import Suspect
from tensorscope.record.findings import Cause, Link
from tensorscope.record.steps import Record, Step, Value

# A search this long ends at the first value that an earlier search has explained, which keeps the
# findings of a run linear in its steps.
MAX_REPEATED_STEPS = 24
SKIPPED_LINKS = "Passed on, by the steps that an earlier finding shows"

_SPATIAL_NOUNS = {(4, 2): "Heights", (4, 3): "Widths", (3, 2): "Lengths"}  # by rank and axis
_META_HINTS = {
    "parameter": "It was never given values: load them with `load_state_dict(..., assign=True)`.",
    "buffer": "It was never given values: build it again on a real device.",
}
_CPU_HINTS = {
    "input": "Move it to the model's device with `to`.",
    "parameter": "Move its module with `to`. One in a plain list or dict needs an `nn.ModuleList`.",
    "buffer": "Move its module with `to`. A plain attribute also needs `register_buffer`.",
    "": "Move it with `to`, or keep it in the model with `register_buffer`.",
}


class Merit(IntEnum):
    EXPLAINS = 0
    SETS = 1
    INPUT = 2
    STATE = 3


@dataclass(frozen=True, eq=False)
class Stop:
    """A value on the way back, and the stop that led to it."""

    clue: Clue
    trail: Trail
    later: "Stop | None" = None
    settled: bool = False  # a later step set the property, so only a quiet loss still counts
    split: "Candidate | None" = None  # the reshape that set it, unless it was whole before
    skips: bool = False  # an earlier search has the steps between this stop and the later one

    @property
    def key(self) -> Hashable:
        clue = self.clue
        return clue.value, clue.axis, clue.inner, self.trail.follow, self.settled, clue.wanted


@dataclass(frozen=True)
class Candidate:
    merit: Merit
    stop: Stop
    step: Step | None
    move: Move


# What searches of one record have found beyond a stop, by its key and its offending property.
SearchCache = dict[Hashable, list[Candidate]]


def find_cause(
    suspects: Sequence[Suspect],
    record: Record,
    failing: Step | None,
    now: int,
    cache: SearchCache | None = None,
) -> Cause:
    """Follow the suspects back to the step or the outside tensor that explains the clash best.

    Args:
        suspects: The properties of operands that take part in the clash.
        record: The run. It gets a gap if the search crashes.
        failing: The step that raised, if one did.
        now: The number of steps that had run when the clash came to light.
        cache: Shared by the searches of a check that can have a finding at every step.

    Returns:
        The cause, which is empty if none is found.
    """
    with guarded(record, "The search for the cause"):
        return _best_cause(suspects, record, failing, now, cache)
    return Cause()


def _best_cause(
    suspects: Sequence[Suspect],
    record: Record,
    failing: Step | None,
    now: int,
    cache: SearchCache | None,
) -> Cause:
    shrinks: list[int] = []
    trails = _trails(suspects, record, cache)
    candidates = _without_echoes(list(_candidates(trails, record, shrinks, cache)))
    best = min(candidates, key=lambda x: (*_ranking(x), trails.index(x.stop.trail)), default=None)
    if best is None:
        return Cause()
    value, chain = best.stop.clue.value, tuple(_chain(best, record, failing))
    if best.step is not None and not value.replaced_at:
        text = f"{best.move.effect} at {step_phrase(best.step, now)}."
        hint = best.move.hint
        # A window that does not fit needs a larger input, not a rounder one.
        if best.move.rounds and not (failing and WINDOWED.search(failing.op)):
            hint = _divisibility(best.stop.clue, max(shrinks))
        return Cause(text, best.step.index, "", chain, hint)
    text = f"{best.stop.trail.subject} came unchanged from {outside_phrase(value)}."
    hints = {"meta": _META_HINTS, "cpu": _CPU_HINTS}.get(_device_type(best.stop.clue), {})
    return Cause(text, value.step, value.origin, chain, hints.get(value.origin, ""))


def setters(
    value: Value, axis: int, record: Record, cache: SearchCache | None = None
) -> list[Step | Value]:
    """The steps, or the tensors from outside, that gave this axis its size."""
    trail = Trail(Clue(value, shape_of(value)[axis], axis=axis), follow_size)
    return [x.step or x.stop.clue.value for x in _candidates([trail], record, [], cache)]


def _trails(suspects: Sequence[Suspect], record: Record, cache: SearchCache | None) -> list[Trail]:
    """A meta tensor is at fault by itself, unless the inputs show that the run is a dry one.
    Beside a tensor on an accelerator, the one at fault is the one that was left on the CPU."""
    trails = [trail for suspect in suspects if (trail := trail_of(suspect))]
    meta = [trail for trail in trails if _device_type(trail.start) == "meta"]
    if not meta:
        return [trail for trail in trails if _device_type(trail.start) == "cpu"] or trails
    is_dry_run = Merit.INPUT in [x.merit for x in _candidates(meta, record, [], cache)]
    return trails if is_dry_run else meta


def _device_type(clue: Clue) -> str:
    return clue.found.type if isinstance(clue.found, torch.device) else ""


def _candidates(
    trails: list[Trail], record: Record, shrinks: list[int], cache: SearchCache | None
) -> Iterator[Candidate]:
    """Latest steps first, so that each value is looked at once however many paths reach it."""
    order = itertools.count()
    starts = [Stop(trail.start, trail) for trail in trails]
    queue = [(_priority(stop), next(order), stop) for stop in starts]
    heapq.heapify(queue)
    seen: set[Hashable] = set()
    visits: list[tuple[Stop, list[Candidate], list[Stop]]] = []
    while queue:
        stop = heapq.heappop(queue)[-1]
        if (key := stop.key) in seen:
            continue
        seen.add(key)
        shrinks.append(stop.clue.shrink)
        may_skip = len(seen) > MAX_REPEATED_STEPS and stop.split is None
        if cache and may_skip and (known := cache.get(_cache_key(stop))) is not None:
            for x in known:
                is_here = x.stop.key == key
                yield replace(x, stop=stop if is_here else _beyond(stop, x.stop.clue))
            continue
        found, earlier = _visit(stop, record)
        visits.append((stop, found, earlier))
        yield from found
        for source in earlier:
            heapq.heappush(queue, (_priority(source), next(order), source))
    if cache is not None:
        for stop, found, earlier in reversed(visits):
            beyond = [x for source in earlier for x in cache.get(_cache_key(source), ())]
            is_passed_on = not found and len(earlier) == 1
            cache[_cache_key(stop)] = beyond if is_passed_on else _one_of_each_kind(found + beyond)


def _visit(stop: Stop, record: Record) -> tuple[list[Candidate], list[Stop]]:
    """The candidate that this stop gives, if any, and the stops before it."""
    settled, split, found = stop.settled, stop.split, []
    step, move = _move(stop, record)
    if move.explains:
        found = [Candidate(Merit.EXPLAINS, stop, step, move)]
    elif move.splits:
        split = Candidate(Merit.SETS, stop, step, move)
    elif not settled and not move.innocent and (move.effect or not move.sources):
        outside = Merit.INPUT if stop.clue.value.origin == "input" else Merit.STATE
        found = [split or Candidate(Merit.SETS if move.effect else outside, stop, step, move)]
        settled = True
    return found, [
        Stop(source, stop.trail, stop, settled, split if source.is_merged else None)
        for source in move.sources
    ]


def _cache_key(stop: Stop) -> Hashable:
    return stop.key, stop.clue.found, stop.clue.scale


def _beyond(stop: Stop, clue: Clue) -> Stop:
    return Stop(clue, stop.trail, stop, skips=True)


def _one_of_each_kind(candidates: list[Candidate]) -> list[Candidate]:
    """Of those that differ only in their place, the nearest."""
    kinds = {
        (x.merit, x.stop.clue.value.origin, x.step and (x.step.op, bool(x.step.operands))): x
        for x in sorted(candidates, key=_ranking, reverse=True)
    }
    return list(kinds.values())


def _without_echoes(candidates: list[Candidate]) -> list[Candidate]:
    """A tensor made to match another, as by `arange(length)`, did not decide that size."""

    def is_new(found: Candidate) -> bool:
        step, is_size = found.step, found.stop.clue.axis is not None
        return step is not None and is_size and (not step.operands or step.op.startswith("new_"))

    decided = {x.stop.trail for x in candidates if x.merit is not Merit.STATE and not is_new(x)}
    return [x for x in candidates if not (is_new(x) and x.stop.trail in decided)]


def _move(stop: Stop, record: Record) -> tuple[Step | None, Move]:
    clue, value = stop.clue, stop.clue.value
    step = None if value.step is None else record.steps[value.step]
    if value.before is not None:
        if _unchanged(stop, value.before):
            return None, Move([replace(clue, value=value.before)])
        return step, Move(effect="It was overwritten")
    if step is None:
        return None, Move()
    with guarded(record, f"The search for the cause, at {step.op},"):
        return step, stop.trail.follow(step, clue)
    return step, Move(effect="It was made")


def _unchanged(stop: Stop, before: Value) -> bool:
    now = stop.clue.value
    if stop.trail.follow is follow_element:
        return before.stats is not None and may_hold(before, stop.clue.found)
    return (before.shape, before.dtype, before.device) == (now.shape, now.dtype, now.device)


def _priority(stop: Stop) -> tuple[int, int]:
    step = stop.clue.value.step
    return 1 if step is None else -step, -stop.clue.shrink


def _ranking(candidate: Candidate) -> tuple[Merit, int]:
    return candidate.merit, -candidate.step.index if candidate.step else 0


def _chain(best: Candidate, record: Record, failing: Step | None) -> Iterator[Link]:
    stop = best.stop
    yield link(
        best.step, stop.clue.value, best.move.effect or "It came from outside", stop.clue.axis
    )
    while stop.later is not None:
        skips, stop = stop.skips, stop.later
        step, move = _move(stop, record)
        if step is not None:
            effect = move.effect if move.effect and not move.splits else "Passed on"
            effect = SKIPPED_LINKS if skips else effect
            yield link(step, stop.clue.value, effect, stop.clue.axis)
    if failing is not None:
        yield link(failing, stop.clue.value, "The clash", stop.clue.axis)


def _divisibility(clue: Clue, factor: int) -> str:
    noun = _SPATIAL_NOUNS.get((len(shape_of(clue.value)), clue.axis or 0), "Sizes")
    return f"{noun} divisible by {factor} need no rounding: pad or crop the input to such a size."
