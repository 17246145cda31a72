"""Reads the operands of a step in a finished record, and what produced them."""

import torch

from tensorscope.checks.operand_names import operand_names
from tensorscope.checks.operands import Operand
from tensorscope.record.op_traits import CASTS, REARRANGING, SLICES
from tensorscope.record.steps import Record, Step, Value

_PASSING = REARRANGING | SLICES | CASTS | {"getitem", "dropout"}


def unrearranged(value: Value, record: Record, also: frozenset[str] = frozenset()) -> Value:
    """The value before any steps that only moved, picked, dropped or converted its elements.

    The ops in `also` are passed too, where all their operands were made at one place.
    """
    while value.step is not None and value.before is None:
        step = record.steps[value.step]
        places = {x if x.step is None else record.steps[x.step].site for x in step.operands}
        passes = step.op in _PASSING or (step.op in also and len(places) == 1)
        if not passes or not step.operands:
            break
        value = step.operands[0]
    return value


def named_operands(step: Step) -> list[Operand]:
    """The step's operands under the user's names. Their elements cannot be read."""
    nothing = torch.empty(0, device="meta")  # the run is over, and these checks read no elements
    return [
        Operand(name, x, nothing)
        for name, x in zip(operand_names(step), step.operands, strict=True)
    ]
