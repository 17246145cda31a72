"""Decides which origins are worth a finding."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tensorscope.checks.lineage.wording import outside_phrase, step_phrase
from tensorscope.checks.numerics.grad_audit import uses_loss_scaling
from tensorscope.checks.numerics.masks import has_infinite_constant
from tensorscope.checks.numerics.nonfinite_tracker import (
    NonfiniteTracker,
    has_new_nonfinite,
)
from tensorscope.checks.numerics.plain_outputs import dead_ends
from tensorscope.checks.numerics.trail_index import KINDS, allocation_of
from tensorscope.checks.numerics.trails import NonfiniteOrigin
from tensorscope.checks.numerics.wording import FindingWriter, from_unknown_step, unexplained
from tensorscope.errors import ReplayError
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.steps import Gap, Record, Step, Value
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.tape import Segment

_GUARD_STEPS = 12  # how many ops a check in Python, such as a distribution's, takes to raise


def numerical_findings(
    tracker: NonfiniteTracker, replayer: Replayer, crashed: bool
) -> list[Finding]:
    """The NaNs and infs that reach an output, and the overflows that were absorbed.

    Args:
        tracker: What followed them during the run.
        replayer: Runs it again if the tracker missed one. Its record gets any gap.
        crashed: Whether a NaN may be why the run ended. What was read last then counts as output.
    """
    lost_jitters = tracker.factorisations.findings(replayer.record)
    return [*_nonfinite_findings(tracker, replayer, crashed), *lost_jitters]


def _nonfinite_findings(
    tracker: NonfiniteTracker, replayer: Replayer, crashed: bool
) -> list[Finding]:
    record = replayer.record
    if any(map(_is_unread, (*_unrecorded_results(replayer), *tracker.unmeasured.values()))):
        text = "An output was not checked for NaN and inf, since its elements cannot be read."
        record.add_gap(Gap("skipped", text))
    if _has_no_statistics(record) and any(map(_is_unread, _ends_of_body(record))):
        text = "The ops outside the model have no statistics, so were not checked for NaN and inf."
        record.add_gap(Gap("skipped", text))
    if not _missed_something(tracker, replayer):
        return _findings(tracker, FindingWriter(record), crashed)
    # The statistics were off, or still on the GPU while the operands were alive.
    replayed = NonfiniteTracker(replaying=True)
    segments = [x for x in replayer.tape.segments if _is_worth_replaying(x, record)]
    try:
        with replayer.replaying(segments, observers=[replayed], stats=True) as replay:
            for gap in replay.record.gaps:
                record.add_gap(gap)
            writer = FindingWriter(replay.record, replay.follower.original)
            return _findings(replayed, writer, crashed)
    except ReplayError as error:
        text = f"NaN and inf could not be followed to their source. {error}"
        record.add_gap(Gap("skipped", text))
        origins = _origins_by_statistics(record)
        found = [origins[x] for x in _ends(record) if x in origins]
        returned = (*record.results, *_unrecorded_results(replayer))
        found += [x for x in returned if x.has_nan]
        late = (*tracker.untraced.values(), *tracker.unmeasured.values())
        found += [replace(x, step=None) for x in late if x.has_nan]
        plain = [from_unknown_step(x) for x in tracker.plain_outputs.values() if x.nan]
        return [unexplained(x, record) for x in found[:1]] or plain[:1]


def nonfinite_cause(tracker: NonfiniteTracker, value: Value, shown: set[Value]) -> Cause:
    """For a value that was expected to be finite, in which even a mask is a fault.

    `shown` are the values in the chains of earlier findings. It gains those in this one.
    """
    trail = tracker.trails.get((value, "nan")) or tracker.trails.get((value, "inf"))
    if trail is None:
        return Cause()
    origin, chain = trail.origin, FindingWriter(Record()).chain(trail, shown)
    if origin.value.step is None:
        source = outside_phrase(origin.value)
        return Cause(f"It came from {source}.", None, origin.value.origin, chain)
    why = f": {origin.reason.text}" if origin.reason and origin.reason.text else ""
    return Cause(
        f"It first appears at {step_phrase(origin.step)}{why}.", origin.step.index, "", chain
    )


def _findings(tracker: NonfiniteTracker, writer: FindingWriter, crashed: bool) -> list[Finding]:
    if not (tracker.trails or tracker.untraced or tracker.plain_outputs):
        return []
    record = writer.record
    goals = [(value, "the output") for value in _ends(record)]
    unknown = []
    for call, counts in tracker.plain_outputs.items():
        ends = (x for x in dead_ends(call, record) if x.has_nan or not counts.nan)
        if end := next(filter(tracker.trails.fault, ends), None):
            goals.append((end, "the output"))
        elif counts.nan:  # an inf that no op computed is a constant
            unknown.append(from_unknown_step(counts))
    if crashed:
        goals += [(value, "the error") for value in _read_last(tracker, record)]
    overflows = [x for x in tracker.overflows if x.absorbed_by and not _is_gelu(x)]
    reaching: dict[object, Finding] = {}
    for value, goal in goals:
        if (trail := tracker.trails.fault(value)) and _identity(trail.origin) not in reaching:
            overflow = _overflow_before(trail.origin, overflows, record)
            reaching[_identity(trail.origin)] = writer.reaching(trail, goal, overflow)
    for value, returned in tracker.untraced.items():
        maker = allocation_of(value, record) or record.producer(value)
        reaching.setdefault(_place(maker) if maker else value, writer.untraced(returned, maker))
    found = [x for x in reaching.values() if x.op != "grad"]
    if len(found) < len(reaching) and not uses_loss_scaling(record):
        found.append(next(x for x in reaching.values() if x.op == "grad"))
    absorbed: dict[object, list[NonfiniteOrigin]] = {}
    for origin in overflows:
        if _identity(origin) not in reaching:
            absorbed.setdefault(_identity(origin), []).append(origin)
    return [*(found or unknown[:1]), *map(writer.absorbed, absorbed.values())]


def _overflow_before(
    origin: NonfiniteOrigin, overflows: list[NonfiniteOrigin], record: Record
) -> NonfiniteOrigin | None:
    """An absorbed overflow that went into the operands, which are then finite but wrong."""
    others = (x for x in overflows if _identity(x) != _identity(origin))
    affected = {x.absorbed_by.index: x for x in others if x.absorbed_by}
    if not affected:
        return None
    for step in record.steps[min(affected) : origin.step.index + 1]:
        makers = (x.step for operand in step.operands for x in operand.history())
        if overflow := next((affected[x] for x in makers if x in affected), None):
            affected[step.index] = overflow
    return affected.get(origin.step.index)


def _ends(record: Record) -> Iterator[Value]:
    """The model's outputs, and what the ops around it in a `with` body ended in, such as a loss."""
    yield from record.results
    yield from _ends_of_body(record)


def _ends_of_body(record: Record) -> Iterator[Value]:
    if lone := [step for step in record.steps if step.call is None]:
        read = {value for step in record.steps if step.outputs for value in step.operands}
        for step in lone:
            yield from (value for value in step.outputs if value not in read)
            yield from step.operands[:1] if step.op == "backward" else ()


def _read_last(tracker: NonfiniteTracker, record: Record) -> list[Value]:
    steps = record.steps[-_GUARD_STEPS:]
    if steps and steps[-1].failed:
        return steps[-1].operands
    return [value for step in steps for value in step.operands if tracker.trails.fault(value)][-1:]


def _identity(origin: NonfiniteOrigin) -> object:
    """One line that fails in every layer, or one bad input read many times, is one finding."""
    return origin.value if origin.reason is None else _place(origin.step)


def _place(step: Step) -> object:
    return step.site, step.site.own, step.op, step.call and step.call.kind


def _is_gelu(origin: NonfiniteOrigin) -> bool:
    """GPT-2's cube overflows float16 in healthy runs, long after its `tanh` has reached 1."""
    is_cube = origin.step.op == "pow" and origin.step.argument(1, "exponent") == 3
    return is_cube and origin.absorbed_by is not None and origin.absorbed_by.op == "tanh"


def _missed_something(tracker: NonfiniteTracker, replayer: Replayer) -> bool:
    """Whether there is a sign of anything but masks that the tracker did not see."""
    if any(x.is_nonfinite for x in _unrecorded_results(replayer)):
        return True
    if tracker.plain_outputs and _has_no_statistics(replayer.record):
        return True
    if any(itertools.starmap(has_new_nonfinite, tracker.unmeasured.items())):
        return True
    missed = [
        step
        for step in replayer.record.steps
        for value in step.outputs
        if value.is_nonfinite and not any((value, kind) in tracker.trails for kind in KINDS)
    ]
    return bool(missed) and (
        any(x.is_nonfinite for x in replayer.record.results) or any(map(_may_be_fault, missed))
    )


def _origins_by_statistics(record: Record) -> dict[Value, Value]:
    """For each non-finite value that is no mask, the earliest one on its way."""
    origins: dict[Value, Value] = {}
    for step in record.steps:
        for value in (x for x in step.outputs if x.is_nonfinite):
            earlier = (origins[x] for read in step.operands for x in read.history() if x in origins)
            if origin := min(earlier, key=lambda x: x.step or 0, default=None):
                origins[value] = origin
            elif value.has_nan or (_may_be_fault(step) and not _may_read_a_mask(step)):
                origins[value] = value
    return origins


def _may_read_a_mask(step: Step) -> bool:
    """A tensor from outside has not been measured."""
    floats = (x for x in step.operands if x.dtype.is_floating_point)
    return any(x.stats is None and x.origin != "parameter" for x in floats)


def _may_be_fault(step: Step) -> bool:
    if any(x.has_nan for x in step.outputs):
        return True
    return not has_infinite_constant(step) and not any(x.is_nonfinite for x in step.operands)


def _is_worth_replaying(segment: Segment, record: Record) -> bool:
    if segment.call is not None:
        return True
    step = record.steps[segment.start]
    return bool(step.outputs) and any(x.is_nonfinite for x in (*step.operands, *step.outputs))


def _unrecorded_results(replayer: Replayer) -> list[Value]:
    """The outputs are measured even when the statistics are off."""
    return [value for segment in replayer.tape.segments for value in segment.results]


def _has_no_statistics(record: Record) -> bool:
    return bool(record.steps) and not any(x.stats for step in record.steps for x in step.outputs)


def _is_unread(value: Value) -> bool:
    """A meta tensor has no values to check."""
    is_known = value.stats is not None or value.uncounted in ("nan", "inf", "finite")
    return not is_known and value.can_be_nan and value.device.type != "meta"
