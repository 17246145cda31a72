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
from tensorscope.checks.lineage.queries import Query, element_query, query_of
from tensorscope.checks.lineage.sizes import follow_size
from tensorscope.checks.lineage.tracked import BackStep, Position, Tracked, shape_of
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.operands import Suspect
from tensorscope.record.findings import Cause, Link
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.notation import shape_text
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


class CauseKind(IntEnum):
    """How a candidate accounts for the clash. The lowest wins."""

    EXPLAINS = 0
    SETS = 1
    INPUT = 2
    STATE = 3


@dataclass(frozen=True, eq=False)
class SearchNode:
    """A value on the way back, and the node that led to it."""

    tracked: Tracked
    query: Query
    later: "SearchNode | None" = None
    settled: bool = False  # a later step set the property, so only a quiet loss still counts
    split: "Candidate | None" = None  # the reshape that set it, unless it was whole before
    skips: bool = False  # an earlier search has the steps between this node and the later one

    @property
    def key(self) -> Hashable:
        tracked = self.tracked
        return (
            tracked.value,
            tracked.axis,
            tracked.inner,
            self.query.follow,
            self.settled,
            tracked.wanted,
        )


@dataclass(frozen=True)
class Candidate:
    """A step, or a tensor from outside, that may be the cause."""

    kind: CauseKind
    node: SearchNode
    step: Step | None
    back: BackStep


# What searches of one record have found beyond a node, by its key and its offending property.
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
        return _best_cause(_queries(suspects, record, cache), record, failing, now, cache)
    return Cause()


def element_cause(value: Value, element: float, position: Position, record: Record) -> Cause:
    """Where the element at this position came from. The text does not say how long ago."""
    return _best_cause([element_query(value, element, position)], record, None, 0, None)


def _best_cause(
    queries: list[Query], record: Record, failing: Step | None, now: int, cache: SearchCache | None
) -> Cause:
    shrinks: list[int] = []
    candidates = _without_copied_sizes(list(_candidates(queries, record, shrinks, cache)))
    best = min(candidates, key=lambda x: (*_ranking(x), queries.index(x.node.query)), default=None)
    if best is None:
        return Cause()
    value, chain = best.node.tracked.value, tuple(_chain(best, record, failing))
    if best.step is not None and not value.replaced_at:
        text = f"{best.back.effect} at {step_phrase(best.step, now)}."
        hint = best.back.hint
        # A window that does not fit needs a larger input, not a rounder one.
        if best.back.rounds and not (failing and WINDOWED.search(failing.op)):
            hint = _divisibility(best.node.tracked, max(shrinks))
        return Cause(text, best.step.index, "", chain, hint)
    text = f"{best.node.query.subject} came unchanged from {outside_phrase(value)}."
    hints = {"meta": _META_HINTS, "cpu": _CPU_HINTS}.get(_device_type(best.node.tracked), {})
    return Cause(text, value.step, value.origin, chain, hints.get(value.origin, ""))


def setters(
    value: Value, axis: int, record: Record, cache: SearchCache | None = None
) -> list[Step | Value]:
    """The steps, or the tensors from outside, that gave this axis its size."""
    query = Query(Tracked(value, shape_of(value)[axis], axis=axis), follow_size)
    return [x.step or x.node.tracked.value for x in _candidates([query], record, [], cache)]


def _queries(suspects: Sequence[Suspect], record: Record, cache: SearchCache | None) -> list[Query]:
    """A meta tensor is at fault by itself, unless the inputs show that the run is a dry one.
    Beside a tensor on an accelerator, the one at fault is the one that was left on the CPU."""
    queries = [query for suspect in suspects if (query := query_of(suspect))]
    meta = [query for query in queries if _device_type(query.start) == "meta"]
    if not meta:
        return [query for query in queries if _device_type(query.start) == "cpu"] or queries
    is_dry_run = CauseKind.INPUT in [x.kind for x in _candidates(meta, record, [], cache)]
    return queries if is_dry_run else meta


def _device_type(tracked: Tracked) -> str:
    return tracked.found.type if isinstance(tracked.found, torch.device) else ""


def _candidates(
    queries: list[Query], record: Record, shrinks: list[int], cache: SearchCache | None
) -> Iterator[Candidate]:
    """Latest steps first, so that each value is looked at once however many paths reach it."""
    order = itertools.count()
    starts = [SearchNode(query.start, query) for query in queries]
    queue = [(_priority(node), next(order), node) for node in starts]
    heapq.heapify(queue)
    seen: set[Hashable] = set()
    visits: list[tuple[SearchNode, list[Candidate], list[SearchNode]]] = []
    while queue:
        node = heapq.heappop(queue)[-1]
        if (key := node.key) in seen:
            continue
        seen.add(key)
        shrinks.append(node.tracked.shrink)
        may_skip = len(seen) > MAX_REPEATED_STEPS and node.split is None
        if cache and may_skip and (known := cache.get(_cache_key(node))) is not None:
            for x in known:
                is_here = x.node.key == key
                yield replace(x, node=node if is_here else _beyond(node, x.node.tracked))
            continue
        found, earlier = _visit(node, record)
        visits.append((node, found, earlier))
        yield from found
        for source in earlier:
            heapq.heappush(queue, (_priority(source), next(order), source))
    if cache is not None:
        for node, found, earlier in reversed(visits):
            beyond = [x for source in earlier for x in cache.get(_cache_key(source), ())]
            is_passed_on = not found and len(earlier) == 1
            cache[_cache_key(node)] = beyond if is_passed_on else _one_of_each_kind(found + beyond)


def _visit(node: SearchNode, record: Record) -> tuple[list[Candidate], list[SearchNode]]:
    """The candidate that this node gives, if any, and the nodes before it."""
    settled, split, found = node.settled, node.split, []
    step, back = _step_back(node, record)
    if back.explains:
        found = [Candidate(CauseKind.EXPLAINS, node, step, back)]
    elif back.splits:
        split = Candidate(CauseKind.SETS, node, step, back)
    elif not settled and not back.innocent and (back.effect or not back.sources):
        outside = CauseKind.INPUT if node.tracked.value.origin == "input" else CauseKind.STATE
        found = [split or Candidate(CauseKind.SETS if back.effect else outside, node, step, back)]
        settled = True
    return found, [
        SearchNode(source, node.query, node, settled, split if source.is_merged else None)
        for source in back.sources
    ]


def _cache_key(node: SearchNode) -> Hashable:
    return node.key, node.tracked.found, node.tracked.scale


def _beyond(node: SearchNode, tracked: Tracked) -> SearchNode:
    return SearchNode(tracked, node.query, node, skips=True)


def _one_of_each_kind(candidates: list[Candidate]) -> list[Candidate]:
    """Of those that differ only in their place, the nearest."""
    kinds = {
        (x.kind, x.node.tracked.value.origin, x.step and (x.step.op, bool(x.step.operands))): x
        for x in sorted(candidates, key=_ranking, reverse=True)
    }
    return list(kinds.values())


def _without_copied_sizes(candidates: list[Candidate]) -> list[Candidate]:
    """A tensor made to match another, as by `arange(length)`, did not decide that size."""

    def is_new(found: Candidate) -> bool:
        step, is_size = found.step, found.node.tracked.axis is not None
        return step is not None and is_size and (not step.operands or step.op.startswith("new_"))

    decided = {x.node.query for x in candidates if x.kind is not CauseKind.STATE and not is_new(x)}
    return [x for x in candidates if not (is_new(x) and x.node.query in decided)]


def _step_back(node: SearchNode, record: Record) -> tuple[Step | None, BackStep]:
    tracked, value = node.tracked, node.tracked.value
    step = record.producer(value)
    if value.before is not None:
        if _unchanged(node, value.before):
            position = tracked.position if value.before.shape == value.shape else None
            return None, BackStep([replace(tracked, value=value.before, position=position)])
        return step, BackStep(effect="It was overwritten")
    if (twin := value.across_vmap) and twin.step is not None:
        return record.producer(twin), BackStep(effect=f"It was made as {shape_text(twin.shape)}")
    if step is None:
        return None, BackStep()
    if isinstance(step, FunctionStep) and value.position is not None:
        inner = step.returned[value.position]
        is_raw = value.position in step.raw
        if is_raw and (inner.step is None or not _unchanged(node, inner)):
            return step, BackStep(effect="It was made")
        return None, BackStep([replace(tracked, value=inner)])
    with guarded(record, f"The search for the cause, at {step.op},"):
        return step, node.query.follow(step, tracked)
    return step, BackStep(effect="It was made")


def _unchanged(node: SearchNode, before: Value) -> bool:
    now = node.tracked.value
    if node.query.follow is follow_element:
        return before.stats is not None and may_hold(before, node.tracked.found)
    return (before.shape, before.dtype, before.device) == (now.shape, now.dtype, now.device)


def _priority(node: SearchNode) -> tuple[int, int]:
    step = node.tracked.value.step
    return 1 if step is None else -step, -node.tracked.shrink


def _ranking(candidate: Candidate) -> tuple[CauseKind, int]:
    return candidate.kind, -candidate.step.index if candidate.step else 0


def _chain(best: Candidate, record: Record, failing: Step | None) -> Iterator[Link]:
    node = best.node
    yield link(
        best.step, node.tracked.value, best.back.effect or "It came from outside", node.tracked.axis
    )
    while node.later is not None:
        skips, node = node.skips, node.later
        step, back = _step_back(node, record)
        if step is not None:
            effect = back.effect if back.effect and not back.splits else "Passed on"
            effect = SKIPPED_LINKS if skips else effect
            yield link(step, node.tracked.value, effect, node.tracked.axis)
    if failing is not None:
        yield link(failing, node.tracked.value, "The clash", node.tracked.axis)


def _divisibility(tracked: Tracked, factor: int) -> str:
    noun = _SPATIAL_NOUNS.get((len(shape_of(tracked.value)), tracked.axis or 0), "Sizes")
    return f"{noun} divisible by {factor} need no rounding: pad or crop the input to such a size."
