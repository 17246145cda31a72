"""Says where a 0 began and what to do about it. An epsilon would hide one that the data made."""

import math

from tensorscope.checks.lineage.positions import aligned, source_of
from tensorscope.checks.lineage.search import element_cause
from tensorscope.checks.lineage.tracked import Position, shape_of
from tensorscope.checks.lineage.wording import outside_phrase, step_phrase
from tensorscope.checks.numerics.zeros import Zero, ZeroKind
from tensorscope.record.notation import dtype_text, listed, number_text
from tensorscope.record.op_traits import PARTIAL_FILLS, REDUCTIONS, SCATTERS
from tensorscope.record.steps import Record, Step, Value

_IGNORED = "Check how the labels are masked and truncated, and skip a batch that has none left."
_WIDER = "Compute this part in float32."
_FILLED = "Check which elements should hold a 0 there, and leave those out here."
_FILLS = SCATTERS | PARTIAL_FILLS | {"pad", "pad_sequence", "where"}
_STATISTICS = REDUCTIONS | {"diff", "bincount", "histc", "segment_reduce"}
_STATISTICS |= {"index_add", "index_reduce", "scatter_add", "scatter_reduce"}
_HELD_HINTS = {
    "parameter": "Check that it was initialised or loaded.",
    "buffer": "Check that it was filled or loaded.",
    "input": "Check how that input is made, and mend or leave out such samples.",
    "": "Check how that tensor is made.",
}


def explain_zero(zero: Zero, record: Record) -> tuple[str, str]:
    """A sentence for the cause, and a hint, which is empty if the op's own is as good."""
    value, step, dtype = zero.value, record.producer(zero.value), dtype_text(zero.value.dtype)
    if zero.kind is ZeroKind.ALL_IGNORED:
        source = element_cause(value, zero.number, zero.position, record).text
        text = f"Every label is {number_text(zero.number)}, so all are ignored. {source}"
        return text.strip(), _IGNORED
    if step is None:
        return _held(value, zero.position)
    where = step_phrase(step)
    if zero.kind is ZeroKind.LOST_EPSILON:
        text = f"The {number_text(zero.number)} that guards it at {where} rounds to 0 in {dtype}."
        return text, f"Use an epsilon that {dtype} can hold, or compute this part in float32."
    if zero.kind is ZeroKind.UNDERFLOW:
        text = f"The 0 is a number too small for {dtype}, from {where}."
        return text, _WIDER if value.dtype.itemsize < 4 else "Work with logarithms, or rescale."
    if zero.kind is ZeroKind.FILLED:
        return f"The 0 was written at {where}.", _FILLED
    if zero.kind is ZeroKind.PADDING:
        text = f"The 0 is the row of the padding id {number_text(zero.number)}, from {where}."
        return text, "Leave out the padded positions."
    if zero.kind is ZeroKind.NOTHING:
        return f"The 0 is from {where}, which was given no elements.", "Handle the empty case."
    if step.op in ("tensor", "as_tensor") and not step.operands:
        return f"The 0 was in the list or array given to {where}.", _HELD_HINTS[""]
    if _is_from_itself(step, zero, record):
        return f"The 0 is an element less itself, at {where}.", "Leave out those pairs."
    sources = _only_inputs(step, record) if _measures_data(step) else []
    if inputs := listed(map(outside_phrase, sources), most=3):
        hint = "No weight has a part in it: check the data, and mend or leave out such samples."
        return f"The 0 was computed at {where}, from {inputs} alone.", hint
    return f"The 0 was computed at {where}.", _FILLED * (step.op in _FILLS)


def _held(value: Value, part: Position) -> tuple[str, str]:
    is_element = math.prod(shape_of(value)[len(part) :]) == 1
    held = "0" if is_element else "all zero"
    hint = _HELD_HINTS.get(value.origin, _HELD_HINTS[""])
    if part:
        held += f" at {list(part)}"
        if is_element:
            hint = "Check whether it should hold a 0. If it may, leave those elements out here."
    return f"The 0 goes back to {outside_phrase(value)}, which is {held}.", hint


def _measures_data(step: Step) -> bool:
    """A 0 from these means equal or absent data. One from an activation is part of its range."""
    op, is_count = step.op.rstrip("_"), not any(x.can_be_nan for x in step.outputs)
    return is_count or op in _STATISTICS or (op == "sub" and len(step.operands) == 2)


def _is_from_itself(step: Step, zero: Zero, record: Record) -> bool:
    """As on the diagonal of the differences between all pairs of points."""

    def origin(value: Value) -> tuple[Value, Position]:
        element = value, aligned(zero.position, value)
        while element[0].position is not None and (maker := record.producer(element[0])):
            if (source := source_of(maker, *element)) is None:
                break
            element = source
        return element

    is_difference = step.op.rstrip("_") == "sub" and len(step.operands) == 2
    return is_difference and origin(step.operands[0]) == origin(step.operands[1])


def _only_inputs(step: Step, record: Record) -> list[Value]:
    """The inputs that a step's result depends on; none if it depends on anything else outside."""
    pending, seen, inputs = list(step.operands), set(), {}
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if (maker := record.producer(value)) is not None:
            pending += [*maker.operands, *value.history()]
        elif value.origin != "input":
            return []
        else:
            inputs[value.name] = value
    return [inputs[name] for name in sorted(inputs)]
