"""The program in pieces that can be moved: each is one node's lines, bodies and all."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorscope.onnx.hierarchy.scopes import Calls
from tensorscope.onnx.lowering.program import CodeBlock, Program, Statement, assigned, walk
from tensorscope.onnx.lowering.symbols import Symbol
from tensorscope.record.graph import Cluster

Path: TypeAlias = tuple[str, ...]

_MAX_DEPTH = 24  # words in a path; the passes recurse once for each


@dataclass(eq=False)
class NodeCode:
    body: Sequence[Statement | CodeBlock]
    scope: Calls
    """Each call's module lies inside that of the call before it."""
    reads: list[Symbol]
    """The variables that come from outside."""
    writes: list[Symbol]
    attributes: list[Symbol]

    @property
    def path(self) -> Path:
        return path_of(self.scope)


def split_by_node(program: Program) -> list[NodeCode]:
    nodes, known = [], set(program.inputs.values())
    for origin, lines in itertools.groupby(program.body, lambda line: line.origin):
        body = list(lines)
        read = dict.fromkeys(value for line in walk(body) for value in program.reads(line))
        reads = [value for value in read if value in known]
        attributes = [value for value in read if value.kind != "variable"]
        nodes.append(NodeCode(body, _nested(origin.scope), reads, assigned(body), attributes))
        known.update(nodes[-1].writes)
    return nodes


def readers_of(nodes: Sequence[NodeCode]) -> dict[Symbol, list[NodeCode]]:
    readers: dict[Symbol, list[NodeCode]] = {}
    for node in nodes:
        for value in node.reads:
            readers.setdefault(value, []).append(node)
    return readers


def split(path: str) -> Path:
    return tuple(filter(None, path.split(".", _MAX_DEPTH)))


def path_of(scope: Calls) -> Path:
    return split(scope[-1].module) if scope else ()


def is_inside(path: Path, outer: Path) -> bool:
    return len(path) > len(outer) and path[: len(outer)] == outer


def _nested(scope: Calls) -> Calls:
    """Leaves out the call of a module that its caller does not own."""
    kept: tuple[Cluster, ...] = ()
    for call in scope:
        if is_inside(split(call.module), path_of(kept)):
            kept += (call,)
    return kept
