"""The program in pieces that can be moved: each is one node's lines, bodies and all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorscope.onnx.hierarchy.scopes import Calls
from tensorscope.onnx.lowering.program import CodeBlock, Statement
from tensorscope.onnx.lowering.symbols import Symbol

Path: TypeAlias = tuple[str, ...]

_MAX_DEPTH = 24  # words in a path; the passes recurse once for each


@dataclass(eq=False)
class NodeCode:
    """The lines of one ONNX node, with the module calls that they lie in."""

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
