"""One attention's weights and tokens, by a replay of the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tensorscope.errors import UsageError
from tensorscope.inspection.attention_steps import AttentionStep, select_attention
from tensorscope.inspection.attention_weights import REBUILDERS
from tensorscope.inspection.token_axes import TokenAxes, TokenSpan
from tensorscope.inspection.token_ids import id_readers, replay_reading
from tensorscope.replay.replayer import Replayer

Spell = Callable[[Sequence[int]], list[str]]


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


def attention_maps(replayer: Replayer, pattern: str, call: int, spell: Spell) -> AttentionMaps:
    """`spell` gives the texts of token ids."""
    found, calls = select_attention(replayer.record, pattern, call)
    step, axes = found.step, TokenAxes(replayer.record)
    query_spans, key_spans = axes.spans(*found.queries), axes.spans(*found.keys)
    readers = id_readers(query_spans + key_spans)
    if step.op in REBUILDERS:
        _require_dense(found)
        readers[step.index] = REBUILDERS[step.op]
    outputs, read = replay_reading(replayer, step, readers)
    weights = read.get(step.index, outputs[0])
    query_ids, key_ids = (_joined(x, read) for x in (query_spans, key_spans))
    if order := _sample_order(axes, found, len(query_ids)):
        query_ids, key_ids = ([x[n] for n in order if n < len(x)] for x in (query_ids, key_ids))
    weights = _with_heads(weights, len(query_ids))
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    samples, _, rows, columns = weights.shape
    labels = _labels(query_ids, samples, rows, spell), _labels(key_ids, samples, columns, spell)
    return AttentionMaps(found.name, step.index, calls, weights, *labels, step.op in REBUILDERS)


def _require_dense(found: AttentionStep) -> None:
    if found.step.op == "scaled_dot_product_attention" and found.queries[0].shape is None:
        raise UsageError(f"{found.name!r} ran on nested tensors. Pad them to see its weights.")


def _joined(spans: Sequence[TokenSpan], ids: Mapping[int, torch.Tensor]) -> list[list[int]]:
    """A row for each sample. None if the spans disagree on how many there are."""
    parts = []
    for step, axis, positions in spans:
        rows = ids[step.index].movedim(axis, -1)
        parts.append(rows.reshape(-1, rows.shape[-1])[:, list(positions)])
    return torch.cat(parts, 1).tolist() if len({len(x) for x in parts}) == 1 else []


def _sample_order(axes: TokenAxes, found: AttentionStep, rows: int) -> list[int]:
    """Which row of ids each sample has, if the model has cut or reordered its batch."""
    value, positions = found.queries
    spans = axes.spans(value, 1 if positions == 0 else 0) if rows > 1 else []
    return [n for span in spans for n in span.positions]


def _with_heads(weights: torch.Tensor, samples: int) -> torch.Tensor:
    """For `bmm`, a model merges the heads into the batch."""
    if weights.ndim > 3:
        return weights.flatten(1, -3)
    weights = weights.reshape(-1, *weights.shape[-2:])
    if not samples or len(weights) % samples:
        samples = len(weights)
    return torch.unflatten(weights, 0, (samples, -1))


def _labels(ids: list[list[int]], samples: int, length: int, spell: Spell) -> list[list[str]]:
    if len(ids) == samples and all(len(row) == length for row in ids):
        return [spell(row) for row in ids]
    return [list(map(str, range(length))) for _ in range(samples)]
