"""Finds the steps at which a run's tokens enter it."""

import re

import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.record.op_traits import CONSTANTS, PRESERVING
from tensorscope.record.steps import Record, Step, Value

_NOT_TOKENS = re.compile(r"position|(\b|_)pos(\b|_)|token_type|segment")


def token_lookups(record: Record) -> set[int]:
    """The lookups in the largest tables among those that are given ids from outside."""
    tables: dict[object, list[Step]] = {}
    for step in record.steps:
        if _is_lookup(step):
            tables.setdefault(_table(step).name or id(_table(step)), []).append(step)
    given = [steps for steps in tables.values() if _looks_up_data(steps[0], record)]
    most = max((_rows(steps[0]) for steps in given), default=0)
    return {step.index for steps in given for step in steps if _rows(step) == most}


def _is_lookup(step: Step) -> bool:
    """An embedding may be written as `table[ids]`, as ONNX has it. A quantised one is a buffer."""
    if step.op != "getitem" or not step.outputs or len(step.operands) != 2:
        return step.op == "embedding" and bool(step.outputs)
    table, ids = step.operands
    is_weight = table.origin == "parameter" or (table.origin == "buffer" and not table.can_be_nan)
    is_matrix = len(shape_of(table)) == 2 and ids.dtype is not torch.bool
    return is_weight and is_matrix and step.args[1] is ids


def _looks_up_data(lookup: Step, record: Record) -> bool:
    """Positions come from `arange`, a count along a mask, a buffer or something named so."""
    if _NOT_TOKENS.search(".".join(_table(lookup).name.split(".")[-2:])):
        return False
    pending = [x for x in lookup.operands if x is not _table(lookup)]
    seen = set(pending)
    while pending:
        value = pending.pop()
        if (step := record.producer(value)) is None:
            if value.origin != "buffer" and not _NOT_TOKENS.search(value.name):
                return True
        elif step.op in ("tensor", "as_tensor", "randint"):
            return True
        elif step.op != "cumsum" and step.op not in CONSTANTS:
            given = step.operands[:1] if step.op in PRESERVING else step.operands
            pending += [x for x in given if x not in seen and x.dtype is not torch.bool]
            seen.update(given)
    return False


def _table(step: Step) -> Value:
    """`F.embedding` takes the ids first, and `torch.embedding` the table."""
    return next((x for x in step.operands if x.can_be_nan), step.operands[0])


def _rows(step: Step) -> int:
    return shape_of(_table(step))[0]
