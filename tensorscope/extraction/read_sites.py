"""Reads from the source what Python does with a value that it has taken from a tensor.

Whatever is not plainly one of these uses may depend on the whole value.
"""

import ast
import functools
import linecache
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from tensorscope.checks.crashes.variables import Activation, parsed
from tensorscope.record.steps import Site
from tensorscope.tracing.source import expression

_READING = {"item", "float", "int", "tolist", "numpy", "shape", "size", "numel", "nelement", "len"}
_REPORTING = re.compile(
    "print|debug|info|warn(ing)?|error|log(_dict)?|write|add_(scalars?|text)|set_(postfix|description)"
)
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
        self.site, path = site, _enclosing(site)
        match path:
            case ast.Call(ast.Attribute(ast.Name("math")), [argument]), *_:  # reads it as `float`
                self._path: tuple[ast.AST, ...] = (argument, *path)
            case _:
                self._path = path if _is_plain_read(path) else ()
        self._value = Activation(frame, site, None).value if frame else _constant

    def axes(self, rank: int) -> list[int]:
        """Those that are used of a whole shape, as by `x.shape[-1]` or `_, width = x.shape`."""
        match self._path:
            case read, ast.Subscript(shape, index), *_ if shape is read:
                key = self._value(index)
                axes = range(rank)[key if isinstance(key, int | slice) else slice(None)]
                return [axes] if isinstance(axes, int) else list(axes)
            case _, ast.Call(ast.Name("len")), *_:
                return []
            case _, ast.Assign([ast.Tuple(names)]), *_ if len(names) == rank:
                return [axis for axis, name in enumerate(names) if self._uses(name) != []]
        return list(range(rank))

    def predicates(self) -> list[Predicate] | None:
        """The tests, if the number goes into nothing else, either straight or by a variable."""
        read, user, *_ = self._path[self._is_subscripted :] or (None, None)
        uses, stale = [(read, user)], set()
        if isinstance(user, ast.Assign) and len(user.targets) == 1:
            uses = self._uses(user.targets[0]) or uses  # type: ignore[assignment]
            stale = {ast.unparse(x) for x in ast.walk(_scope(self._path)) if _is_assigned(x)}
        found = [self._predicate(*use, stale) for use in uses]
        return None if None in found else list(filter(None, found))

    def _uses(self, target: ast.AST) -> list[tuple[ast.AST, ast.AST]] | None:
        """Each read of a local variable, with the node round it. None for any other target."""
        if not (isinstance(target, ast.Name) and self.site.code):
            return None
        if target.id not in self.site.code.co_varnames:
            return None
        uses: list[tuple[ast.AST, ast.AST]] = []
        parents = [_scope(self._path)]
        for parent in parents:  # grows as it goes
            for node in (x for x in ast.iter_child_nodes(parent) if not _reports(x, False)):
                parents.append(node)
                is_read = not _is_assigned(node) or isinstance(parent, ast.AugAssign)
                if isinstance(node, ast.Name) and node.id == target.id and is_read:
                    uses.append((node, parent))
        return uses

    def _predicate(self, read: object, user: object, stale: set[str]) -> Predicate | None:
        """For `> 0.5`, `math.isnan` or an `if`. What is `stale` may change before the test."""
        match user:
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                sign, compare = _COMPARISONS[type(op)]
                other = right if left is read else left
                is_plain = isinstance(other, ast.Constant | ast.Name | ast.Attribute | ast.UnaryOp)
                is_known = is_plain and stale.isdisjoint(map(ast.unparse, ast.walk(other)))
                limit = self._value(other) if is_known else None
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


def is_shortcut_not_taken(site: Site, answer: object) -> bool:
    """Transformers asks only whether it may do without a mask. With one, it is right for any."""
    return answer is False and Path(site.file).parts[-2:] == ("transformers", "masking_utils.py")


def is_argument_of(site: Site, calls: Iterable[Site]) -> bool:
    """Whether the read is within the expression at one of these sites."""
    path = _enclosing(site)
    spans = {_span(x) for x in path[_is_plain_read(path) :] if isinstance(x, ast.expr | ast.stmt)}
    nodes = (expression(x) for x in calls if x.file == site.file)
    return any(x is not None and _span(x) in spans for x in nodes)


@functools.lru_cache(maxsize=256)
def is_only_reported(site: Site, or_asserted: bool) -> bool:
    """Whether the value is printed or logged, or stored where the model does not read it.

    With `or_asserted`, it may also decide whether to raise.
    """
    path = _enclosing(site)
    statement = next((x for x in path if isinstance(x, ast.stmt | ast.Lambda)), None)
    if statement is None or site.code is None or any(isinstance(x, ast.NamedExpr) for x in path):
        return False
    or_asserted &= not any(isinstance(x, ast.Try) for x in path)
    if _reports(statement, or_asserted):
        return True
    own = (*site.code.co_varnames, *site.code.co_cellvars)
    if (name := _stored_in(statement, own)) is None:
        return False
    scopes = [_scope(path)]
    if name not in own:
        scopes += (x for x in ast.walk(path[-1]) if isinstance(x, ast.ClassDef | _FUNCTIONS))
    return not any(name in _names_read(x, own, or_asserted) for x in scopes)


def _scope(path: tuple[ast.AST, ...]) -> ast.AST:
    return next(x for x in path if isinstance(x, _FUNCTIONS | ast.Module))


def _is_assigned(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _constant(node: ast.AST) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _is_plain_read(path: tuple[ast.AST, ...]) -> bool:
    """As opposed to a call that reads somewhere inside, whose result is not the value."""
    return bool(path) and _called(path[0]) in _READING


def _reports(node: ast.AST, or_asserts: bool) -> bool:
    match node:
        case ast.Expr(call):
            return bool(_REPORTING.fullmatch(_called(call)))
        case ast.If(test, body, orelse):
            binds = any(isinstance(x, ast.NamedExpr) for x in ast.walk(test))
            return not binds and all(_reports(x, or_asserts) for x in (*body, *orelse))
    return or_asserts and isinstance(node, ast.Assert | ast.Raise)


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


def _names_read(node: ast.AST, own: tuple[str, ...], or_asserts: bool) -> Iterator[str]:
    """Those of variables and, after a dot, of attributes. Reporting and storing do not count."""
    if _reports(node, or_asserts):
        return
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.id if isinstance(node, ast.Name) else f".{node.attr}"
    stored = _stored_in(node, own)
    for child in ast.iter_child_nodes(node):
        yield from (x for x in _names_read(child, own, or_asserts) if x != stored)


def _called(node: ast.AST | None) -> str:
    match node.func if isinstance(node, ast.Call) else node:
        case ast.Attribute(_, name) | ast.Name(name):
            return name
    return ""


@functools.lru_cache(maxsize=256)
def _enclosing(site: Site) -> tuple[ast.AST, ...]:
    """The read, then each node round it. Empty if the source is gone."""
    read, tree = expression(site), parsed("".join(linecache.getlines(site.file)))
    if tree is None or read is None:
        return ()
    paths: list[tuple[ast.AST, ...]] = [(tree,)]
    for path in paths:  # grows as it goes
        if type(path[0]) is type(read) and _span(path[0]) == _span(read):
            return path
        paths += [(child, *path) for child in ast.iter_child_nodes(path[0])]
    return ()


def _span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
