"""Finds the padding masks among a call's inputs, and reads where each sample's positions are."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tensorscope.checks.operands import widened
from tensorscope.checks.probing.named_inputs import Input, SequenceInput, as_sequence
from tensorscope.checks.probing.perturbing import is_mask_like
from tensorscope.record.masks import may_be_mask

_MARKS_TOKENS = re.compile(r"attention_mask$|valid|keep")
_MARKS_PADDING = re.compile(r"key_padding_mask$|^is_pad")
_MAY_BE_A_MASK = re.compile(r"mask|(^|_)pad|valid|keep|^(m|am|kpm|args)$")
_OF_PADDING = re.compile(r"att|pad|valid|len|^(am|kpm)$")
_OF_ANOTHER_KIND = re.compile(
    "loss|label|action|head|causal|drop|masked|global|special|mlm|pixel|image|span|prompt"
    "|completion|response|observed|future|look"
)


@dataclass(frozen=True)
class PaddingMask:
    """One reading of a mask.

    Attributes:
        real: (samples, positions), true where there is no padding.
        padding_value: What the mask holds at the padding.
        has_filler: Whether the data holds one and the same thing at all of the padding.
    """

    sequence: SequenceInput
    real: torch.Tensor
    padding_value: float
    has_filler: bool

    @property
    def name(self) -> str:
        return self.sequence.input.path

    @property
    def is_named_as_padding(self) -> bool:
        return _OF_PADDING.search(self.sequence.input.name) is not None

    def span(self, row: int) -> tuple[int, int]:
        """From a sample's first real position to just past its last; (0, 0) if it has none."""
        where = self.real[row].nonzero().flatten().tolist()
        return (where[0], where[-1] + 1) if where else (0, 0)


def padding_masks(inputs: Sequence[Input], batch_axis: int) -> Iterator[list[PaddingMask]]:
    """For each mask, its possible readings: two if nothing tells which value marks the padding."""
    for given in inputs:
        is_named = _MAY_BE_A_MASK.search(given.name) and not _OF_ANOTHER_KIND.search(given.name)
        is_candidate = is_named and len(inputs) > 1 and is_mask_like(given.tensor)
        if is_candidate and (readings := _readings(given, inputs, batch_axis)):
            yield readings


def _readings(given: Input, inputs: Sequence[Input], batch_axis: int) -> list[PaddingMask]:
    is_conventional = bool(re.search("attention_mask$|padding_mask$", given.name))
    if (found := _by_position(given, inputs, batch_axis)) is None:
        return []
    sequence, values = found
    marked, (samples, length) = values != 0, values.shape
    if not (is_conventional or _is_padding_like(marked)):
        return []
    others = [as_sequence(x, samples, length, batch_axis) for x in inputs if x is not given]
    data = [x for x in others if x is not None and len(x.axes) == 1 and x.input.is_data]
    if not (data or is_conventional):
        return []
    filled = [x for x in (True, False) if data and _is_filler(data[0], marked != x)]
    if given.tensor.is_floating_point() and may_be_mask(values).any():
        return [PaddingMask(sequence, ~marked, values.min().item(), False in filled)]
    senses = _senses(given, marked, filled)
    if given.name == "args" and not (len(senses) == 1 and marked.any() and not marked.all()):
        return []  # with no name, only the values can vouch for it
    unmarked = -torch.inf if given.tensor.is_floating_point() and not marked.any() else 1
    return [PaddingMask(sequence, marked == x, 0 if x else unmarked, x in filled) for x in senses]


def _by_position(
    given: Input, inputs: Sequence[Input], batch_axis: int
) -> tuple[SequenceInput, torch.Tensor] | None:
    """The mask as (samples, positions). That of all pairs has this on its diagonal."""
    mask = widened(given.tensor.detach().cpu())
    first = next(x.tensor for x in inputs if x is not given)
    if mask.ndim > 2 and mask.shape[-1] == mask.shape[-2] > 1:
        diagonal = mask.diagonal(0, -2, -1).reshape(len(mask), -1, mask.shape[-1])[:, 0]
        is_padded = (diagonal != diagonal[0, 0]).any()
        return (
            (SequenceInput(given, (mask.ndim - 2, mask.ndim - 1)), diagonal) if is_padded else None
        )
    if mask.ndim == 1:
        is_single = first.ndim and len(first) == len(mask) and "padding" in given.name
        return (SequenceInput(given, (0,)), mask[None]) if is_single else None
    axes = [x for x in range(1, mask.ndim) if mask.shape[x] > 1]
    if len(axes) != 1:
        return None
    values = mask.reshape(len(mask), -1)
    is_square = values.shape[0] == values.shape[1]
    if batch_axis == 1 and not is_square and first.shape[:2] == values.shape:
        return SequenceInput(given, (0,)), values.T
    if is_square and not re.search("attention_mask$|pad", given.name):
        triangle = torch.ones_like(values, dtype=torch.bool).tril()
        if (values != 0).equal(triangle) or (values == 0).equal(triangle):
            return None  # a causal mask
    return SequenceInput(given, (axes[0],)), values


def _is_padding_like(marked: torch.Tensor) -> bool:
    """Whether every sample has one value at its start and the other at its end, or just one."""
    return bool(((marked[:, 1:] != marked[:, :-1]).sum(1) <= 1).all())


def _senses(given: Input, marked: torch.Tensor, filled: list[bool]) -> list[bool]:
    """Whether a nonzero may mean a real position, and whether a zero may. The likelier first.

    `filled` has those senses under which the data holds a filler at the padding.
    """
    if marked.all() or not marked.any():
        return [bool(marked.all())]
    named = [True] * bool(_MARKS_TOKENS.search(given.name))
    named += [False] * bool(_MARKS_PADDING.search(given.name))
    whole = [x for x in (True, False) if (marked == x).all(1).any()]  # the longest has no padding
    if len(filled) == 1 and whole != [not filled[0]]:
        return filled
    if len(whole) == 1:
        return list(dict.fromkeys(whole + named))
    at_start = bool(marked[:, 0].float().mean() >= 0.5)
    return named[:1] or [at_start, not at_start]


def _is_filler(data: SequenceInput, where: torch.Tensor) -> bool:
    """Whether the data holds one and the same thing at two or more such positions."""
    values = widened(data.input.tensor.detach().cpu()).movedim(
        data.axes[0], 1 % data.input.tensor.ndim
    )
    if values.shape[:2] != where.shape or where.sum() < 2:
        return False
    return bool((values[where] == values[where][0]).all())
