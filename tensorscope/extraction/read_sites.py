"""Reads from the source what Python does with a value that it has taken from a tensor.

Whatever is not plainly one of these uses may depend on the whole value.
"""

import ast
import functools
import linecache
import math
import operator
import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from tensorscope.checks.crashes.variables import Activation, parsed
from tensorscope.record.steps import Site
from tensorscope.tracing.source import expression

_READING = {"item", "float", "int", "tolist", "numpy", "shape", "size", "numel", "nelement", "len"}
_REPORTING = re.compile(r"print|debug|info|warn(ing)?|error|log(_dict)?|write|add_(scalars?|text)")
_COMPARISONS: dict[type, tuple[str, Callable[[Any, Any], bool]]] = {
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Predicate(NamedTuple):
    """All that Python asks of a number. In `code`, `{}` stands for the number as a tensor."""

    code: str
    holds: Callable[[Any], bool]


class ReadSite:
    """The expression that reads, as in `x.item()`.

    Its variables are known if `frame` is its own or one that it has called.
    """

    def __init__(self, site: Site, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code is not site.code:
            frame = frame.f_back
        self._path = _enclosing(site)
        self._value = Activation(frame, site, None).value if frame else _constant

    def axes(self, rank: int) -> list[int]:
        """Those that are taken from a whole shape, as by `x.shape[-1]`."""
        key = self._value(self._path[1].slice) if self._is_subscripted else None  # type: ignore[attr-defined]
        axes = range(rank)[key if isinstance(key, int | slice) else slice(None)]
        return [axes] if isinstance(axes, int) else list(axes)

    def predicate(self) -> Predicate | None:
        """The test, if the number goes straight into one: `> 0.5`, `math.isnan` or an `if`."""
        read, user, *_ = self._path[self._is_subscripted :] or (None, None)
        match user:
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                sign, compare = _COMPARISONS[type(op)]
                other = right if left is read else left
                is_plain = isinstance(other, ast.Constant | ast.Name | ast.Attribute | ast.UnaryOp)
                limit = self._value(other) if is_plain else None
                if type(limit) not in (int, float) or not math.isfinite(limit):  # type: ignore[arg-type]
                    return None
                if left is read:
                    return Predicate(f"{{}} {sign} {limit}", lambda x: compare(x, limit))
                return Predicate(f"{limit} {sign} {{}}", lambda x: compare(limit, x))
            case ast.Call(ast.Attribute(_, "isnan" | "isinf" | "isfinite" as name), [_]):
                return Predicate(f"{{}}.{name}()", getattr(math, name))
            case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
                return Predicate("{} != 0", bool) if test is read else None
        return None

    @property
    def _is_subscripted(self) -> bool:
        is_indexed = bool(self._path) and isinstance(self._path[1], ast.Subscript)
        return is_indexed and self._path[1].value is self._path[0]  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def is_only_reported(site: Site) -> bool:
    """Whether the value is printed or logged, or stored where the model does not read it."""
    path = _enclosing(site)
    statement = next((x for x in path if isinstance(x, ast.stmt | ast.Lambda)), None)
    if statement is None or site.code is None:
        return False
    if _reports(statement):
        return True
    own = (*site.code.co_varnames, *site.code.co_cellvars)
    if (name := _stored_in(statement, own)) is None:
        return False
    scopes: list[ast.AST] = [next(x for x in path if isinstance(x, _FUNCTIONS | ast.Module))]
    if name not in own:
        scopes += (x for x in ast.walk(path[-1]) if isinstance(x, ast.ClassDef | _FUNCTIONS))
    return not any(name in _names_read(x, own) for x in scopes)


def _constant(node: ast.AST) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _reports(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and bool(_REPORTING.fullmatch(_called(node.value)))


def _stored_in(node: ast.AST, own: tuple[str, ...]) -> str | None:
    """`norms`, for `self.norms.append(...)`. A local container may be a view or the caller's."""
    match node:
        case ast.Assign([ast.Name(name)]):
            return name
        case ast.Assign([target]) | ast.AugAssign(target):
            holder = target.value if isinstance(target, ast.Subscript) else target
        case ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend"))):
            pass
        case _:
            return None
    match holder:
        case ast.Attribute(ast.Name("self"), name):
            return f".{name}"
        case ast.Name(name) if name not in own:
            return name
    return None


def _names_read(node: ast.AST, own: tuple[str, ...]) -> Iterator[str]:
    """Those of variables and, after a dot, of attributes. Reporting and storing do not count."""
    if _reports(node):
        return
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.id if isinstance(node, ast.Name) else f".{node.attr}"
    stored = _stored_in(node, own)
    for child in ast.iter_child_nodes(node):
        yield from (x for x in _names_read(child, own) if x != stored)


def _called(node: ast.AST | None) -> str:
    match node.func if isinstance(node, ast.Call) else node:
        case ast.Attribute(_, name) | ast.Name(name):
            return name
    return ""


@functools.lru_cache(maxsize=256)
def _enclosing(site: Site) -> tuple[ast.AST, ...]:
    """The read, then each node round it. Empty if torch's code read, or the source is gone."""
    read, tree = expression(site), parsed("".join(linecache.getlines(site.file)))
    if tree is None or _called(read) not in _READING:
        return ()
    paths: list[tuple[ast.AST, ...]] = [(tree,)]
    for path in paths:  # grows as it goes
        if type(path[0]) is type(read) and _span(path[0]) == _span(read):
            return path
        paths += [(child, *path) for child in ast.iter_child_nodes(path[0])]
    return ()


def _span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
