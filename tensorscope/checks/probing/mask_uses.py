"""Tells from what a model does with a mask whether it marks padding, where its name does not."""

from tensorscope.checks.probing.named_inputs import computed_from_data
from tensorscope.checks.probing.padding_masks import PaddingMask
from tensorscope.record.op_traits import CONSTANTS, FUSED, JOINS, PRESERVING, TAKES_TEMPLATE
from tensorscope.record.steps import Record, Step, Value

ATTENTION = FUSED | {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


def doubt_of_padding(mask: PaddingMask, record: Record) -> str:
    """Why it may mark something else, as a clause. It is empty if there is no reason."""
    if mask.is_named_as_padding:
        return ""
    own, uses = _uses(mask, record)
    readers = [x for x in record.steps if any(y.step in uses for y in x.operands)]
    if any(x.op in ATTENTION for x in (*uses.values(), *readers)):
        return ""
    if any(x.op == "cumsum" for x in own):  # positions that skip the padding
        return ""
    if any(_takes_as_data(x, record) for x in uses.values()):
        return "the model takes it as data"
    if mask.has_filler:
        return ""
    if any(_chooses(x, own, uses, record) for x in (*uses.values(), *readers)):
        return "the model chooses between two tensors by it"
    has_lengths = any(x.op == "sum" and x.outputs[0].shape for x in own)
    if has_lengths or not uses or mask.real.all(1).any():
        return ""
    return "it marks a part of every sample, and the data goes on there"


def _uses(mask: PaddingMask, record: Record) -> tuple[list[Step], dict[int | None, Step]]:
    """The steps that only work on the mask, and by number those where it meets data or weights."""
    is_data = computed_from_data(record, but=mask.name)
    own: dict[int | None, Step] = {}
    uses: dict[int | None, Step] = {}

    def is_mask(value: Value) -> bool:
        return value.step in own or (value.step is None and value.name == mask.name)

    for step in record.steps:
        operands = step.operands[:1] if step.op in TAKES_TEMPLATE else step.operands
        if step.outputs and any(map(is_mask, operands)):
            meets = any(is_data(x) or _is_weight(x, record) for x in operands)
            (uses if meets else own)[step.index] = step
    return list(own.values()), uses


def _takes_as_data(step: Step, record: Record) -> bool:
    """As a feature, as the ids of segments, or as the place of a learned token."""
    return step.op in JOINS or any(_is_weight(x, record) for x in step.operands)


def _is_weight(value: Value, record: Record) -> bool:
    """Also one that has been reshaped or cast."""
    while (step := record.producer(value)) is not None and len(step.operands) == 1:
        value = step.operands[0]
    return value.origin == "parameter"


def _chooses(step: Step, own: list[Step], uses: dict[int | None, Step], record: Record) -> bool:
    """As `where(mask, a, b)` does, or `mask * a + (1 - mask) * b`. Zeros are nothing to choose."""
    if step.op in ("where", "lerp"):
        makers = map(record.producer, step.operands)
        is_filled = any(x is not None and x.op in CONSTANTS for x in makers)
        has_two = sum(bool(x.shape) for x in step.operands) == 3
        return step.index in uses and has_two and not is_filled
    is_blend = step.op == "add" and [x.step in uses for x in step.operands] == [True, True]
    return is_blend and any(x.op not in PRESERVING and x.op != "sum" for x in own)  # as `~` is
