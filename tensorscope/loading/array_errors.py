"""Tells from an error whether the model wanted a tensor where it got an array, or the reverse."""

import ast
import dis
import re
from collections.abc import Iterator
from types import TracebackType

import numpy as np
import torch
from executing import Source

from tensorscope.record.exceptions import exception_chain, message_of, traceback_entries
from tensorscope.tracing.sites import is_machinery, is_users

_TYPE_TEST = re.compile(r"(not )?(?:isinstance\(.*(?:(ndarray)|Tensor)|(?:torch\.)?is_tensor\()")
_NUMPY, _TORCH = re.compile("numpy|ndarray", re.I), re.compile("tensor|torch|'Parameter'", re.I)


def wants_tensor(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, comes of using an array as a tensor."""
    links = exception_chain(error, explicit=True)
    return isinstance(error, Exception) and any(map(_is_about_an_array, links))


def wants_array(error: BaseException | None) -> bool:
    """Whether the error comes of using a tensor as an array."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, torch.Tensor) and hasattr(np.ndarray, error.name or "")
    words = r"expected np\.ndarray|to numpy|unsupported ScalarType"
    return isinstance(error, TypeError) and bool(re.search(words, message_of(error)))


def _is_about_an_array(error: BaseException) -> bool:
    entries = [x for x in traceback_entries(error) if not _is_ours_or_numpys(x)]
    if not entries:
        return False
    last, message = entries[-1], message_of(error)
    instruction = _instruction(last)
    is_raised = instruction is not None and instruction.opname == "RAISE_VARARGS"
    if is_raised and any(map(_demands_tensor, _nodes_around(last))):
        return True
    if any(map(_is_in_array_branch, entries)):
        return False  # a tensor would only go round the fault
    if is_raised:
        return bool(_TORCH.search(message))
    if isinstance(error, AttributeError):
        kind = torch.dtype if isinstance(error.obj, np.dtype) else torch.Tensor
        is_numpys = isinstance(error.obj, np.ndarray | np.generic | np.dtype)
        return is_numpys and hasattr(kind, error.name or "")
    if isinstance(error, TypeError | ValueError):
        method = _called_method(last)  # `size`, `view` and `transpose` mean other things in NumPy
        if method and hasattr(np.ndarray, method) and hasattr(torch.Tensor, method):
            return True
    names_both = bool(_NUMPY.search(message) and _TORCH.search(message))
    return isinstance(error, TypeError | RuntimeError) and names_both


def _is_ours_or_numpys(entry: TracebackType) -> bool:
    frame = entry.tb_frame
    return is_machinery(frame.f_code) or frame.f_globals.get("__name__", "").startswith("numpy.")


def _instruction(entry: TracebackType) -> dis.Instruction | None:
    instructions = dis.get_instructions(entry.tb_frame.f_code)
    return next((x for x in reversed(list(instructions)) if x.offset <= entry.tb_lasti), None)


def _called_method(entry: TracebackType) -> str:
    """The `name` of a failed `x.name(...)`, else "". It needs no source."""
    call = _instruction(entry)
    if call is None or "CALL" not in call.opname:
        return ""
    start, end = _span(call.positions)
    instructions = (
        x for x in dis.get_instructions(entry.tb_frame.f_code) if x.opname != "KW_NAMES"
    )
    callees = [
        x for x in instructions if (span := _span(x.positions))[0] == start and span[1] < end
    ]
    callee = max(callees, key=lambda x: (_span(x.positions)[1], x.offset), default=None)
    return str(callee.argval) if callee and callee.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""


def _demands_tensor(node: ast.AST) -> bool:
    """Whether it is an `assert`, or an `if` with nothing but a `raise`, that asks for a tensor."""
    if isinstance(node, ast.Assert):
        return bool(re.search(r"torch\.|Tensor|is_tensor", ast.unparse(node.test)))
    return isinstance(node, ast.If) and [type(x) for x in _array_branch(node)] == [ast.Raise]


def _is_in_array_branch(entry: TracebackType) -> bool:
    if not is_users(entry.tb_frame.f_code.co_filename):
        return False
    around = set(_nodes_around(entry))
    tests = (x for x in around if isinstance(x, ast.If | ast.IfExp))
    return any(node in around for test in tests for node in _array_branch(test))


def _array_branch(node: ast.If | ast.IfExp) -> list[ast.AST]:
    """What only an array runs, if the condition tests for an array or for a tensor."""
    if not (test := _TYPE_TEST.match(ast.unparse(node.test))):
        return []
    branch = node.body if bool(test[1]) != bool(test[2]) else node.orelse
    return list(branch) if isinstance(branch, list) else [branch]


def _nodes_around(entry: TracebackType) -> Iterator[ast.AST]:
    """The statements and expressions that hold the failed instruction, if there is source."""
    tree, instruction = Source.for_frame(entry.tb_frame).tree, _instruction(entry)
    if tree is not None and instruction is not None:
        start, end = _span(instruction.positions)
        for node in ast.walk(tree):
            if isinstance(node, ast.stmt | ast.expr):
                first, last = _span(node)
                if first <= start and end <= last:
                    yield node


def _span(place: dis.Positions | ast.stmt | ast.expr | None) -> tuple[tuple[int, int], ...]:
    """Where it starts and where it ends, each as a line and a column."""
    if place is None:
        return (0, 0), (0, 0)
    start = place.lineno or 0, place.col_offset or 0
    return start, (place.end_lineno or 0, place.end_col_offset or 0)
