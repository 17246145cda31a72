"""Finds the steps of a run that compute attention, fused or written out."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorscope.checks.lineage.axes import axis_sources
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.errors import UsageError
from tensorscope.hooks.patterns import Pattern, near_names
from tensorscope.inspection.boxes import PRODUCTS
from tensorscope.inspection.tokens import Edge, before_packing
from tensorscope.record.notation import counted, listed
from tensorscope.record.op_traits import (
    CASTS,
    DROPOUTS,
    ELEMENTWISE,
    PERMUTATIONS,
    PRESERVING,
    REARRANGING,
    RESHAPES,
)
from tensorscope.record.steps import Record, Step, Value

_LAYER = "_transformer_encoder_layer_fwd"
# The axes of positions and of samples in the arguments of each.
_FUSED = {
    "scaled_dot_product_attention": (-2, None),
    "multi_head_attention_forward": (0, 1),
    "_native_multi_head_attention": (1, 0),
}
_ON_THE_WAY = PRESERVING | DROPOUTS | {"mul", "where", "nan_to_num"}
_BEFORE_SOFTMAX = PRESERVING | ELEMENTWISE | REARRANGING
_REFORMING = REARRANGING | CASTS
_REACH = 24  # steps from a softmax to the product with the values


class Side(NamedTuple):
    """A value with the queries or the keys along `axis`. With no `sample_axis`, all but its last
    two axes are those of the weights. `barred` is the way that leads to the other side."""

    value: Value
    axis: int
    sample_axis: int | None = None
    barred: Edge | None = None


class AttentionStep(NamedTuple):
    """A fused attention, or the softmax of one that is written out."""

    step: Step
    name: str
    queries: Side
    keys: Side


def select_attention(record: Record, pattern: str, call: int) -> AttentionStep:
    """The attention in the module that fits."""
    found = list(attention_steps(record))
    if not found:
        raise UsageError(
            "No attention ran: no `scaled_dot_product_attention`, no `nn.MultiheadAttention`, and "
            "no softmax whose result weights a matrix product."
        )
    names = list(dict.fromkeys(x.name for x in found))
    modules = {x.path: None for x in record.calls} | dict.fromkeys(names)
    glob = Pattern(pattern, modules)
    matching = [name for name in names if any(map(glob.fits, _with_ancestors(name)))]
    if not matching and not any(map(glob.fits, modules)):
        raise UsageError(f"No module that ran matches {pattern!r}.{near_names(glob, [*modules])}")
    if not matching:
        raise UsageError(f"{pattern!r} has no attention. It is in {listed(map(repr, names))}.")
    if len(matching) > 1:
        raise UsageError(
            f"{pattern!r} has the attention of {len(matching)} modules. Choose one of "
            f"{listed(map(repr, matching), 'or')}."
        )
    calls = [x for x in found if x.name == matching[0]]
    if isinstance(call, bool) or call not in range(-len(calls), len(calls)):
        raise UsageError(
            f"There is no call {call!r}: that attention ran {counted(len(calls), 'time')}, from 0."
        )
    return calls[int(call)]


def attention_steps(record: Record) -> Iterator[AttentionStep]:
    return filter(None, (attention_at(step, record) for step in record.steps))


def attention_at(step: Step, record: Record) -> AttentionStep | None:
    """The attention that this step computes, if any."""
    if step.failed or not step.outputs:
        return None
    if step.op == _LAYER:  # its submodules were never called
        source = Side(before_packing(step.operands[0], record), 1, 0)
        return AttentionStep(step, f"{step.module}.self_attn".lstrip("."), source, source)
    if step.op in _FUSED:
        axis, samples = _FUSED[step.op]
        queries, keys = _unpacked(step.argument(0, "query"), step, record), step.argument(1, "key")
        if len(shape_of(queries)) == 2:  # one sample, with no axis for it
            samples = None
        return AttentionStep(step, _owner(step), *(Side(x, axis, samples) for x in (queries, keys)))
    if step.op in ("softmax", "_softmax", "_safe_softmax") and _weights_values(step, record):
        return AttentionStep(step, _owner(step), *(_side(step, x, record) for x in (-2, -1)))
    return None


def _side(softmax: Step, axis: int, record: Record) -> Side:
    """One query and one key cannot be told apart by their positions, only by their product."""
    weights, value, own = softmax.outputs[0], softmax.operands[0], axis
    if shape_of(weights)[-2:] != (1, 1):
        return Side(weights, axis)
    while (step := record.producer(value)) is not None and len(shape_of(value)) >= -own:
        along = axis_sources(step, value, own % len(shape_of(value)))
        if step.op in PRODUCTS:
            others = set(step.operands[-2:]) - {x for x, _ in along}
            if len(others) == 1 and not any(_is_stored(x, record) for x in step.operands[-2:]):
                return Side(weights, axis, barred=(value, others.pop()))
        if step.op not in _BEFORE_SOFTMAX or not step.operands:
            break
        value = step.operands[0]
        if step.op in PERMUTATIONS and along:
            own = along[0][1] - len(shape_of(value))
    return Side(weights, axis, barred=(weights, softmax.operands[0]))


def _unpacked(queries: Value, step: Step, record: Record) -> Value:
    """For one new token, transformers lays the heads that share their keys along the positions,
    and reshapes the result back."""
    maker = record.producer(queries)
    if maker is None or maker.op not in RESHAPES:
        return queries
    source, after = maker.operands[0], record.steps[step.index + 1 : step.index + 2]
    is_undone = any(
        x.op in RESHAPES and x.outputs and _heads(x.outputs[0]) == _heads(source) for x in after
    )
    return source if is_undone and _heads(source)[2:] == (1,) else queries


def _heads(value: Value) -> tuple[int, ...]:
    return shape_of(value)[:-1]


def _weights_values(softmax: Step, record: Record) -> bool:
    """A router's or a classifier's softmax meets no product with other activations."""
    rank = len(shape_of(softmax.outputs[0]))
    if rank < 2 or softmax.argument(1, "dim") not in (-1, rank - 1):
        return False
    carriers = set(softmax.outputs)
    for step in record.steps[softmax.index + 1 : softmax.index + _REACH]:
        if carriers.isdisjoint(step.operands):
            continue
        if step.op in PRODUCTS:
            return not any(_is_stored(x, record) for x in step.operands[-2:])
        if step.op in _ON_THE_WAY:
            carriers.update(step.outputs)
    return False


def _is_stored(value: Value, record: Record) -> bool:
    """Whether it is a parameter or a buffer, perhaps transposed or cast."""
    while (step := record.producer(value)) and step.op in _REFORMING and step.operands:
        value = step.operands[0]
    return value.origin in ("parameter", "buffer")


def _owner(step: Step) -> str:
    """An `nn.Softmax` belongs to the module that calls it."""
    call = step.call
    is_softmax_layer = call is not None and call.builtin and call.kind == "Softmax"
    return call.parent.path if call and call.parent and is_softmax_layer else step.module


def _with_ancestors(name: str) -> Iterator[str]:
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name
