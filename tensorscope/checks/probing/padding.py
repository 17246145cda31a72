"""The experiment of running a sample with its padding, with other padding, and with none."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.probing.alignment import Alignment
from tensorscope.checks.probing.cache_interface import CacheInterface
from tensorscope.checks.probing.divergence import Divergence, divergence
from tensorscope.checks.probing.mask_uses import ATTENTION, doubt_of_padding
from tensorscope.checks.probing.named_inputs import (
    POSITIONS,
    Input,
    SequenceInput,
    as_sequence,
    one_sample,
    parameters_of,
    subsets,
)
from tensorscope.checks.probing.padding_masks import PaddingMask
from tensorscope.checks.probing.pairs import Mismatch, Pair, one_call
from tensorscope.checks.probing.perturbing import perturbed_tensor, replaced
from tensorscope.checks.probing.trials import NotApplicableError, TrialError, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.record.op_traits import PRESERVING, RECURRENT, REDUCTIONS
from tensorscope.record.steps import Gap, Record, Value
from tensorscope.torch_compat.nesting import Arguments

PADDING_LEAK = define("padding-leak", "A sample's output depends on its padding.", "warning")

SUBJECT = "padding leaks"
_WRONG_SAMPLE = (
    "It may get another sample's mask. Check how the mask is broadcast over the heads, or copied "
    "for them: that takes `repeat_interleave`, not `repeat`."
)


@dataclass(frozen=True)
class _Leak:
    pair: Pair
    mismatch: Mismatch
    details: str
    is_in_batch: bool = False


@dataclass(frozen=True)
class _Sample:
    """One row of the batch as a call of its own, with the inputs that go with the mask."""

    row: int
    arguments: Arguments
    tensors: dict[Input, torch.Tensor]
    sequences: list[SequenceInput]

    def with_tensors(self, changed: dict[Input, torch.Tensor]) -> "_Sample":
        arguments = replaced(self.arguments, {id(self.tensors[x]): changed[x] for x in changed})
        return _Sample(self.row, arguments, self.tensors | changed, self.sequences)

    def cut(self, start: int, stop: int) -> Arguments:
        cuts = {x.input: x.cut(self.tensors[x.input], start, stop) for x in self.sequences}
        return self.with_tensors(cuts).arguments


def padding_leak(
    runner: TrialRunner, inputs: Sequence[Input], readings: Sequence[PaddingMask], batch_axis: int
) -> Finding | None:
    """The first step by which a sample's result depends on its padding, under every reading.

    Args:
        runner: Repeats the call.
        inputs: All of the call's.
        readings: Of one mask among them.
        batch_axis: The axis of the inputs that counts samples.
    """
    leaks = []
    for mask in readings:
        if (leak := _PaddingExperiment(runner, inputs, mask, batch_axis).leak()) is None:
            return None
        leaks.append(leak)
    doubts = [doubt_of_padding(mask, runner.record) for mask in readings]
    if all(doubts):
        raise TrialError(
            f"the output depends on what `{mask.name}` marks, which may be no padding, since "
            f"{doubts[0]}. Call it `padding_mask` if it is, and otherwise by what it marks, such "
            "as `loss_mask`"
        )
    leak = leaks[0]
    found = divergence(leak.pair, leak.mismatch)
    attends = found.step is not None and found.step.op in ATTENTION
    hint = _WRONG_SAMPLE * attends if leak.is_in_batch else _hint(found, leak.pair)
    violation = PADDING_LEAK(leak.details, hint=hint)
    return found.finding(violation, "depend on the padding")


class _PaddingExperiment:
    """A sample is run alone first, so that no leak between samples is taken for one of padding."""

    def __init__(
        self, runner: TrialRunner, inputs: Sequence[Input], mask: PaddingMask, batch_axis: int
    ) -> None:
        self._runner, self._inputs, self._mask = runner, inputs, mask
        self._samples, self._length = mask.real.shape
        self._cache = CacheInterface(runner.model, runner.arguments)
        own = mask.sequence.input
        read = {x.name for step in runner.record.steps for x in step.operands if x.step is None}
        others = [x for x in inputs if x is not own and (x.path in read or x.is_array)]
        found = filter(
            None, (as_sequence(x, self._samples, self._length, batch_axis) for x in others)
        )
        self._candidates = sorted(found, key=lambda x: x.input.is_target_side != own.is_target_side)
        if not any(x.input.is_data for x in self._candidates):
            raise TrialError(f"no input has the {self._length} positions of `{mask.name}`")

    def leak(self) -> _Leak | None:
        spans = {self._mask.span(row): row for row in reversed(range(self._samples))}
        padded = [x for x in spans if 0 < x[1] - x[0] < self._length]
        if not padded:
            return self._leak_of_made_up_padding()
        # A single position would broadcast against an input that should have been cut with it.
        padded.sort(key=lambda x: (x[1] - x[0] == 1, x[1] - x[0]))
        longer = [x for x in padded if x[1] - x[0] > 1] or padded
        refusals: list[TrialError] = []
        chosen = dict.fromkeys((longer[0], longer[-1]))
        for span in chosen:
            sample, refusal = self._sample(spans[span], *span)
            leak = self._leak(sample, *span, refusal is None)
            if leak is None and span == longer[0] and len(spans) > 1:
                leak = self._leak_in_batch(sample, *span)
            if leak is not None:
                return leak
            refusals += filter(None, [refusal])
        if len(refusals) == len(chosen):
            self._skip_amount(refusals[0])
        return None

    def _leak_in_batch(self, sample: _Sample, start: int, stop: int) -> _Leak | None:
        """Only beside the others can a sample get the wrong one's mask."""
        changed = {}
        for sequence in filter(self._takes_any_content, sample.sequences):
            tensor, (axis,), row = sequence.input.tensor, sequence.axes, sample.row
            if tensor.ndim > 1 and tensor.shape[rows := int(axis == 0)] == self._samples:
                outside = self._outside(sequence, tensor, start, stop).flatten().cpu()
                other = perturbed_tensor(tensor, axis, outside).select(rows, row)
                changed[id(tensor)] = tensor.select_scatter(other, rows, row)
        if not changed:
            return None
        given = self._runner.arguments
        uncut = Alignment(self._length, start, stop, is_cut=False, samples=self._samples)
        pair = self._pair(replaced(given, changed), given, uncut)
        if (mismatch := pair.mismatch()) is None:
            return None
        # With nothing cut, a result may be lined up wrongly, as behind an added token.
        alone, _ = next(self._variants(sample, start, stop, can_cut=False))
        if self._pair(alone, sample.arguments, uncut).mismatch() is not None:
            return None
        details = (
            f"Sample {sample.row} was run in its batch with other values in its padding, by "
            f"`{self._mask.name}`: {mismatch.text}. Alone, it does not depend on them."
        )
        return _Leak(pair, mismatch, details, is_in_batch=True)

    def _leak_of_made_up_padding(self) -> _Leak | None:
        """A model may be meant for padding on one side only, so both have to leak."""
        attends = any(x.op in ATTENTION for x in self._runner.record.steps)
        if not (attends or re.search("att|pad", self._mask.name)):
            raise NotApplicableError  # a mask of one value throughout could be for anything
        count, leaks = math.ceil(self._length / 4), []
        for start, stop in ((0, self._length - count), (count, self._length)):
            sample, refusal = self._sample(0, start, stop)
            changed = {}
            for sequence in sample.sequences:
                given, is_mask = sequence.input, sequence is self._mask.sequence
                value = self._mask.padding_value if is_mask else self._filler(sequence)
                if value is None or self._mask.span(0) != (0, self._length):
                    raise TrialError(
                        f"`{self._mask.name}` marks no padding. Give it samples of unequal length"
                    )
                outside = self._outside(sequence, sample.tensors[given], start, stop)
                changed[given] = sample.tensors[given].masked_fill(outside, value)
            if (leak := self._leak(sample.with_tensors(changed), start, stop, not refusal)) is None:
                if refusal:
                    self._skip_amount(refusal)
                return None
            leaks.append(leak)
        return leaks[0]

    def _sample(self, row: int, start: int, stop: int) -> tuple[_Sample, TrialError | None]:
        """The row, and why the model refuses it without its padding, if it does."""
        runner, own, refusals = self._runner, self._mask.sequence, []
        for rows in dict.fromkeys([(row,), (row,) * self._samples]):  # the batch size may be fixed
            every = [own, *self._candidates]
            arguments, tensors = one_sample(
                runner.arguments, self._inputs, every, rows, self._samples
            )
            try:
                runner.check(arguments)
            except TrialError as refusal:
                refusals.append(refusal)
                continue
            for chosen in subsets(self._candidates):
                if any(x.input.is_data for x in chosen):
                    sample = _Sample(row, arguments, tensors, [own, *chosen])
                    try:
                        runner.check(sample.cut(start, stop))
                        return sample, None
                    except TrialError as refusal:
                        refusals.append(refusal)
            first = next(x for x in self._candidates if x.input.is_data)
            return _Sample(row, arguments, tensors, [own, first]), refusals[-1]
        raise TrialError(f"on sample {row} alone, {refusals[-1]}")

    def _leak(self, sample: _Sample, start: int, stop: int, can_cut: bool) -> _Leak | None:
        sample = self._without_first_label(sample, start)
        count = counted(self._length - stop + start, "padded position")
        side = "" if start and stop < self._length else " on the left" if start else " on the right"
        subject = f"Sample {sample.row} was run with {count}{side}, by `{self._mask.name}`"
        part = sample.cut(start, stop) if can_cut else sample.arguments
        alignment = Alignment(self._length, start, stop, can_cut)
        for whole, how in self._variants(sample, start, stop, can_cut):
            pair = self._pair(whole, part, alignment)
            if (mismatch := pair.mismatch()) is not None:
                return _Leak(pair, mismatch, f"{subject}, {how}: {mismatch.text}.")
        return None

    def _pair(self, whole: Arguments, part: Arguments, alignment: Alignment) -> Pair:
        return Pair(self._runner, SUBJECT, one_call(whole), one_call(part), alignment, self._cache)

    def _variants(
        self, sample: _Sample, start: int, stop: int, can_cut: bool
    ) -> Iterator[tuple[Arguments, str]]:
        if can_cut:
            yield sample.arguments, "and without"
        changed = {}
        for sequence in filter(self._takes_any_content, sample.sequences):
            tensor, (axis,) = sample.tensors[sequence.input], sequence.axes
            outside = self._outside(sequence, tensor, start, stop).flatten().cpu()
            changed[sequence.input] = perturbed_tensor(tensor, axis, outside)
        if changed:
            yield sample.with_tensors(changed).arguments, "and with other values there"
        elif not can_cut:
            raise TrialError("the model takes no other length, and knows the padding by its id")

    def _takes_any_content(self, sequence: SequenceInput) -> bool:
        """Not labels or weights, nor ids among which the model looks for the padding's."""
        given = sequence.input
        if not given.is_data or len(sequence.axes) > 1:
            return False
        if given.tensor.is_floating_point():
            return given.tensor.ndim > 2 or sequence is self._candidates[0]
        return _padding_ids(self._runner.record, given.path) == {None}

    def _filler(self, sequence: SequenceInput) -> float | None:
        """What the model is sure to take for padding in this input, if anything."""
        if self._takes_any_content(sequence):
            return 0
        ids = _padding_ids(self._runner.record, sequence.input.path)
        return ids.pop() if ids is not None and len(ids) == 1 else None

    def _without_first_label(self, sample: _Sample, start: int) -> _Sample:
        """After padding on the left, the first label is predicted at a padded position."""
        changed = {}
        for sequence in sample.sequences if start else ():
            labels, axis = sample.tensors[sequence.input], sequence.axes[0]
            before = labels.narrow(axis, start - 1, 1)
            if sequence.input.is_data and not labels.is_floating_point() and (before < 0).all():
                changed[sequence.input] = labels.slice_scatter(before, axis, start, start + 1)
        return sample.with_tensors(changed)

    def _outside(
        self, sequence: SequenceInput, tensor: torch.Tensor, start: int, stop: int
    ) -> torch.Tensor:
        """True at the padding, in a shape that broadcasts against the tensor."""
        positions = torch.arange(self._length, device=tensor.device)
        shape = [-1 if x == sequence.axes[-1] else 1 for x in range(tensor.ndim)]
        return ((positions < start) | (positions >= stop)).view(shape)

    def _skip_amount(self, refusal: TrialError) -> None:
        text = f"The probe for {SUBJECT} could not change the amount of padding: {refusal}."
        self._runner.record.add_gap(Gap("skipped", text))


def _padding_ids(record: Record, path: str) -> set[int | None] | None:
    """The `padding_idx` of each embedding that reads an input. None if anything else reads it."""
    found: set[int | None] = set()
    copies: set[Value] = set()
    for step in record.steps:
        holds = [x in copies or (x.step is None and x.name == path) for x in step.operands]
        if not any(holds) or step.op.endswith("_like") or step.op.startswith("new_"):
            continue
        if step.op == "embedding":
            found.add(step.argument(2, "padding_idx"))
        elif step.op in PRESERVING and holds[0]:
            copies.update(step.outputs)
        else:
            return None
    return found


def _hint(found: Divergence, pair: Pair) -> str:
    step, is_left = found.step, pair.alignment.start > 0
    if step is None:
        return ""
    if found.is_of_positions and is_left:
        names = filter(POSITIONS.fullmatch, parameters_of(pair.runner.model))
        name = next((x for x in names if "cache" not in x), "")  # a cache's are the whole batch's
        how = f"Pass `{name}`" if name else "Use positions"
        return (
            f"Padding on the left shifts the positions. {how} that count from each sample's "
            "first token, as `(mask.cumsum(-1) - 1).clamp(min=0)` does, or pad on the right."
        )
    if step.op in ATTENTION:
        return (
            "The padding gets attention. Check that the mask reaches this step, on the axis of "
            "the keys, and in the sense that it expects."
        )
    if step.op in RECURRENT:
        return "It runs over the padding too. Pack the batch with `pack_padded_sequence`."
    if step.op in REDUCTIONS:
        return "It takes in the padded positions. Reduce over those that the mask keeps."
    if step.op == "getitem" and not found.is_of_positions:
        return "It may pick a padded position. Take each sample's own from the mask."
    if step.op.startswith("conv"):
        return "Its window reaches into the padding. Set that to zero just before it."
    return ""
