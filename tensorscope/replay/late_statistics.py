"""Gets from a replay the statistics that an accelerator left out. See `Meter`."""

from tensorscope.errors import ReplayError
from tensorscope.record.notation import counted
from tensorscope.record.steps import Gap, Statistics, Value
from tensorscope.replay.replayer import Replayer
from tensorscope.replay.verifier import NOT_DETERMINISTIC, check_repeats
from tensorscope.tracing.meter import IN_TRANSIT, OUT_OF_MEMORY, kind_of


def complete_statistics(replayer: Replayer) -> None:
    """Fill in the values that are `uncounted`, or say in the record why they stay so."""
    record, reason = replayer.record, ""
    if not (steps := [step for step in record.steps for x in step.outputs if x.uncounted]):
        return
    segments = {replayer.segment_of(step) for step in steps if replayer.tape.segments}
    try:
        wanted = (x for x in segments if not x.snapshot.obstacle)
        with replayer.replaying(wanted, stats=True) as replay:
            pairs = [
                pair
                for step in replay.record.steps
                for pair in zip(replay.follower.original(step).outputs, step.outputs, strict=True)
            ]
        for before, now in pairs:
            _require_same(before, now.stats)
        for before, now in pairs:
            if before.uncounted and now.stats is not None:
                before.stats, before.uncounted = now.stats, ""
    except ReplayError as error:
        reason = f" {error}"
    kinds = [x.uncounted for step in record.steps for x in step.outputs if x.uncounted]
    if count := kinds.count(OUT_OF_MEMORY):
        text = f"The device ran out of memory for the statistics of {counted(count, 'tensor')}"
        record.add_gap(Gap("skipped", f"{text}, so NaN and inf were not looked for there."))
    if IN_TRANSIT in kinds:
        record.note(f"The results of non-blocking copies have no statistics.{reason}")
    if count := sum(x not in (IN_TRANSIT, OUT_OF_MEMORY) for x in kinds):
        record.note(
            f"There are no statistics of {counted(count, 'tensor')} with non-finite or extreme "
            f"elements, which on an accelerator take a replay.{reason}"
        )


def _require_same(before: Value, now: Statistics | None) -> None:
    check_repeats(f"step {before.step}", before, now)
    if now is not None and before.uncounted in ("nan", "inf", "finite") and not before.unwritten:
        kind = kind_of(now)
        if kind != before.uncounted:
            how = f"step {before.step} went from {before.uncounted} to {kind}"
            raise ReplayError(f"{NOT_DETERMINISTIC}: on replay {how}.")
