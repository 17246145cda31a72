"""Finds the sizes at which a model's Python would go another way, as at `if length > 512`.

Torch does not see two Python numbers being compared. So both are worked out from the source as its
line runs, and how their difference changes with a size tells where they meet.
"""

import ast
import functools
import linecache
import math
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from tensorscope.record.steps import Site
from tensorscope.torch_compat.internals import no_torch_function

_PURE_CALLS = ("len", "int", "float", "abs", "min", "max", "round", "ceil", "floor", "sqrt")
_PURE_METHODS = ("size", "numel", "nelement", "item", "abs", "min", "max", "sum", "mean", "std")
_PURE_NODES = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.Slice, ast.Tuple),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load),
)


class Condition(NamedTuple):
    """Two numbers on a line, of which it matters which is the larger, or whether they are equal."""

    site: Site
    left: float
    right: float
    is_equality: bool

    def turning(self, number: float) -> float | None:
        """What it takes to turn it in the place of this number. None if that is not one of its."""
        if number not in (self.left, self.right) or self.left == self.right:
            return None
        bound = self.right if number == self.left else self.left
        step = 1 if isinstance(number, int) else abs(bound) / 2 or 1
        return type(number)(bound + math.copysign(step * (not self.is_equality), bound - number))


# By the expression, and how often it has run before.
Conditions = Mapping[tuple[CodeType, int], Condition]


def conditions_at(frame: FrameType, site: Site) -> Iterator[tuple[CodeType, Condition]]:
    """Those of the line that this frame is about to run, each with its expression."""
    for code, is_equality in _by_line(site.file).get(site.line, ()):
        try:
            with no_torch_function():
                left, right = eval(code, frame.f_globals, frame.f_locals)
        except Exception:  # the line itself may skip it, as after `x is not None and`
            continue
        if {type(left), type(right)} <= {int, float} and math.isfinite(left - right):
            yield code, Condition(site, left, right, is_equality)


def turning_sizes(by_size: Mapping[int, Conditions], step: int) -> Iterator[tuple[Site, int]]:
    """For each condition that follows the size and has gone only one way, sizes that may turn it.

    They are the first past it, the one at it, and the first multiple of `step` past it.
    """
    for key, condition in {k: x for each in by_size.values() for k, x in each.items()}.items():
        margins = {size: x[key].left - x[key].right for size, x in by_size.items() if key in x}
        ranked = sorted(margins, key=lambda size: abs(margins[size]))
        near, far = ranked[0], ranked[-1]
        is_crossed = min(margins.values()) < 0 < max(margins.values())
        has_turned = not margins[near] if condition.is_equality else is_crossed
        in_order = [margins[size] for size in sorted(margins)]
        follows = sorted(in_order) in (in_order, in_order[::-1]) and margins[near] != margins[far]
        if has_turned or not follows:
            continue
        per_margin = (near - far) / (margins[near] - margins[far])
        at = near - margins[near] * per_margin
        sizes = [round(at)]
        if not condition.is_equality:
            past = at - math.copysign(1, margins[far]) * per_margin
            away = math.ceil if past > at else math.floor
            sizes = [away(round(past, 6)), *sizes, away(past / step) * step]
        yield from ((condition.site, x) for x in sizes if x > 0)


def _by_line(file: str) -> Mapping[int, list[tuple[CodeType, bool]]]:
    return _parsed(file, tuple(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parsed(file: str, lines: tuple[str, ...]) -> dict[int, list[tuple[CodeType, bool]]]:
    found: dict[int, list[tuple[CodeType, bool]]] = {}
    try:
        pending: list[ast.AST] = [ast.parse("".join(lines))]
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return found
    while pending:
        if _is_guard(node := pending.pop()):
            pending += getattr(node, "orelse", ())
            continue
        pending += ast.iter_child_nodes(node)
        for left, right, is_equality in _compared(node):
            pair = ast.Tuple([left, right], ast.Load())
            if all(map(_is_pure, ast.walk(pair))):
                assert isinstance(node, ast.expr)
                tree = ast.fix_missing_locations(ast.Expression(ast.copy_location(pair, node)))
                found.setdefault(node.lineno, []).append((compile(tree, file, "eval"), is_equality))
    return found


def _is_guard(node: ast.AST) -> bool:
    """Past it there is no result to compare."""
    is_raising = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
    return is_raising or isinstance(node, ast.Assert)


def _compared(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
    """Besides comparisons: limits, and the ways to count chunks, of which an example has one."""
    match node:
        case ast.Compare(first, ops, others):
            for left, op, right in zip([first, *others], ops, others, strict=False):
                if not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                    yield left, right, isinstance(op, ast.Eq | ast.NotEq)
        case (
            ast.Call(ast.Name("min" | "max"), [left, right])
            | ast.Call(ast.Name("range"), [_, left, right])
            | ast.Call(ast.Attribute(_, "ceil"), [ast.BinOp(left, ast.Div(), right)])
        ):
            yield left, right, False
        case ast.Call(ast.Attribute(owner, "split"), args, keywords):
            given = [*args, *(x.value for x in keywords), ast.Constant(0)]
            is_function = isinstance(owner, ast.Name) and owner.id == "torch"
            if len(given := given if is_function else [owner, *given]) > 2:
                size = ast.Call(ast.Attribute(given[0], "size", ast.Load()), [given[2]], [])
                yield size, given[1], False


def _is_pure(node: ast.AST) -> bool:
    """Whether it may be evaluated once more without any effect."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math" | "np"), name)):
            return name in _PURE_CALLS
        case ast.Call(ast.Attribute(ast.Name("self"))):  # `self.mean` may be a layer
            return False
        case ast.Call(ast.Attribute(_, name)):
            return name in _PURE_METHODS
    return isinstance(node, _PURE_NODES)
