"""Follows positions that ran past a table to the KV cache whose length they started from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from tensorscope.checks.crashes.variables import innermost
from tensorscope.checks.lineage.axes import subscript
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.operands import Suspect, Values
from tensorscope.record.findings import Cause
from tensorscope.record.notation import counted
from tensorscope.record.op_traits import CONCATENATIONS
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.nesting import tensors_in
from tensorscope.tracing.dataflow import Dataflow

_CACHE_NAME = re.compile("cache|past|kv|memory|mems", re.IGNORECASE)
_COUNTING = {"arange", "add", "add_", "sub", "cumsum", "tensor", "full"}
_FED_TWICE = (
    "With a cache, pass only the tokens that it does not hold yet. "
    "To start again, use a new cache: a call adds to the one that it is given."
)
_OUTGROWN = "The sequence has outgrown the model's positions: stop sooner, or shorten the prompt."


def through_cache(
    cause: Cause, suspects: Sequence[Suspect], error: BaseException, record: Record, flow: Dataflow
) -> Cause:
    """The cause, taken further if its step counted positions from the length of a live cache."""
    if cause.step is None or not (span := _positions(record.steps[cause.step], suspects)):
        return cause
    caches = (x for x in _caches(error, record, flow) if span.start in shape_of(x)[1:-1])
    cache = next((x for x in caches if x.step is None or x.step < cause.step), None)
    if cache is None:
        return cause
    step = record.producer(cache)
    source = f"in {outside_phrase(cache)}" if step is None else f"from {step_phrase(step)}"
    return Cause(
        f"The positions start at {span.start}, the length of the cache {source}. "
        f"This call adds {len(span):,} more.",
        cache.step,
        cache.origin,
        (link(step, cache, f"The cache held {counted(span.start, 'position')}"), *cause.chain),
        _FED_TWICE if len(span) > 1 else _OUTGROWN,
    )


def _positions(step: Step, suspects: Sequence[Suspect]) -> range | None:
    """Those that a slice of the table asked for, or that the longest row of indices ends with."""
    if step.op == "getitem":
        cuts = [x[1] for x in subscript(step) or () if x and x[1].start]
        if len(cuts) == 1 and isinstance(cuts[0].start, int) and isinstance(cuts[0].stop, int):
            return range(cuts[0].start, cuts[0].stop)
    indices = next((x.operand for x in suspects if isinstance(x, Values)), None)
    if indices is None or step.op not in _COUNTING or indices.dtype.is_floating_point:
        return None
    stop = int(indices.elements.max()) + 1
    return range(stop - (indices.shape or (1,))[-1], stop)


def _caches(error: BaseException, record: Record, flow: Dataflow) -> Iterator[Value]:
    """What may be a cache: it is named as one, or was grown as one is. Then what it grew from."""
    live = [value for _, value in flow.live()]
    held = [x for x in live if x.origin in ("input", "buffer") and _CACHE_NAME.search(x.name)]
    held += _named_in_frames(error, flow)
    held += [x for x in reversed(live) if _grown_from(x, record) and len(shape_of(x)) == 4]
    held += [earlier for x in held if (earlier := _grown_from(x, record))]
    return (x for x in held if x.can_be_nan and x.origin != "parameter")


def _named_in_frames(error: BaseException, flow: Dataflow) -> Iterator[Value]:
    """Those in a variable, or in an attribute of a running module or of one inside it."""
    frame = innermost(error)
    variables = [x.frame.f_locals for x in frame.outwards()] if frame else []
    roots = [x["self"] for x in variables if isinstance(x.get("self"), torch.nn.Module)]
    attributes = [vars(module) for root in roots[-1:] for module in root.modules()]
    for origin, namespaces in (("buffer", attributes), ("input", variables)):
        named = [item for x in namespaces for item in x.items() if _CACHE_NAME.search(item[0])]
        for name, holder in named:
            for path, tensor in tensors_in(holder, name):
                value = flow.read(tensor)
                is_known = value.name or value.step is not None
                yield value if is_known else replace(value, origin=origin, name=path)


def _grown_from(value: Value, record: Record) -> Value | None:
    step = record.producer(value)
    return step.operands[0] if step and step.op in CONCATENATIONS else None
