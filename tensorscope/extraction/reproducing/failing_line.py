"""An error that no op raised, as the user's own line with plain values for their objects."""

import ast
import builtins
import copy
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.extraction.reproducing.stubs import is_importable
from tensorscope.extraction.torch_calls import TorchCallWriter, torch_path
from tensorscope.record.steps import Site
from tensorscope.tracing.source import expression, place

_DATA = (torch.Tensor, tuple, list, dict, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class FailingLine:
    """The user's line that raised, with a placeholder for each value that it read."""

    tree: ast.AST
    values: dict[str, Any]  # by their placeholders in the tree

    def lines(self, writer: TorchCallWriter) -> list[str]:
        tree = _Literals(self.values, writer).visit(copy.deepcopy(self.tree))
        return ast.unparse(tree).splitlines()


@dataclass
class _Literals(ast.NodeTransformer):
    """Puts values in as syntax and not as text, so that `n ** 2` stays a square for n = -1."""

    values: dict[str, Any]
    writer: TorchCallWriter

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self.values:
            return node
        value, writer = self.values[node.id], self.writer
        is_size = type(value) is torch.Size
        code = writer.call("torch.Size", list(value)) if is_size else writer.literal(value)
        return ast.parse(code, mode="eval").body


def failing_line(frame: FrameType, site: Site, freeze: Callable[[Any, str], Any]) -> FailingLine:
    """`freeze` is given each value with its text, and puts variables in place of its tensors."""
    node = expression(site)
    if node is None:
        raise ReplayError(
            f"No op raised this error, and the source of {place(site)} is not available."
        )
    tree = _enclosing_comprehension(node, site, frame) or _runnable(node, site)
    substitution = _Substitution(frame.f_globals | frame.f_locals, freeze)
    tree = (
        substitution.visit(tree) if isinstance(tree, ast.Name) else substitution.generic_visit(tree)
    )
    return FailingLine(tree, substitution.values)


def _enclosing_comprehension(node: Any, site: Site, frame: FrameType) -> ast.AST | None:
    """From Python 3.12, a comprehension's variables are gone once an error has left it."""
    lost = _names(node) - set(frame.f_locals)
    for outer in ast.walk(ast.parse("".join(linecache.getlines(site.file)))):
        if isinstance(outer, ast.ListComp | ast.SetComp | ast.DictComp):
            start, end = (outer.lineno, outer.col_offset), (outer.end_lineno, outer.end_col_offset)
            encloses = start <= (node.lineno, node.col_offset) < end
            if encloses and any(lost & _names(x.target) for x in outer.generators):
                return outer
    return None


def _names(tree: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}


def _runnable(node: ast.AST, site: Site) -> ast.AST:
    """The expression that failed; but a check is a whole statement, and so is an unpacking."""
    module = ast.parse("".join(linecache.getlines(site.file)))
    start = (getattr(node, "lineno", 0), getattr(node, "col_offset", 0))
    *_, parent, statement = (
        module,
        module,
        *(
            x
            for x in ast.walk(module)
            if isinstance(x, ast.stmt)
            and (x.lineno, x.col_offset) <= start < (x.end_lineno or 0, x.end_col_offset or 0)
        ),
    )
    if isinstance(statement, ast.Raise):
        raising = ast.Raise(statement.exc)
        is_guard = isinstance(parent, ast.If) and statement in parent.body
        return ast.If(parent.test, [raising], []) if is_guard else raising  # type: ignore[attr-defined]
    is_target = isinstance(getattr(node, "ctx", None), ast.Store)
    if isinstance(statement, ast.Assert) or is_target or isinstance(node, ast.stmt):
        for block in ("body", "orelse"):
            if getattr(statement, block, None):
                setattr(statement, block, [ast.Pass()] if block == "body" else [])
        return statement
    return copy.deepcopy(node)


class _Substitution(ast.NodeTransformer):
    """Names become their values. So does whatever is reached through one of the user's objects,
    such as `self.config.width` or `self.block(x)`, which is run again to that end."""

    def __init__(self, scope: dict[str, Any], freeze: Callable[[Any, str], Any]) -> None:
        self.values: dict[str, Any] = {}
        self._scope, self._freeze = scope, freeze

    def visit(self, node: ast.AST) -> Any:
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript | ast.Call):
            root = root.func if isinstance(root, ast.Call) else root.value
        is_read = isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", 0), ast.Store)
        if not (is_read and isinstance(root, ast.Name) and root.id in self._scope):
            return self.generic_visit(node)
        if root is not node and _is_portable(self._scope[root.id]):
            return self.generic_visit(node)
        text = ast.unparse(node)
        try:
            value = eval(f"({text})", dict(self._scope))
        except Exception:  # it is the part that fails, or uses a comprehension's variable
            return self.generic_visit(node)
        if getattr(builtins, text, ...) is value:
            return node
        key = f"<{len(self.values)}>"
        self.values[key] = self._freeze(value, text.removeprefix("self."))
        return ast.Name(key, ast.Load())


def _is_portable(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_importable(value)
    if type(value) in _DATA or isinstance(value, torch.Tensor | torch.Size):
        return True
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    return callable(value) and torch_path(value) is not None
