"""One attention's weights and tokens, by a replay of the run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.errors import UsageError
from tensorscope.inspection.attention_steps import AttentionStep, Side, attention_steps
from tensorscope.inspection.attention_weights import REBUILDERS
from tensorscope.inspection.boxes import Indices, whole
from tensorscope.inspection.reading import replay_reading
from tensorscope.inspection.tensor_tokens import Spell, labels
from tensorscope.inspection.tokens import NONE, TokenPaths, Tokens
from tensorscope.replay.replayer import Replayer


@dataclass(frozen=True)
class AttentionMaps:
    """What one call of an attention gave.

    Attributes:
        calls: How many times it ran.
        weights: As (batch, heads, queries, keys).
        queries: A label for each position of each sample: its token, or else its number.
        is_rebuilt: Whether the model never had these weights as a tensor.
    """

    name: str
    step: int
    calls: int
    weights: torch.Tensor
    queries: list[list[str]]
    keys: list[list[str]]
    is_rebuilt: bool


def attention_maps(replayer: Replayer, found: AttentionStep, spell: Spell) -> AttentionMaps:
    """`spell` gives the texts of token ids."""
    step, paths = found.step, TokenPaths(replayer.record)
    readers = paths.readers([found.queries.value, found.keys.value])
    if step.op in REBUILDERS:
        _require_dense(found)
        readers[step.index] = REBUILDERS[step.op]
    outputs, read = replay_reading(replayer, step, readers)
    weights, tokens = read.get(step.index, outputs[0]), Tokens(paths, read)
    if found.queries.value not in step.operands and step.op == "scaled_dot_product_attention":
        weights = weights.reshape(*shape_of(found.queries.value)[:-1], -1)
    leading, (rows, columns) = weights.shape[:-2] or (1,), weights.shape[-2:]
    heads = _heads_by_sample(tokens, found.queries, leading)
    weights = weights.flatten(0, -3) if weights.ndim > 2 else weights[None]
    if not np.array_equal(heads.ravel(), np.arange(heads.size)):
        weights = weights[heads.ravel().tolist()]
    weights = weights.unflatten(0, heads.shape).to(torch.promote_types(weights.dtype, torch.float))
    ends = np.stack(np.unravel_index(heads[:, [0, -1]].ravel(), leading), -1)
    queries = _labels(_ids(tokens, found.queries, ends), rows, spell)
    keys = _labels(_ids(tokens, found.keys, ends), columns, spell)
    calls = sum(x.name == found.name for x in attention_steps(replayer.record))
    return AttentionMaps(
        found.name, step.index, calls, weights, queries, keys, step.op in REBUILDERS
    )


def _require_dense(found: AttentionStep) -> None:
    if found.step.op == "scaled_dot_product_attention" and found.queries.value.shape is None:
        raise UsageError(f"{found.name!r} ran on nested tensors. Pad them to see its weights.")


def _heads_by_sample(tokens: Tokens, queries: Side, leading: Sequence[int]) -> Indices:
    """The numbers of the maps, as (batch, heads). A model may merge the two, in either order."""
    numbers = np.arange(np.prod(leading, dtype=int)).reshape(leading[0], -1)
    if queries.sample_axis is not None or not queries.value.numel:
        return numbers
    points = np.stack(np.unravel_index(numbers.ravel(), leading), -1)
    last = shape_of(queries.value)[queries.axis] - 1
    places = tokens.places(queries.value, _boxes(queries, points), queries.axis, [last])
    if NONE in places:
        return numbers
    places = places.reshape(numbers.shape)
    if len(leading) > 1:
        has_heads_first = (places == places[0]).all() and (places != places[0, 0]).any()
        return numbers.T if has_heads_first else numbers
    groups = [numbers[places == x] for x in dict.fromkeys(places.ravel().tolist())]
    return np.stack(groups) if len(set(map(len, groups))) == 1 else numbers


def _boxes(side: Side, leading: Indices) -> Indices:
    """From indices into the weights' leading axes, to boxes in the queries or the keys."""
    shape = shape_of(side.value)
    boxes = whole(shape, len(leading))
    if side.sample_axis is not None:
        boxes[..., side.sample_axis] = leading[..., 0]
    elif count := len(shape) - 2:  # they may be broadcast, and heads may share their keys
        boxes[..., :count] = np.minimum(leading[..., -count:], boxes[1, :, :count])
    return boxes


def _ids(tokens: Tokens, side: Side, ends: Indices) -> list[list[int]]:
    """`ends` has the first and the last head of each sample, which must agree."""
    if not side.value.numel or not side.value.shape:
        return [[]] * (len(ends) // 2)
    positions = range(shape_of(side.value)[side.axis])
    places = tokens.places(side.value, _boxes(side, ends), side.axis, positions, side.barred)
    first, last = places[::2], places[1::2]
    ids: list[list[int]] = tokens.ids(np.where(first == last, first, NONE)).tolist()
    return ids


def _labels(ids: list[list[int]], length: int, spell: Spell) -> list[list[str]]:
    """A packed batch may have fewer positions than it was given, and a learned key adds one."""
    return [labels((row + [NONE] * length)[:length], range(length), spell) for row in ids]
