"""Reads the variables of a traceback's frames, and finds the statements that set them."""

import ast
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from tensorscope.record.exceptions import traceback_entries
from tensorscope.record.steps import NOWHERE, Site
from tensorscope.tracing.sites import is_machinery, site_at
from tensorscope.tracing.source import expression

UNKNOWN: Any = object()

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Module
_STATEMENTS = ast.stmt | ast.ExceptHandler
_SIZE_METHODS = {"size", "dim", "ndimension", "numel"}
_BUILTINS: dict[str, Callable[[Any], Any]] = {"len": len, "tuple": tuple, "list": list, "int": int}
_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
}


class Binding(NamedTuple):
    """The statement that last set a variable."""

    line: int
    source: ast.expr  # what was assigned, or looped over
    position: int | None  # of the variable among those unpacked, from the end if after a `*`
    is_loop: bool = False


@dataclass(frozen=True)
class Activation:
    """One frame, stopped where the error left it. Do not keep one."""

    frame: FrameType
    site: Site
    caller: "Activation | None"

    @property
    def running(self) -> ast.AST | None:
        return expression(self.site)

    @property
    def parameters(self) -> tuple[str, ...]:
        code = self.frame.f_code
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def outwards(self) -> Iterator["Activation"]:
        """This frame, then its callers."""
        activation: Activation | None = self
        while activation is not None:
            yield activation
            activation = activation.caller

    def statements(self) -> list[ast.AST]:
        """The running statement, then those that enclose it, out to the module."""
        path: list[ast.AST] = []
        node: ast.AST | None = parsed("".join(linecache.getlines(self.site.file)))
        while node is not None:
            path.append(node)
            inner = (x for x in ast.iter_child_nodes(node) if isinstance(x, _STATEMENTS))
            node = next(
                (x for x in inner if x.lineno <= self.site.line <= (x.end_lineno or 0)), None
            )
        return path[::-1]

    def value(self, node: ast.AST) -> Any:
        """What an expression of names, attributes, items and sizes comes to; else `UNKNOWN`.

        It calls none of the user's functions or properties,
        and computes nothing with a tensor.
        """
        try:
            return self._evaluate(node)
        except Exception:  # a `__getattr__` may raise anything
            return UNKNOWN

    def binding(self, name: str) -> Binding | None:
        """The last assignment to a name, or loop over it, above the running line."""
        scope = next((x for x in self.statements() if isinstance(x, _SCOPES)), None)
        found = [x for x in _bindings(scope, name) if x.line < self.site.line] if scope else []
        return max(found, key=lambda x: x.line, default=None)

    def argument(self, name: str) -> ast.expr | None:
        """What the caller's line passes for a parameter."""
        call = self.caller.running if self.caller else None
        if name not in self.parameters or not isinstance(call, ast.Call):
            return None
        if keyword := next((x for x in call.keywords if x.arg == name), None):
            return keyword.value
        index = self.parameters.index(name) - (self.parameters[0] in ("self", "cls"))
        return call.args[index] if 0 <= index < len(call.args) else None

    def _evaluate(self, node: ast.AST | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                variables = self.frame.f_locals
                return variables[name] if name in variables else self.frame.f_globals[name]
            case ast.Attribute(owner, name):
                held = self._evaluate(owner)
                is_computed = isinstance(inspect.getattr_static(held, name, None), property)
                if not is_computed:  # which may change something, as spectral norm's weight does
                    return getattr(held, name)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return tuple(map(self._evaluate, items))
            case ast.Slice(lower, upper, step):
                return slice(*map(self._evaluate, (lower, upper, step)))
            case ast.Subscript(owner, index):
                container, key = self._evaluate(owner), self._evaluate(index)
                if isinstance(container, dict):
                    return container.get(key, UNKNOWN)
                if isinstance(container, tuple | list):
                    return container[key]
            case ast.UnaryOp(ast.USub(), operand):
                number = self._evaluate(operand)
                return -number if isinstance(number, float) else -self._integer(operand)
            case ast.BinOp(left, op, right):
                return _ARITHMETIC[type(op)](self._integer(left), self._integer(right))
            case ast.Call(ast.Attribute(owner, name), args) if name in _SIZE_METHODS:
                if isinstance(tensor := self._evaluate(owner), torch.Tensor):
                    return getattr(tensor, name)(*map(self._integer, args))
            case ast.Call(ast.Name(name), [only]) if name in _BUILTINS:
                given = self._evaluate(only)
                if isinstance(given, int | tuple | list) or (
                    name == "len" and torch.is_tensor(given)
                ):
                    return _BUILTINS[name](given)
        raise LookupError

    def _integer(self, node: ast.expr) -> int:
        if not isinstance(number := self._evaluate(node), int):
            raise LookupError
        return number


def innermost(error: BaseException) -> Activation | None:
    """The frame that raised the error, with its callers as far out as the traceback goes."""
    activation = None
    for entry in traceback_entries(error):
        if not is_machinery(entry.tb_frame.f_code):
            above = activation.site if activation else NOWHERE
            site = site_at(entry.tb_frame, entry.tb_lineno, entry.tb_lasti, above)
            activation = Activation(entry.tb_frame, site, activation)
    return activation


def _bindings(scope: ast.AST, name: str) -> Iterator[Binding]:
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Assign(targets, source):
                for target in targets:
                    yield from _bound(target, name, Binding(node.lineno, source, None))
            case ast.AnnAssign(target, _, ast.expr() as source) | ast.AugAssign(target, _, source):
                yield from _bound(target, name, Binding(node.lineno, source, None))
            case ast.For(target, source):
                yield from _bound(target, name, Binding(node.lineno, source, None, is_loop=True))
        if isinstance(node, _STATEMENTS) and not isinstance(node, _SCOPES | ast.ClassDef):
            yield from _bindings(node, name)


def _bound(target: ast.expr, name: str, whole: Binding) -> Iterator[Binding]:
    if isinstance(target, ast.Name) and target.id == name:
        yield whole
    items = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    for index, item in enumerate(items):
        if isinstance(whole.source, ast.Tuple) and len(whole.source.elts) == len(items):
            yield from _bound(item, name, whole._replace(source=whole.source.elts[index]))
        else:
            is_late = any(isinstance(x, ast.Starred) for x in items[:index])
            yield from _bound(item, name, whole._replace(position=index - len(items) * is_late))


@functools.lru_cache(maxsize=4)
def parsed(text: str) -> ast.Module | None:
    """The tree of a file's text, if it has one."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return None
