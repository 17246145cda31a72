"""Finds the steps of a run that compute attention, fused or written out."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.errors import UsageError
from tensorscope.hooks.patterns import Pattern, near_names
from tensorscope.record.notation import counted, listed
from tensorscope.record.op_traits import DROPOUTS, PRESERVING
from tensorscope.record.steps import Record, Step, Value

_LAYER = "_transformer_encoder_layer_fwd"
# The axis of positions in the arguments of each.
_FUSED = {
    "scaled_dot_product_attention": -2,
    "multi_head_attention_forward": 0,
    "_native_multi_head_attention": 1,
    _LAYER: 1,
}
_PRODUCTS = {"matmul", "bmm", "mm", "einsum", "baddbmm"}
_ON_THE_WAY = PRESERVING | DROPOUTS | {"mul", "where", "nan_to_num"}
_REACH = 24  # steps from a softmax to the product with the values


class AttentionStep(NamedTuple):
    """`queries` and `keys` are each a value, and its axis of positions."""

    step: Step
    name: str
    queries: tuple[Value, int]
    keys: tuple[Value, int]


def select_attention(record: Record, pattern: str, call: int) -> tuple[AttentionStep, int]:
    """The attention in the module that fits, and how many times it ran."""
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
    return calls[int(call)], len(calls)


def attention_steps(record: Record) -> Iterator[AttentionStep]:
    for step in record.steps:
        if step.failed or not step.outputs:
            continue
        if step.op == _LAYER:  # its submodules were never called
            source = step.operands[0], 1
            yield AttentionStep(step, f"{step.module}.self_attn".lstrip("."), source, source)
        elif (axis := _FUSED.get(step.op)) is not None:
            queries, keys = step.argument(0, "query"), step.argument(1, "key")
            yield AttentionStep(step, _owner(step), (queries, axis), (keys, axis))
        elif step.op in ("softmax", "_softmax", "_safe_softmax") and _weights_values(step, record):
            yield AttentionStep(step, _owner(step), (step.outputs[0], -2), (step.outputs[0], -1))


def _weights_values(softmax: Step, record: Record) -> bool:
    """A router's or a classifier's softmax meets no product with other activations."""
    rank = len(shape_of(softmax.outputs[0]))
    if rank < 2 or softmax.argument(1, "dim") not in (-1, rank - 1):
        return False
    carriers = set(softmax.outputs)
    for step in record.steps[softmax.index + 1 : softmax.index + _REACH]:
        if carriers.isdisjoint(step.operands):
            continue
        if step.op in _PRODUCTS:
            return all(x.origin != "parameter" for x in step.operands)
        if step.op in _ON_THE_WAY:
            carriers.update(step.outputs)
    return False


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
