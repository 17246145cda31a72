"""Looking rows up in a table."""

from dataclasses import replace

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Values
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import (
    INDEX_RANGE,
    first_outside,
    has_rank,
    indices_within,
    is_floating,
    same_dtype,
)
from tensorscope.checks.rules.fitting import expands_to
from tensorscope.checks.rules.indices import index_dtype

BAG_OFFSETS = define(
    "embedding-bag-offsets", "A flat input, and no other, needs offsets that cut it into bags."
)
BAG_MODE = define("embedding-bag-mode", "The mode must be known, and suit the other arguments.")

_TABLE_LAYOUT = "(num_embeddings, embedding_dim)"


@rule("embedding")
def embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Violations:
    yield from [*has_rank(weight, 2, layout=_TABLE_LAYOUT), *index_dtype(input)] or _rows_exist(
        input, weight
    )
    if padding_idx and weight.ndim:
        yield from _padding_row_exists(weight, padding_idx)


@rule("embedding_bag")
def embedding_bag(
    input: Operand,
    weight: Operand,
    offsets: Operand | None = None,
    *positional: object,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Violations:
    if _is_table_first(input, weight):
        input, weight = weight, input
    yield from is_floating(weight)
    wrong = [*has_rank(weight, 2, layout=_TABLE_LAYOUT), *has_rank(input, 1, 2)]
    if offsets is None or input.dtype.is_floating_point:  # else it is promoted with the offsets
        wrong += index_dtype(input)
    yield from wrong
    if not wrong:
        yield from _bags(input, offsets, include_last_offset)
        if offsets is None or offsets.numel > include_last_offset:
            yield from _rows_exist(input, weight)
        if padding_idx is not None:
            yield from _padding_row_exists(weight, padding_idx)
    if positional:
        return  # the functional and the aten op order these differently
    yield from _bag_mode(mode, per_sample_weights, sparse or scale_grad_by_freq)
    if per_sample_weights is not None:
        yield from expands_to(per_sample_weights, input.shape, str(input), exactly=True)
        yield from same_dtype(weight, per_sample_weights)


def _is_table_first(first: Operand, second: Operand) -> bool:
    """The aten ops take (weight, indices), where the functionals take (input, weight)."""
    integers = torch.int64, torch.int32
    return second.dtype in integers and (first.dtype not in integers or second.ndim != 2)


def _rows_exist(input: Operand, weight: Operand) -> Violations:
    for found in indices_within(input, weight.shape[0], f"rows in {weight}"):
        yield replace(found, hint=_index_hint(input.elements, weight.shape[0]))


def _index_hint(indices: torch.Tensor, rows: int) -> str:
    """A larger table would take any wrong id in silence, so the ids are doubted first."""
    lowest, highest = map(int, indices.aminmax())
    if lowest == -100:
        return "-100 marks labels for a loss to ignore; replace it before the lookup."
    if lowest < 0:
        return "An embedding does not count negative indices from the end."
    length = indices.shape[-1] if indices.ndim else 1
    if length > 3 and (indices.diff() == 1).all(-1).any():
        return (
            f"These are {length} positions in a row. If they are a sequence's, "
            "truncate it or split it to fit the table."
        )
    hint = "Check that the indices are numbered as this table's rows are"
    if highest == rows and lowest > 0:
        return f"{hint}: they may count from 1, or come from a vocabulary that has grown."
    return f"{hint}: they may come from another tokenizer or vocabulary, or be no ids at all."


def _padding_row_exists(weight: Operand, padding_idx: int) -> Violations:
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        yield INDEX_RANGE(
            f"{weight.is_shape}, so `padding_idx` must be "
            f"from {-rows} to {rows - 1}; got {padding_idx}."
        )


def _bags(input: Operand, offsets: Operand | None, include_last_offset: bool) -> Violations:
    if offsets is None:
        if input.ndim == 1:
            yield BAG_OFFSETS(f"{input.is_shape}, a flat list of indices, but `offsets` is None.")
        elif not input.shape[1]:
            yield BAG_OFFSETS(f"{input.is_shape}, so its bags are empty; that needs `offsets`.")
    elif input.ndim == 2:
        yield BAG_OFFSETS(f"{input.is_shape}, with a bag in each row, so {offsets} must be None.")
    elif offsets.ndim != 1:
        yield from has_rank(offsets, 1)
    elif offsets.dtype.is_floating_point:
        yield from index_dtype(offsets)
    elif not offsets.numel:
        if include_last_offset:
            yield BAG_OFFSETS(f"{offsets} is empty, but `include_last_offset` is set.")
    elif offsets.device.type != "meta":
        if start := int(offsets.elements[0]):
            yield BAG_OFFSETS(f"{offsets} starts at {start}; expected 0.")
        if found := first_outside(offsets, 0, input.numel):
            yield BAG_OFFSETS(
                f"{found}, but {input.is_shape}, so an offset must be from 0 to {input.numel}.",
                Values(offsets, 0, input.numel),
            )


def _bag_mode(mode: str, weights: Operand | None, special_gradient: bool) -> Violations:
    if mode not in ("sum", "mean", "max"):
        yield BAG_MODE(f"`mode` is {mode!r}; expected 'sum', 'mean' or 'max'.")
    elif weights is not None and mode != "sum":
        yield BAG_MODE(f"`mode` is {mode!r}, but {weights} works only with 'sum'.")
    if mode == "max" and special_gradient:
        yield BAG_MODE("`mode` is 'max', which takes neither `sparse` nor `scale_grad_by_freq`.")
