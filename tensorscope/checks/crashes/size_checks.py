"""Explains an `assert`, or an `if` that raises, which refused the size of a tensor."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.crashes.size_reads import SizeRead, size_read
from tensorscope.checks.crashes.variables import UNKNOWN, Activation, innermost
from tensorscope.checks.operand_names import text
from tensorscope.checks.operands import Operand, Rank, Size, Suspect
from tensorscope.checks.rules.conditions import move_channels
from tensorscope.record.exceptions import exception_chain
from tensorscope.record.notation import counted, listed
from tensorscope.tracing.dataflow import Dataflow

SIZE_REFUSED = define("size-refused", "A check in the model's or a library's code refused a size.")

_MAX_CHANNELS = 4  # of an image
_CHECKER = re.compile(r"(^|[._])(assert|check)\w*$")  # `torch._assert(condition, message)`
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
    for frame, test, outcome in _conditions(error):
        if refusals := list(_refusals(test, outcome, frame)):
            return _violation(refusals, message, frame, flow)
    return None


def _conditions(error: BaseException) -> Iterator[tuple[Activation, ast.expr, bool]]:
    """The test that led to the error, with how it came out. A handler may have raised it anew."""
    for link in exception_chain(error):
        if (frame := innermost(link)) is None:
            return
        match frame.statements():
            case [ast.Assert(test), *_] if isinstance(link, AssertionError):
                yield frame, test, False
            case [ast.Raise() as statement, ast.If(test, body), *_]:
                yield frame, test, statement in body
            case [ast.If(test, [ast.Raise(), *_]), *_] if isinstance(frame.running, ast.Raise):
                yield frame, test, True
        for outer in list(frame.outwards())[1:4]:
            match outer.running:
                case ast.Call(func, [test, *_]) if _CHECKER.search(text(func)):
                    if isinstance(test, ast.Compare | ast.BoolOp):
                        yield outer, test, False
        if not any(isinstance(x, ast.ExceptHandler) for x in frame.statements()) or not isinstance(
            frame.running, ast.Raise
        ):
            return


def _refusals(
    test: ast.expr, outcome: bool, frame: Activation, is_certain: bool = True
) -> Iterator[Refusal]:
    """The sizes that gave the test this outcome. Unless `is_certain`, it may not have had it."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            yield from _refusals(inner, not outcome, frame, is_certain)
        case ast.BoolOp(op, parts) if isinstance(op, ast.And) != outcome:  # any one was enough
            for part in parts:
                yield from _refusals(part, outcome, frame, is_certain=False)
        case ast.BoolOp(_, parts):  # those before the last only say when it applies
            for part in [x for x in parts if not _is_flag(x)][-1:]:
                yield from _refusals(part, outcome, frame, is_certain)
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
        yield from _sides(node.left, None, frame)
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
        id(read.tensor): Operand(_users_name(read, frame), flow.read(read.tensor), read.tensor)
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


def _users_name(read: SizeRead, frame: Activation) -> str:
    """What the user's own line calls a tensor that a library checked."""
    own = next((x for x in frame.outwards() if x.site.own is x.site), frame)
    if own is not frame and isinstance(call := own.running, ast.Call):
        given = [*call.args, *(x.value for x in call.keywords)]
        return next((text(x) for x in given if own.value(x) is read.tensor), read.name)
    return read.name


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


def _is_flag(node: ast.expr) -> bool:
    inner = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(inner, ast.Name | ast.Attribute)


def _plain(value: Any) -> Any:
    """An integer, or a tuple of them; `UNKNOWN` for anything else."""
    if isinstance(value, tuple | list | set) and all(isinstance(x, int) for x in value):
        return tuple(value)
    return value if type(value) is int else UNKNOWN
