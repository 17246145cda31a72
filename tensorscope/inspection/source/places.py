"""Puts each frame of a site's path in its statement."""

import ast
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import CodeType

from tensorscope.inspection.source.files import SourceFile, source_of
from tensorscope.inspection.source.syntax import (
    C_CALLERS,
    COMPREHENSIONS,
    NO_STATEMENT,
    Statement,
    callee_name,
    start_of,
)
from tensorscope.record.steps import Site

_COMPREHENSION_CODE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# Torch's Python functions and decorators that return what the code under them does.
_ONE_OP = frozenset({"sigmoid", "tanh", "pad_sequence", "checkpoint"})
_ONE_OP |= {"unique", "unique_consecutive", "meshgrid"}
_ONE_OP |= {f"{x}max_pool{n}d" for x in ("", "adaptive_", "fractional_") for n in (1, 2, 3)}
_DECORATORS = frozenset({"no_grad", "enable_grad", "inference_mode", "autocast", "compile"})
_DECORATORS |= {"staticmethod", "classmethod", "property", "disable", "custom_fwd"}

Span = tuple[int | None, int | None, int | None, int | None]


@dataclass(frozen=True, eq=False)
class Place:
    """Where one frame was when an op ran or a module was called.

    Attributes:
        node: The expression that it was evaluating. None if there is no source.
        order: It grows while a statement runs once.
        comprehensions: Those that the expression is in. Their frames count as their statement's.
        is_direct: Whether the expression's value is what the op or call that it led to returned.
        names: The variables that the expression may hand over as they are.
    """

    site: Site
    code: CodeType | None
    statement: Statement
    node: ast.AST | None
    order: tuple[int, ...]
    comprehensions: frozenset[ast.AST] = frozenset()
    is_direct: bool = False
    names: frozenset[str] = frozenset()

    @functools.cached_property
    def returns(self) -> bool:
        """Whether its frame is a call of its statement's function, and one that gives a value."""
        code, function = self.code, self.statement.function
        if code is None or function is None or code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR):
            return False
        first = next(iter(getattr(function, "decorator_list", [])), function)
        is_named = code.co_name == getattr(function, "name", "<lambda>")
        return is_named and code.co_firstlineno == start_of(first)[0]


class Places:
    """Reads each file once, and only if it is asked for a place in it."""

    def __init__(self, sites: Iterable[Site]) -> None:
        """`sites` are all that the run has, with their callers."""
        self._ran: dict[str, dict[int, CodeType]] = {}
        for site in sites:
            if site.code is not None and site.code.co_name != "<op>":
                self._ran.setdefault(site.file, {})[id(site.code)] = site.code
        self._files: dict[str, SourceFile | None] = {}
        self._spans: dict[int, list[Span]] = {}
        self._places: dict[int, Place] = {}

    def file(self, name: str) -> SourceFile | None:
        if name not in self._files:
            self._files[name] = source_of(name, self._ran.get(name, {}).values())
        return self._files[name]

    def below(self, site: Site, start: Site | None, wanted: Callable[[Site], bool]) -> list[Place]:
        """The frames from the one that `start` called down to `site`; none if none is wanted."""
        path = list(site.path())
        if start is not None and start.file:
            ends = [i for i, x in enumerate(path) if x is start]
            ends = ends or [i for i, x in enumerate(path) if x == start]  # a rerun's are copies
            path = path[: ends[0]] if ends else []
        if not any(map(wanted, path)):
            return []
        places: list[Place] = []
        for place in map(self.of, reversed(path)):
            outer = places[-1] if places else None
            if outer and place.code and place.code.co_name in _COMPREHENSION_CODE:
                if outer.statement is place.statement:
                    places[-1] = replace(place, code=outer.code, order=outer.order + place.order)
                    continue
            elif outer and outer.site.indirect and _is_only_decorated(outer, place):
                places[-1] = replace(outer, is_direct=True)
            places.append(place)
        return places

    def of(self, site: Site) -> Place:
        if id(site) not in self._places:
            self._places[id(site)] = self._place(site)
        return self._places[id(site)]

    def _place(self, site: Site) -> Place:
        code, order = site.code, (site.offset,)
        file = self.file(site.file) if id(code) in self._ran.get(site.file, ()) else None
        if code is None or file is None:
            return Place(site, code, NO_STATEMENT, None, order)
        if id(code) not in self._spans:
            self._spans[id(code)] = list(code.co_positions())
        span = self._spans[id(code)][site.offset // 2]
        node = None if None in span else file.syntax.node_at(*span)  # type: ignore[arg-type]
        if node is None:
            return Place(site, code, NO_STATEMENT, None, order)
        *inside, holder = file.syntax.holders(node, "<lambda>" in code.co_qualname)
        loops = frozenset(x for x in inside[1:] if isinstance(x, COMPREHENSIONS))
        statement = file.syntax.statement(holder)
        parts = (*ast.iter_child_nodes(node), getattr(getattr(node, "func", None), "value", None))
        names = frozenset(x.id for x in parts if isinstance(x, ast.Name))
        return Place(site, code, statement, node, order, loops, _is_direct(site, node), names)


def _is_direct(site: Site, node: ast.AST) -> bool:
    name = callee_name(node)
    if site.indirect:
        return name in _ONE_OP
    if isinstance(node, ast.Call) and name in C_CALLERS:
        return isinstance(node.func, ast.Attribute) and ast.unparse(node.func) != "functools.reduce"
    if isinstance(node, ast.Compare) and any(isinstance(x, ast.In | ast.NotIn) for x in node.ops):
        return False
    is_iterated = isinstance(node, ast.For | ast.Tuple | ast.List | ast.Starred)
    return not (is_iterated or isinstance(node, COMPREHENSIONS))


def _is_only_decorated(caller: Place, callee: Place) -> bool:
    decorators = getattr(callee.statement.function, "decorator_list", [])
    names = {callee_name(x) or getattr(x, "id", None) or getattr(x, "attr", "") for x in decorators}
    is_named = callee.code is not None and callee.code.co_name == callee_name(caller.node)
    return is_named and bool(names) and names <= _DECORATORS
