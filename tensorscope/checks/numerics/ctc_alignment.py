"""Finds the samples for which the CTC loss is infinite because their labels do not fit."""

import itertools
from typing import Any, NamedTuple

from tensorscope.checks.numerics.op_context import OpContext
from tensorscope.checks.numerics.reasons import Reason
from tensorscope.record.notation import counted, listed
from tensorscope.record.steps import Value

_SWAPPED = "Every sample would fit if `input_lengths` and `target_lengths` were swapped."
_TOO_SHORT = "Check the lengths, then leave out such samples or downsample the input less."


class Sample(NamedTuple):
    """One sequence of a batch, and the labels that it has to be aligned with."""

    number: int
    frames: int
    labels: list[int]

    @property
    def repeats(self) -> int:
        """The labels that equal the one before, each of which takes a frame for a blank."""
        return sum(first == second for first, second in itertools.pairwise(self.labels))

    @property
    def fits(self) -> bool:
        return self.frames >= len(self.labels) + self.repeats


def no_alignment(context: OpContext) -> Reason | None:
    """Why a `ctc_loss` is infinite, if some sample has too few frames; None for any other op."""
    step = context.step
    if step.op.lstrip("_") != "ctc_loss" or context.kind != "inf":
        return None
    samples = _samples(context)
    short = [x for x in samples if not x.fits]
    if not short:
        return None
    first, *others = short
    text = f"sample {first.number} has {counted(first.frames, 'frame')}"
    text += f" for {counted(len(first.labels), 'label')}"
    if first.repeats:
        text += f", which need {len(first.labels) + first.repeats} with a blank between repeats"
    text += ", so no alignment exists"
    if others:
        numbers = listed((x.number for x in others), most=5)
        text += f". The same goes for sample{'s' * (len(others) > 1)} {numbers}"
    frames = step.argument(2, "input_lengths")
    is_swapped = bool(others) and all(x.frames < len(x.labels) for x in samples)
    is_swapped &= all(len(x.labels) <= (step.operands[0].shape or (0,))[0] for x in samples)
    return Reason(
        text,
        _SWAPPED if is_swapped else _TOO_SHORT,
        operand=step.operands.index(frames) if isinstance(frames, Value) else None,
    )


def _samples(context: OpContext) -> list[Sample]:
    """The targets are padded to a row for each sample, or else lie end to end."""
    step = context.step
    targets = context.intact[step.argument(1, "targets")]
    frames = _lengths(step.argument(2, "input_lengths"), context)
    counts = _lengths(step.argument(3, "target_lengths"), context)
    if targets.ndim == 2:
        rows = [row[:count] for row, count in zip(targets.tolist(), counts, strict=False)]
    else:
        labels = iter(targets.tolist())
        rows = [list(itertools.islice(labels, count)) for count in counts]
    return [Sample(number, *pair) for number, pair in enumerate(zip(frames, rows, strict=True))]


def _lengths(argument: Any, context: OpContext) -> list[int]:
    if isinstance(argument, Value):
        return list(map(int, context.intact[argument].flatten().tolist()))
    if isinstance(argument, list | tuple):
        return [length for item in argument for length in _lengths(item, context)]
    return [argument]
