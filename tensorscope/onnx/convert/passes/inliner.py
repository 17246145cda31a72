"""Writes a value that is read once where it is read, as long as the line stays easy to read."""

import ast
import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorscope.onnx.convert.patterns.sizes import Size
from tensorscope.onnx.lowering.program import Block, Statement, assigned, respell, walk
from tensorscope.onnx.lowering.symbols import Value, mentioned, spell

_LONGEST = 68  # characters, which leaves room for the indent and the target
_NESTED = 56  # for a line that calls two modules
_SHORT = 36
_NAME = "xxx"  # about as long as a variable will be
_MODULE_CALL = re.compile(r"\bself[\w.\[\]]*\(")
_DEFERRED = re.compile(r"\b(for|lambda|if)\b")


def inline(
    body: Sequence[Statement | Block], meanings: Mapping[Value, str], values: Mapping[int, Value]
) -> list[Statement | Block]:
    """The last statement is the `return`."""
    reads = collections.Counter(n for line in walk(body) for n in mentioned(line.expression))
    writes = collections.Counter(
        x for line in walk(body) if isinstance(line, Statement) for x in line.targets
    )
    names = {n: meanings.get(values[n], _NAME) for n in reads}
    return _inline(body, reads, writes, names)


def _inline(
    body: Sequence[Statement | Block],
    reads: Mapping[int, int],
    writes: Mapping[Value, int],
    names: Mapping[int, str],
) -> list[Statement | Block]:
    lines: dict[int, Statement | Block] = {}
    waiting: dict[int, tuple[int, Statement]] = {}
    for index, line in enumerate(body):
        if isinstance(line, Block):
            lines[index] = replace(line, body=_inline(line.body, reads, writes, names))
            waiting.clear()
            continue
        text = line.expression
        for number in reversed(mentioned(text)) if not _DEFERRED.search(text) else ():
            if number in waiting:
                place, maker = waiting.pop(number)
                merged = respell(text, {number: f"({maker.expression})"})
                is_next = place == next(reversed(lines))
                is_alias = is_next and text == str(maker.targets[0])
                if is_alias or _reads_well(spell(merged, names), maker, line, is_next=is_next):
                    text = merged
                    del lines[place]
        lines[index] = line = replace(line, expression=text)
        # Nothing may move past a line that changes a variable, or what one holds.
        if not line.targets or any(writes[target] > 1 for target in assigned([line])):
            waiting.clear()
        elif len(line.targets) == 1 and not line.unpacks and reads[line.targets[0].number] == 1:
            waiting[line.targets[0].number] = index, line
    return list(lines.values())


def _reads_well(merged: str, maker: Statement, reader: Statement, *, is_next: bool) -> bool:
    if isinstance(maker.targets[0], Size) and len(maker.expression) <= _SHORT:
        return True
    is_slight = len(maker.expression) <= _SHORT and not _MODULE_CALL.search(maker.expression)
    if reader.origin.op_type == "MatMul" and maker.origin.op_type in ("Mul", "Div"):
        return False  # few readers know how `a * b @ c` binds
    room = {0: _LONGEST, 1: _LONGEST, 2: _NESTED}.get(len(_MODULE_CALL.findall(merged)), 0)
    return len(merged) <= room and (is_next or is_slight)


def tidy(line: str) -> str:
    """A line of Python without the brackets that inlining added and that are not needed."""
    if line.endswith(":"):
        return line
    (statement,) = ast.parse(line).body
    text = ast.unparse(statement)
    if (
        isinstance(statement, ast.Expr | ast.Assign)
        and len(getattr(statement.value, "elts", ())) > 1
    ):
        value = ast.unparse(statement.value)
        if isinstance(statement.value, ast.Tuple):
            return text.removesuffix(value) + value[1:-1]
    return text
