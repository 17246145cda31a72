"""Works out which token a language model's loss asks each position to predict."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from tensorscope.checks.lineage.axes import as_list
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.silent.producers import carried, upstream
from tensorscope.record.op_traits import CONCATENATIONS, RECURRENT
from tensorscope.record.steps import Record, Step, Value

_MIN_LABELS = 12  # fewer could match by chance
_FURTHEST = 4
_MOVING = {"pad", "roll", "flip", "setitem", "gather", "index_select", "stack"}


@dataclass(frozen=True)
class Alignment:
    """Every label is the token `ahead` positions after the one whose scores it meets.

    Attributes:
        skipped: How many positions were sliced off the front of the scores.
        is_causal: Whether the model keeps each position from seeing later ones.
    """

    ahead: int
    skipped: int
    is_causal: bool

    @property
    def is_wrong(self) -> bool:
        """Autoencoders and masked models predict the token itself, echo tasks an earlier one."""
        if self.ahead > 1:
            return True
        return self.is_causal and (self.ahead == 0 or self.ahead == -1 == -self.skipped)


def alignments(
    scores: Value,
    labels: torch.Tensor,
    ignored: int,
    tokens: Mapping[Value, torch.Tensor],
    record: Record,
) -> Iterator[Alignment]:
    """How the labels line up with each sequence of tokens that they are a shifted copy of.

    Args:
        scores: What the loss was given.
        labels: The loss's target.
        ignored: The label that does not count.
        tokens: What each embedding looked up, by its result.
        record: The run.
    """
    for embedded, ids in tokens.items():
        for time in (1, 0):
            rows, length = ids.shape[1 - time], ids.shape[time]
            if labels.numel() % rows or not 0 <= length - labels.numel() // rows <= _FURTHEST:
                continue
            table = labels.reshape(rows, -1) if time else labels.reshape(-1, rows).T
            shifts = _shifts(ids if time else ids.T, table, ignored)
            if shifts and (skipped := _skipped(scores, embedded, rows, length, record)) is not None:
                # Tokens that repeat match at several shifts. Then the right one counts.
                ahead = min((x - skipped for x in shifts), key=lambda x: abs(x - 1))
                yield Alignment(ahead, skipped, _is_causal(scores, length, record))


def _shifts(ids: torch.Tensor, labels: torch.Tensor, ignored: int) -> list[int]:
    """Each `shift` for which `labels[:, t]` is `ids[:, t + shift]` throughout."""
    found = []
    for shift in range(_FURTHEST + 1):
        length = min(labels.shape[1], ids.shape[1] - shift)
        ours, theirs = labels[:, : max(length, 0)], ids[:, shift : shift + length]
        counted = ours != ignored
        pairs = int((counted[:, 1:] & counted[:, :-1]).sum())  # masked tokens are scattered
        ours, theirs = ours[counted].long(), theirs[counted].long()
        if 2 * pairs >= len(ours) >= _MIN_LABELS and ours.equal(theirs) and len(ours.unique()) > 1:
            found.append(shift)
    return found


def _skipped(scores: Value, embedded: Value, rows: int, length: int, record: Record) -> int | None:
    """The position of the first scores, by a way on which each keeps to its token; else None."""
    pending, starts = [scores], {scores: 0}
    for value in pending:  # grows as it goes
        if value is embedded:
            return starts[value]
        step = record.producer(value)
        if step is None or (start := _start(step)) is None:
            continue
        for operand in carried(step):
            if operand not in starts and _has_positions(shape_of(operand), rows, length):
                starts[operand] = starts[value] + start
                pending.append(operand)
    return None


def _has_positions(shape: tuple[int, ...], rows: int, length: int) -> bool:
    """A final state or a pooled vector has none, so what comes of it is not tied to a token."""
    lengths = range(length - _FURTHEST, length + 1)
    return any(rows * x in shape or Counter((rows, x)) <= Counter(shape) for x in lengths)


def _start(step: Step) -> int | None:
    """How many positions this step drops at the front. None if it moves them in another way."""
    if step.op in _MOVING:
        return None
    if step.op in CONCATENATIONS:
        is_features = step.argument(1, "dim", 0) in (-1, len(shape_of(step.outputs[0])) - 1)
        return 0 if is_features else None
    if step.op == "narrow":
        start = step.argument(2, "start")
        return start if isinstance(start, int) and start >= 0 else None
    if step.op != "getitem":
        return 0
    index = [x for x in as_list(step.args[1]) if x is not None and x is not ...]
    if not all(isinstance(x, slice) and x.step in (None, 1) for x in index):
        return None
    starts = [x.start or 0 for x in index]
    return sum(starts) if all(isinstance(x, int) and x >= 0 for x in starts) else None


def _is_causal(scores: Value, length: int, record: Record) -> bool:
    return any(_hides_the_future(x, length, record) for x in upstream([scores], record))


def _hides_the_future(value: Value, length: int, record: Record) -> bool:
    step = record.producer(value)
    if step is not None and step.op in RECURRENT:
        return step.argument(7, "bidirectional") is False
    if step is not None and step.kwargs.get("is_causal"):
        return True
    if shape_of(value)[-2:] != (length, length) or value.origin == "parameter":
        return False
    if (stats := value.stats) is None:  # a mask that was made in advance, and is alike for all
        return value.numel == length * length and value.dtype is not torch.int64
    share = stats.inf / value.numel
    if stats.min < stats.max:
        share = (stats.mean - stats.min) / (stats.max - stats.min)
    return math.isclose(abs(share - 0.5), 0.5 / length, rel_tol=1e-3)  # a triangle
