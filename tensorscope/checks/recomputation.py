"""Finds the first op at which a checkpoint's recomputation differs from its forward pass.

Only the steps that saved something for the backward pass are compared, and those that led to them.
Any other may differ and do no harm, as when the first pass fills a cache or counts its batches.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.utils.checkpoint import CheckpointError

from tensorscope.checks.catalog import Check, define
from tensorscope.checks.lineage.wording import link, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import counted, dtype_text, listed, shape_text
from tensorscope.record.op_traits import draws_random_numbers
from tensorscope.record.steps import Step, Value
from tensorscope.replay.verifier import statistics_difference
from tensorscope.tracing.checkpoints import CheckpointPass, Recomputation

RECOMPUTATION_DIFFERS = define(
    "recomputation-differs",
    "A checkpoint computes something else in the backward pass than it did in the forward pass.",
    "warning",
)

WHEN_RECOMPUTED = "When the checkpoint was recomputed"
_SAME_TWICE = "Checkpointed code runs twice. Move what changes between the runs out of it."


class _Difference(NamedTuple):
    step: Step  # of the forward pass
    how: str
    why: str = ""
    hint: str = _SAME_TWICE


def silent_differences(recomputations: Iterable[Recomputation]) -> list[Finding]:
    """A warning for each line at which some checkpoint first differs."""
    found: dict[object, Finding] = {}
    for recomputation in recomputations:
        if difference := _first_difference(recomputation, has_raised=False):
            outcome = "So the backward pass works from other values than those that gave the loss."
            warning = _finding(RECOMPUTATION_DIFFERS, "", outcome, difference, recomputation)
            found[warning.site, warning.site.own, warning.op] = warning  # the first layer is last
    return list(found.values())


def raising_difference(
    recomputations: Sequence[Recomputation], check: Check, error: BaseException
) -> Finding | None:
    """The finding for an error of the backward pass, if the latest recomputation explains it."""
    latest = recomputations[-1] if recomputations else None
    if latest is None or not (latest.has_failed or isinstance(error, CheckpointError)):
        return None
    difference = _first_difference(latest, has_raised=True)
    return difference and _finding(check, f"{type(error).__name__}: ", "", difference, latest)


def _finding(
    check: Check, prefix: str, outcome: str, difference: _Difference, recomputation: Recomputation
) -> Finding:
    step = recomputation.original(difference.step)
    details = f"{prefix}{WHEN_RECOMPUTED}, {difference.how}. {outcome}".strip()
    text = f"The recomputation first differs here{difference.why and ': '}{difference.why}."
    chain = tuple(link(step, value, "It differs when recomputed") for value in step.outputs[:1])
    cause = Cause(text, step.index, chain=chain)
    found = finding(check(details, hint=difference.hint), cause=cause)
    return at_step(replace(found, description=RECOMPUTATION_DIFFERS.description), step)


def _first_difference(recomputation: Recomputation, has_raised: bool) -> _Difference | None:
    forward, again = recomputation.forward, recomputation.again
    ours, theirs = forward.record.steps, again.record.steps
    matched = forward.start, 0  # the steps after the last pair that was the same
    for first, second, is_needed in zip(
        forward.savers, again.savers, recomputation.is_needed, strict=False
    ):
        if first >= len(ours) or second >= len(theirs):
            break
        before, now = ours[first], theirs[second]
        if before.op != now.op:
            if has_raised or (is_needed and (now.failed or _result_difference(before, now))):
                return _next_difference(forward, again, matched)
        elif is_needed and (_result_difference(before, now) or any(_differing(before, now))):
            return _earliest(forward, again, before, now, matched)
        matched = first + 1, second + 1
    if not (has_raised or recomputation.has_failed):
        return None
    return _next_difference(forward, again, matched)


def _next_difference(
    forward: CheckpointPass, again: CheckpointPass, start: tuple[int, int]
) -> _Difference | None:
    """The two passes are known to differ somewhere from these steps on."""
    for before, now in _same_path(forward, again, start):
        if _result_difference(before, now) or any(_differing(before, now)):
            return _earliest(forward, again, before, now, start)
        if now.failed and not before.failed:  # or torch stopped it, having all its tensors
            return _explained(before, now)
    return _other_path(forward, again, start)


def _earliest(
    forward: CheckpointPass, again: CheckpointPass, before: Step, now: Step, at: tuple[int, int]
) -> _Difference | None:
    """Walk back for as long as some operand differs too."""
    while makers := _differing_makers(forward, again, before, now):
        first, second = min(makers)
        before, now = forward.record.steps[first], again.record.steps[second]
        if before.op != now.op:
            return _other_path(forward, again, (min(at[0], first), min(at[1], second)))
    return _explained(before, now)


def _differing_makers(
    forward: CheckpointPass, again: CheckpointPass, before: Step, now: Step
) -> list[tuple[int, int]]:
    """The steps whose results differ. If no operand shows any, those behind the operands: two
    masks with as many ones have the same statistics."""
    pending, seen = [(before, now)], set()
    for ours, theirs in pending:  # grows as it goes
        pairs = [
            (x.step, y.step, bool(_value_difference("", x, y)))
            for x, y in zip(ours.operands, theirs.operands, strict=False)
            if x.step is not None and y.step is not None and x.step >= forward.start
        ]
        if makers := [(first, second) for first, second, differs in pairs if differs]:
            return makers
        for first, second, _ in pairs if _settings(ours) == _settings(theirs) else ():
            twins = forward.record.steps[first], again.record.steps[second]
            if first not in seen and twins[0].op == twins[1].op:
                seen.add(first)
                pending.append(twins)
    return []


def _same_path(
    forward: CheckpointPass, again: CheckpointPass, start: tuple[int, int]
) -> Iterator[tuple[Step, Step]]:
    pairs = zip(forward.record.steps[start[0] :], again.record.steps[start[1] :], strict=False)
    return itertools.takewhile(lambda pair: _is_same_code(*pair), pairs)


def _is_same_code(before: Step, now: Step) -> bool:
    """Inside torch's own modules a step has its caller's line, which is another in backward."""
    is_torchs = before.call is not None and before.call.builtin
    return before.op == now.op and (is_torchs or before.site == now.site)


def _other_path(
    forward: CheckpointPass, again: CheckpointPass, start: tuple[int, int]
) -> _Difference | None:
    same = len(list(_same_path(forward, again, start)))
    before = forward.record.steps[start[0] + same :][:1]
    now = again.record.steps[start[1] + same :][:1]
    if not before:
        return None
    how = f"`{before[0].op}` did not run"
    if now:
        how = f"{step_phrase(now[0])} ran in place of `{before[0].op}`"
    return _Difference(before[0], how, "the code took another branch")


def _explained(before: Step, now: Step) -> _Difference:
    how = _result_difference(before, now)
    if not how and (pair := next(_differing(before, now), None)):
        how = _value_difference(f"an operand of `{before.op}`", *pair)
    how = how or f"`{before.op}` did not finish"
    settings = [(x, y) for x, y in zip(_settings(before), _settings(now), strict=False) if x != y]
    if before.call and now.call and before.module != now.module:
        hint = "A function made in a loop sees the loop's last value. Pass the module itself."
        return _Difference(before, how, f"it ran in `{now.module}`", hint)
    if before.call and now.call and before.call.training != now.call.training:
        why = f"its module was in {'train' if now.call.training else 'eval'} mode by then"
        return _Difference(before, how, why, "Change the mode only after the backward pass.")
    if len(before.operands) != len(now.operands):
        why = f"it was given {counted(len(now.operands), 'tensor')} and not {len(before.operands)}"
        hint = "Checkpointed code runs twice. Do not let it add to a cache or a list."
        return _Difference(before, how, why, hint)
    if settings:
        changes = listed(f"{y} in place of {x}" for x, y in settings)
        return _Difference(before, how, f"it was given {changes}")
    if draws_random_numbers(before.op) and not any(_differing(before, now)):
        hint = "Only torch's global generator is set back, and only with `preserve_rng_state=True`."
        return _Difference(before, how, "it can draw random numbers", hint)
    return _Difference(before, how)


def _settings(step: Step) -> list[str]:
    given = (*step.args, *step.kwargs.values())
    return [repr(x) for x in given if isinstance(x, int | float | str)]


def _differing(before: Step, now: Step) -> Iterator[tuple[Value, Value]]:
    pairs = zip(before.operands, now.operands, strict=False)
    return (pair for pair in pairs if _value_difference("", *pair))


def _result_difference(before: Step, now: Step) -> str:
    pairs = zip(before.outputs, now.outputs, strict=False)
    return next(
        filter(None, (_value_difference(f"the result of `{now.op}`", *x) for x in pairs)), ""
    )


def _value_difference(what: str, before: Value, now: Value) -> str:
    if before.shape != now.shape:
        return f"{what} was {shape_text(now.shape)} and not {shape_text(before.shape)}"
    if before.dtype != now.dtype:
        return f"{what} was {dtype_text(now.dtype)} and not {dtype_text(before.dtype)}"
    if before.device != now.device:
        return f"{what} was on {now.device} and not on {before.device}"
    return statistics_difference(what, before, now.stats)
