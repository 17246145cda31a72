"""Removes what no output depends on."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.lowering.program import CodeBlock, SourceNode, Statement, walk
from tensorscope.onnx.lowering.symbols import Symbol


def remove_unused(conversion: Conversion) -> None:
    """A block, or a line that assigns nothing, stays as long as any line of its node does."""
    program = conversion.program
    setters: dict[Symbol | SourceNode, list[Statement | CodeBlock]] = collections.defaultdict(list)
    for line in walk(program.body):
        for target in (isinstance(line, Statement) and line.targets) or [line.origin]:
            setters[target].append(line)
    live: set[int] = set()
    wanted: list[Symbol | SourceNode] = list(program.outputs)
    while wanted:
        for line in setters.pop(wanted.pop(), ()):
            live.add(id(line))
            wanted += [line.origin, *program.reads(line)]
    conversion.program = replace(program, body=_kept(program.body, live))


def _kept(body: Sequence[Statement | CodeBlock], live: set[int]) -> list[Statement | CodeBlock]:
    return [
        replace(line, body=_kept(line.body, live)) if isinstance(line, CodeBlock) else line
        for line in body
        if id(line) in live
    ]
