"""Explains an `assert`, or an `if` that raises, which refused the size of a tensor."""

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.crashes.conditions import Condition, conditions, users_name
from tensorscope.checks.crashes.size_reads import SizeRead, size_read
from tensorscope.checks.crashes.variables import UNKNOWN, Activation
from tensorscope.checks.operands import Operand, Rank, Size, Suspect
from tensorscope.checks.rules.conditions import move_channels
from tensorscope.record.notation import counted, listed
from tensorscope.tracing.dataflow import Dataflow

SIZE_REFUSED = define("size-refused", "A check in the model's or a library's code refused a size.")

_MAX_CHANNELS = 4  # of an image
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}

Refusal = tuple[SizeRead, int | None]  # a single size or a rank, and what would have passed


def refused_size(error: BaseException, message: str, flow: Dataflow) -> Violation | None:
    """The sizes that the condition behind this error was about, if it was about any.

    Args:
        error: What was raised, with its frames still alive.
        message: The error as a sentence, which the details begin with.
        flow: The run's dataflow.
    """
    for condition in conditions(error):
        if refusals := [x for clause in condition.clauses() for x in _refusals(clause)]:
            return _violation(refusals, message, condition.frame, flow)
    return None


def _refusals(clause: Condition) -> Iterator[Refusal]:
    """The sizes that gave the clause its outcome."""
    frame, test, outcome, is_certain = clause
    match test:
        case ast.Compare(first, ops, others):
            for pair in zip([first, *others], ops, others, strict=False):
                yield from _compared(*pair, outcome, frame, is_certain and len(ops) == 1)
        case ast.BinOp(op=ast.Mod()) if outcome and frame.value(test) not in (0, UNKNOWN):
            yield from _sides(test, None, frame)


def _compared(
    left: ast.expr,
    op: ast.cmpop,
    right: ast.expr,
    outcome: bool,
    frame: Activation,
    is_certain: bool,
) -> Iterator[Refusal]:
    a, b = (_plain(frame.value(x)) for x in (left, right))
    if type(op) not in _COMPARISONS:
        return
    if isinstance(op, ast.Eq | ast.In if outcome else ast.NotEq | ast.NotIn) and a != 0:
        return  # it chose a branch, as in `if x.dim() == 3`
    if UNKNOWN in (a, b):  # the limit comes from a call or a property
        for side in (left, right) if is_certain else ():
            yield from _sides(side, None, frame)
        return
    is_membership = isinstance(op, ast.In | ast.NotIn)
    is_comparable = isinstance(b, tuple) if is_membership else type(a) is type(b)
    if not is_comparable or _COMPARISONS[type(op)](a, b) != outcome:
        return
    yield from _sides(left, None if is_membership or a == b else b, frame)
    if not is_membership:
        yield from _sides(right, None if a == b else a, frame)


def _sides(node: ast.expr, wanted: Any, frame: Activation) -> Iterator[Refusal]:
    """The sizes in one side of a comparison. Of a row of them, those that differ."""
    if isinstance(node, ast.BinOp):
        divisor = frame.value(node.right) if isinstance(node.op, ast.Mod) else None
        for size, _ in _sides(node.left, None, frame):
            fitting = _multiples(size, divisor)  # a transpose may have swapped it for this one
            yield size, fitting[0] if len(fitting) == 1 else None
        yield from _sides(node.right, None, frame)
    elif isinstance(node, ast.Tuple):
        for item, size in zip(node.elts, wanted or (), strict=False):
            yield from _sides(item, size, frame) if frame.value(item) != size else ()
    elif (read := size_read(node, frame)) is None:
        return
    elif not isinstance(read.axes, tuple):
        yield read, wanted
    elif wanted is not None and len(wanted) != len(read.axes):
        yield read._replace(axes=None), read.tensor.ndim + len(wanted) - len(read.axes)
    else:
        sizes = zip(read.axes, wanted or (), strict=False)
        yield from ((read._replace(axes=x), n) for x, n in sizes if read.tensor.shape[x] != n)


def _violation(
    refusals: list[Refusal], message: str, frame: Activation, flow: Dataflow
) -> Violation:
    operands = {
        id(read.tensor): Operand(
            users_name(read.tensor, read.name, frame), flow.read(read.tensor), read.tensor
        )
        for read, _ in refusals
    }
    suspects: list[Suspect] = []
    clauses: dict[Operand, list[str]] = {}
    for read, wanted in refusals:
        x = operands[id(read.tensor)]
        if isinstance(read.axes, int):
            suspects.append(Size(x, read.axes, wanted))
            clause = f"the {read.found} on its axis {read.axes}"
        else:
            suspects.append(Rank(x, wanted))
            clause = f"its {counted(x.ndim, 'axis', 'axes')}"
        clauses.setdefault(x, []).append(clause)
    sentences = (
        f"{x.is_shape}, and the check refused {listed(dict.fromkeys(parts))}."
        for x, parts in clauses.items()
    )
    hint = next(filter(None, map(_layout_hint, suspects)), "")
    return SIZE_REFUSED(" ".join([message, *sentences]), *suspects, hint=hint)


def _multiples(read: SizeRead, divisor: Any) -> list[int]:
    """The sizes of the tensor's other axes, past the batch's, that the divisor divides."""
    is_valid = type(divisor) is int and divisor > 0 and isinstance(read.axes, int)
    return [n for n in read.tensor.shape[1:] if is_valid and n and n % divisor == 0]


def _layout_hint(suspect: Suspect) -> str:
    """An image has few channels, and the refused axis is right once they are moved."""
    x = suspect.operand
    if not isinstance(suspect, Size) or suspect.wanted is None or x.ndim not in (3, 4):
        return ""
    *batch, first, second, last = x.shape
    has_few_last = last <= _MAX_CHANNELS < min(first, second)
    may_be_last = has_few_last or (batch and suspect.axis == 1 and second != last)
    if may_be_last and (*batch, last, first, second)[suspect.axis] == suspect.wanted:
        return move_channels(x, -3)
    # With three axes, a short first one is as likely a batch of sequences.
    has_few_first = bool(batch) and first <= _MAX_CHANNELS < min(second, last)
    if has_few_first and (*batch, second, last, first)[suspect.axis] == suspect.wanted:
        return f"{x} looks channels-first: move the channels with `.movedim(1, -1)`."
    return ""


def _plain(value: Any) -> Any:
    """An integer, or a tuple of them; `UNKNOWN` for anything else."""
    if isinstance(value, tuple | list | set) and all(isinstance(x, int) for x in value):
        return tuple(value)
    return value if type(value) is int else UNKNOWN
