"""`is_causal` lines the first query up with the first key, which is wrong after a KV cache."""

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.axes import as_list
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.lineage.wording import link, step_phrase
from tensorscope.checks.located import finding
from tensorscope.checks.operands import Size
from tensorscope.checks.silent.producers import is_zero, named_operands
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import counted
from tensorscope.record.op_traits import CONCATENATIONS, PRESERVING, SCATTERS
from tensorscope.record.steps import Record, Step, Value

CAUSAL_MASK_MISALIGNED = define(
    "causal-mask-misaligned",
    "`is_causal` with fewer queries than keys hides the newest keys from every query.",
    "warning",
)

_WRITES = SCATTERS | {"copy_"}


def misaligned_causal_mask(step: Step, record: Record) -> Finding | None:
    """A finding if this attention step is causal, and its queries are the last of its keys."""
    query, key = step.argument(0, "query"), step.argument(1, "key")
    is_layer = step.op == "multi_head_attention_forward"
    if not step.argument(24 if is_layer else 5, "is_causal") or None in (query.shape, key.shape):
        return None
    axis = 0 if is_layer else -2
    queries, keys = shape_of(query)[axis], shape_of(key)[axis]
    if not 0 < queries < keys or (is_layer and not _drops_another_mask(step, queries, keys)):
        return None
    maker = _maker(key, record)
    if maker is not None and _leaves_the_end_unused(maker, record):
        return None
    operands = {x.value: x for x in named_operands(step)}
    seen = "the query sees only the first key"
    hint = "One query may see every key, so pass `is_causal=False` for it."
    if queries > 1:
        seen = f"no query sees the last {counted(keys - queries, 'key')}"
        hint = f"Pass a mask that ends at the last key, as `tril({keys - queries})` makes, instead."
    violation = CAUSAL_MASK_MISALIGNED(
        f"{operands[query]} has {counted(queries, 'position')} and {operands[key]} has {keys:,}. "
        f"`is_causal` starts its mask at the first key, so {seen}.",
        Size(operands[query], axis),
        Size(operands[key], axis),
        hint=hint,
    )
    if maker is None or maker.op not in CONCATENATIONS:
        return finding(violation)
    chain = (link(maker, maker.outputs[0], "Joined the keys"), link(step, key, "Masked them"))
    text = f"The keys were joined to earlier ones at {step_phrase(maker, step.index)}."
    return finding(violation, cause=Cause(text, maker.index, "", chain))


def _drops_another_mask(step: Step, queries: int, keys: int) -> bool:
    """`MultiheadAttention` may take `is_causal` at its word, and use it in place of the mask."""
    mask = step.kwargs.get("attn_mask")
    if step.kwargs.get("need_weights") or step.kwargs.get("key_padding_mask") is not None:
        return False
    if not isinstance(mask, Value) or mask.stats is None:
        return False
    hidden = queries * keys - queries * (queries + 1) // 2
    return mask.stats.inf * queries * keys != hidden * mask.numel


def _maker(key: Value, record: Record) -> Step | None:
    """The last step that did more than hand the keys on."""
    while (step := record.producer(key)) is not None:
        if step.op in _WRITES or step.op not in PRESERVING or not step.operands:
            break
        key = step.operands[0]
    return step


def _leaves_the_end_unused(maker: Step, record: Record) -> bool:
    """Whether the later keys are padding, as when a prompt goes into a preallocated cache."""
    if maker.op == "pad":
        return not any(maker.argument(1, "pad")[::2])
    if maker.op in CONCATENATIONS:
        return is_zero(maker.operands[-1])
    if maker.op not in _WRITES:
        return False
    view = record.producer(maker.operands[0]) if maker.op == "copy_" else maker
    if view is None:
        return False
    if view.op in ("getitem", "setitem", "index_put", "index_put_"):
        return not any(map(_starts_later, as_list(view.args[1])))
    if view.op == "narrow":
        return not _starts_later(slice(view.argument(2, "start"), None))
    return not _starts_later(view.argument(2, "index"))


def _starts_later(index: object) -> bool:
    if isinstance(index, slice):
        return _starts_later(index.start) or bool(isinstance(index.start, int) and index.start)
    return isinstance(index, Value) and index.stats is not None and index.stats.min > 0
