"""Finds the text that a code object was compiled from, which a file may no longer hold."""

import ast
import contextlib
import dis
import linecache
import tokenize
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CodeType

from tensorscope.inspection.source.syntax import Syntax
from tensorscope.tracing.sites import nested_code


@dataclass(frozen=True)
class SourceFile:
    """A file or a cell as it ran."""

    text: str
    syntax: Syntax


def source_of(file: str, ran: Collection[CodeType]) -> SourceFile | None:
    """None if the text is gone, or is no longer that of each of these functions."""
    cached = "".join(linecache.getlines(file))
    entry = linecache.cache.get(file, ())
    is_fixed = len(entry) > 1 and entry[1] is None  # no time of change: a cell, or generated code
    with warnings.catch_warnings(action="ignore"):  # the import has given those of the syntax
        for text in _texts(file, cached):
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                tree = ast.parse(text)
                if is_fixed or _compiles_to(tree, ran):
                    return SourceFile(text, Syntax(tree))
    return None


def _texts(file: str, cached: str) -> Iterator[str]:
    """The cache may be from before an edit, or from before the import that followed one."""
    if cached:
        yield cached
    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
        if (text := stream.read()) != cached:
            yield text


def _compiles_to(tree: ast.Module, ran: Collection[CodeType]) -> bool:
    fresh: dict[tuple[str, int], list[CodeType]] = {}
    for code in nested_code(compile(tree, "", "exec", dont_inherit=True)):
        fresh.setdefault((code.co_qualname, code.co_firstlineno), []).append(code)
    return all(
        any(
            x == code or _differs_in_asserts(x, code, tree)
            for x in fresh.get((code.co_qualname, code.co_firstlineno), [])
        )
        for code in ran
    )


def _differs_in_asserts(fresh: CodeType, ran: CodeType, tree: ast.Module) -> bool:
    """Pytest rewrites the asserts of the files that it imports."""
    if not any(name.startswith("@py") for x in nested_code(ran) for name in x.co_names):
        return False
    asserts = (x for x in ast.walk(tree) if isinstance(x, ast.Assert))
    skipped = {n for x in asserts for n in range(x.lineno, (x.end_lineno or x.lineno) + 1)}

    def operands(code: CodeType) -> set[tuple[object, str]]:
        named = (x for x in dis.get_instructions(code) if x.opname.startswith(("LOAD", "BINARY")))
        placed = (x for x in named if x.positions and x.positions.lineno not in skipped)
        return {(x.positions, x.argrepr) for x in placed if not isinstance(x.argval, CodeType)}

    return operands(fresh) <= operands(ran)
