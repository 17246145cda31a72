"""Explains the three messages that most ops share, for an op whose rules found nothing."""

import re
from collections.abc import Sequence

from tensorscope.checks.catalog import Violation
from tensorscope.checks.operands import Operand
from tensorscope.checks.rules.conditions import axes_exist, broadcast_together, same_dtype
from tensorscope.record.exceptions import message_of

_BROADCAST = re.compile(r"size of tensor a \((\d+)\) must match the size of tensor b \((\d+)\)")
_AXIS = re.compile(r"Dimension out of range \(expected .*, (\d+)\], but got (-?\d+)\)")
_DTYPE = re.compile(r"same (dtype|scalar type|type)|expected scalar type", re.IGNORECASE)


def common_refusal(error: BaseException, operands: Sequence[Operand]) -> list[Violation]:
    """The clash of broadcasting, axes or dtypes that torch's message names, if any.

    A composite may have raised over a tensor of its own, so the operands must bear it out.
    """
    message = message_of(error)
    if any(x.value.shape is None for x in operands):
        return []
    if sizes := _BROADCAST.search(message):
        clash = "|".join(rf"\b{a} meets {b}\b" for a, b in (sizes.groups(), sizes.groups()[::-1]))
        return [x for x in broadcast_together(operands) if re.search(clash, x.details)]
    if (axis := _AXIS.search(message)) and operands and operands[0].ndim == int(axis[1]) + 1:
        return [*axes_exist(operands[0], [int(axis[2])])]
    if _DTYPE.search(message):
        return [*same_dtype(*(x for x in operands if x.dtype.is_floating_point))]
    return []
