"""Writes a value that is read once where it is read, as long as the line stays easy to read."""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorscope.onnx.convert.conversion import RETURN, Conversion
from tensorscope.onnx.convert.module_tree import Method
from tensorscope.onnx.convert.patterns.sizes import SizeVariable
from tensorscope.onnx.lowering.program import CodeBlock, Statement, assigned, replace_symbols, walk
from tensorscope.onnx.lowering.symbols import Symbol, arguments, mentioned, with_names

_MAX_LENGTH = 68  # characters, which leaves room for the indent and the target
_MAX_NESTED_LENGTH = 56  # for a line that calls two modules
_MAX_SHORT_LENGTH = 36
_NAME = "xxx"  # about as long as a variable will be
_MODULE_CALL = re.compile(r"\bself[\w.\[\]]*\(")
_DEFERRED = re.compile(r"\b(for|lambda|if)\b")


def inline_single_uses(conversion: Conversion) -> None:
    """Each method's body also gains its `return`, into which values are inlined too."""
    for each in conversion.classes:
        each.methods = [replace(x, body=_inlined_body(x, conversion)) for x in each.methods]


def _inlined_body(method: Method, conversion: Conversion) -> list[Statement | CodeBlock]:
    body, hints, values = list(method.body), conversion.hints, conversion.values
    if method.results:
        body.append(Statement((), arguments(*method.results), RETURN))
    reads = collections.Counter(n for line in walk(body) for n in mentioned(line.expression))
    writes = collections.Counter(
        x for line in walk(body) if isinstance(line, Statement) for x in line.targets
    )
    names = {n: hints.get(values[n], _NAME) for n in reads}
    return _inline(body, reads, writes, names)


def _inline(
    body: Sequence[Statement | CodeBlock],
    reads: Mapping[int, int],
    writes: Mapping[Symbol, int],
    names: Mapping[int, str],
) -> list[Statement | CodeBlock]:
    lines: dict[int, Statement | CodeBlock] = {}
    waiting: dict[int, tuple[int, Statement]] = {}
    for index, line in enumerate(body):
        if isinstance(line, CodeBlock):
            lines[index] = replace(line, body=_inline(line.body, reads, writes, names))
            waiting.clear()
            continue
        text = line.expression
        for number in reversed(mentioned(text)) if not _DEFERRED.search(text) else ():
            if number in waiting:
                place, maker = waiting.pop(number)
                merged = replace_symbols(text, {number: f"({maker.expression})"})
                is_next = place == next(reversed(lines))
                is_alias = is_next and text == str(maker.targets[0])
                if is_alias or _reads_well(with_names(merged, names), maker, line, is_next=is_next):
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
    if isinstance(maker.targets[0], SizeVariable) and len(maker.expression) <= _MAX_SHORT_LENGTH:
        return True
    is_short = len(maker.expression) <= _MAX_SHORT_LENGTH and not _MODULE_CALL.search(
        maker.expression
    )
    if reader.origin.op_type == "MatMul" and maker.origin.op_type in ("Mul", "Div"):
        return False  # few readers know how `a * b @ c` binds
    room = {0: _MAX_LENGTH, 1: _MAX_LENGTH, 2: _MAX_NESTED_LENGTH}.get(
        len(_MODULE_CALL.findall(merged)), 0
    )
    return len(merged) <= room and (is_next or is_short)
