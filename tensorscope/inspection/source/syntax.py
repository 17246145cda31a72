"""What the syntax of a statement says: what it computes, what it binds, and what can run next."""

from __future__ import annotations

import ast
import builtins
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

Parents = Mapping[ast.AST, ast.AST]

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
PATTERNS = (ast.Tuple, ast.List)  # the targets that unpack
# Written in C, so they leave no frame, and may call their arguments any number of times.
C_CALLERS = frozenset(vars(builtins)) | {"reduce"}

_MAX_LOOKUPS = 16  # in a row, of which generated code can have thousands
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)
_SIMPLE = (*_ASSIGNMENTS, ast.AugAssign, ast.Expr, ast.Assert, ast.Pass, ast.Delete)
_MUTATORS = frozenset(x for kind in (list, dict) for x in vars(kind)) - {"copy", "index", "count"}
_LOOKUPS = (ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.List, ast.Constant, ast.UnaryOp)


class Statement:
    """A statement, the header of a compound one, or the body of a lambda.

    Attributes:
        node: Its syntax.
        value: The expression whose value is its result, if it has one.
        target: What it assigns that to.
        around: The compound statements that hold it in its function, from the inside out.
        loops: Those of them, and itself, that can make it run again.
        function: The function that it is in. None outside any.
    """

    def __init__(self, node: ast.AST, syntax: Syntax) -> None:
        self.node, self.syntax = node, syntax
        self.value = _value_of(node)
        self.target: ast.expr | None = getattr(node, "targets", [None])[0]
        if isinstance(node, ast.AnnAssign | ast.AugAssign):
            self.target = node.target
        self.around: list[ast.AST] = []
        self.function: ast.AST | None = node
        while not isinstance(self.function, ast.Lambda) or self.function is not node:
            self.function = syntax.parents.get(self.function)
            if self.function is None or isinstance(self.function, FUNCTIONS):
                break
            self.around.append(self.function)
        self.loops = frozenset(x for x in self.around if isinstance(x, _LOOPS))
        if isinstance(node, ast.While):
            self.loops |= {node}
        self.is_return = isinstance(node, ast.Return | ast.Lambda)
        self.is_in_try = any(map(_catches, self.around))

    @functools.cached_property
    def binds(self) -> frozenset[str]:
        """The variables that it assigns, deletes or changes in place."""
        names = {in_place_target(self.node)}
        for node in _header(self.node):
            if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                name = node.value if isinstance(node, ast.Subscript | ast.Attribute) else node
                names.add(name.id if isinstance(name, ast.Name) else "")
            elif isinstance(node, ast.MatchAs | ast.MatchStar):
                names.add(node.name or "")
        return frozenset(names - {""})

    @functools.cached_property
    def shares(self) -> frozenset[str]:
        """The variables whose list or dict it may change, or hand to other code that can."""
        parents, names = self.syntax.parents, set()
        for node in _header(self.node):
            if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
                continue
            user = outer = parents[node]
            while isinstance(outer, ast.Subscript) and isinstance(outer.ctx, ast.Load):
                outer = parents[outer]
            is_alias = isinstance(user, ast.Assign) and not isinstance(user.targets[0], ast.Tuple)
            is_passed = isinstance(user, ast.Call | ast.keyword) and not _only_reads(user)
            is_stored = isinstance(outer, ast.Subscript) and outer is not user
            if is_alias or is_passed or is_stored or getattr(outer, "attr", "") in _MUTATORS:
                names.add(node.id)
        return frozenset(names)

    @functools.cached_property
    def can_be_skipped(self) -> bool:
        """Whether a call of its function can return without having run it."""
        returns = (x for x in self.syntax.body_of(self.function) if x.is_return)
        is_in_branch = any(isinstance(x, ast.If | ast.Match) for x in self.around)
        return is_in_branch or any(start_of(x.node) < start_of(self.node) for x in returns)

    @functools.cached_property
    def exits(self) -> list[Statement | None]:
        """The returns that can come next. None stands for the end of the function's body."""
        if self.is_return or self.function is None:
            return [self] * self.is_return
        returns = (x for x in self.syntax.body_of(self.function) if x.is_return)
        found: list[Statement | None] = [x for x in returns if self.can_reach(x)]
        return found if self._must_leave([*self.around, self.function]) else [*found, None]

    def binders(self, name: str) -> list[Statement]:
        """The statements of its function, or at its file's top level, that bind this variable."""
        return [x for x in self.syntax.body_of(self.function) if name in x.binds]

    def is_local(self, name: str) -> bool:
        parameters = ast.walk(getattr(self.function, "args", self.node))
        return any(getattr(x, "arg", "") == name for x in parameters) or bool(self.binders(name))

    def is_volatile(self, name: str) -> bool:
        """Whether a call, or a part of this very statement, may rebind the variable."""
        walruses = (x.target.id for x in _header(self.node) if isinstance(x, ast.NamedExpr))
        return name in walruses or name in self.syntax.declared(self.function)

    def may_alter_before(self, name: str, reader: Statement) -> bool:
        """Whether the list or dict that this has bound may have changed by the time of `reader`."""
        sharers = (x for x in self.syntax.body_of(self.function) if name in x.shares)
        return any(self.can_reach(x) and x.can_reach(reader) for x in sharers)

    def can_reach(self, other: Statement) -> bool:
        """Whether `other` can run after this in the same call. In doubt, it can."""
        if self.function is not other.function:
            return False
        if self.is_return:
            return any(getattr(x, "finalbody", None) for x in self.around)
        if self.loops & other.loops or self.node in other.around:
            return True
        if start_of(other.node) <= start_of(self.node):
            return False
        apart = [x for x in self.around if x not in other.around]
        common = next((x for x in self.around if x in other.around), None)
        if isinstance(common, ast.Try):
            return True
        if isinstance(common, ast.If | ast.Match):
            theirs = [other.node, *other.around][other.around.index(common)]
            ours = [self.node, *apart][-1]
            if isinstance(common, ast.Match) or (ours in common.body) != (theirs in common.body):
                return False
        return not self._must_leave(apart)

    def lookups_until(self, following: Statement) -> list[Statement]:
        """The assignments such as `q, k = pair`, which need no op, that have run in between."""
        is_certain = isinstance(self.node, _SIMPLE) and not self.is_in_try
        found = self.syntax.lookups(self.syntax.after(self.node)) if is_certain else []
        if following in found:
            return found[: found.index(following)]
        for node in reversed([following.node, *following.around]):
            is_entered = node is not self.node or isinstance(node, _SIMPLE)  # again, in a loop
            if node not in self.around and node not in self.loops and is_entered:
                before = following.syntax.before(node)
                since = itertools.takewhile(lambda x: x is not self.node, before)
                found += following.syntax.lookups(since)[::-1]
        return list(dict.fromkeys(found))

    def _must_leave(self, holders: Sequence[ast.AST]) -> bool:
        """Whether it has returned or raised by the end of the last of these."""
        nodes = [self.node, *holders]
        return any(_leaves(self.syntax.after(x)) for x in nodes[:-1]) or _leaves([self.node])


class Syntax:
    """The syntax tree of one file, with what leads from a place in the bytecode into it."""

    def __init__(self, tree: ast.Module) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self._tree = tree
        self._by_end: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
        self._statements: dict[ast.AST, Statement] = {}
        self._bodies: dict[ast.AST | None, list[Statement]] = {}
        self._blocks: dict[ast.AST, tuple[list[ast.stmt], int]] = {}
        self._indexed: set[ast.AST] = set()
        self._functions: list[ast.FunctionDef | ast.AsyncFunctionDef] = []
        self._declared: dict[ast.AST | None, set[str]] = {}
        self._index(tree)

    def node_at(self, first: int, last: int, start: int, end: int) -> ast.AST | None:
        """The innermost node with this span, as `co_positions` gives it."""
        for function in self._functions:  # which grows with those that are nested
            if function not in self._indexed and function.lineno <= first <= _end(function):
                self._index(function)
        # A method call that is spread over lines starts, for the compiler, at the method's name.
        nodes = [x for x in self._by_end.get((last, end), []) if start_of(x) <= (first, start)]
        return max(nodes, key=lambda x: (start_of(x), isinstance(x, ast.expr)), default=None)

    def holders(self, node: ast.AST, in_lambda: bool) -> list[ast.AST]:
        """The node and those round it, up to its statement, or to the lambda that is running."""
        nodes = [node]
        while not isinstance(nodes[-1], ast.stmt):
            nodes.append(self.parents[nodes[-1]])
            if in_lambda and isinstance(nodes[-1], ast.Lambda):
                break
        return nodes

    def statement(self, node: ast.AST) -> Statement:
        if node not in self._statements:
            self._statements[node] = Statement(node, self)
        return self._statements[node]

    def after(self, node: ast.AST) -> Iterator[ast.stmt]:
        """The rest of its block."""
        block, position = self._blocks.get(node, ([], 0))
        return map(block.__getitem__, range(position + 1, len(block)))

    def before(self, node: ast.AST) -> Iterator[ast.stmt]:
        """The start of its block, backwards."""
        block, position = self._blocks.get(node, ([], 0))
        return map(block.__getitem__, reversed(range(position)))

    def lookups(self, neighbours: Iterator[ast.stmt]) -> list[Statement]:
        """Those of these that come before the first that could call anything, or branch."""
        found = []
        for node in itertools.islice(neighbours, _MAX_LOOKUPS):
            if not isinstance(node, _ASSIGNMENTS) or node.value is None:
                break
            if all(isinstance(x, _LOOKUPS) for x in _expressions(node.value)):
                found.append(self.statement(node))
            elif not _reads_sizes(node.value):
                break
        return found

    def body_of(self, function: ast.AST | None) -> list[Statement]:
        """Its statements at any depth, without those of the functions that it defines."""
        if function not in self._bodies:
            nodes = (x for x in _walk(function or self._tree) if isinstance(x, ast.stmt))
            self._bodies[function] = list(map(self.statement, nodes))
        return self._bodies[function]

    def declared(self, function: ast.AST | None) -> set[str]:
        """The names that are `global` or `nonlocal` in it, or in a function that it defines."""
        if function not in self._declared:
            names = self._declared[function] = set()
            for node in _walk(function or self._tree):
                if isinstance(node, ast.Global | ast.Nonlocal):
                    names.update(node.names)
                elif isinstance(node, ast.FunctionDef):
                    names |= self.declared(node)
        return self._declared[function]

    def _index(self, root: ast.AST) -> None:
        """Most of a library's functions never run, so each is indexed when it is first met."""
        self._indexed.add(root)
        pending = [root]
        while pending:
            parent = pending.pop()
            for _, block in ast.iter_fields(parent):
                if isinstance(block, list) and block and isinstance(block[0], ast.stmt):
                    self._blocks |= {x: (block, i) for i, x in enumerate(block)}
            for node in ast.iter_child_nodes(parent):
                self.parents[node] = parent
                if isinstance(node, ast.expr | ast.stmt):
                    self._by_end.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    self._functions.append(node)
                else:
                    pending.append(node)


def callee_name(node: ast.AST | None) -> str:
    """`relu` for `relu(x)`, `F.relu(x)` and `x.relu()`. Empty for what is no call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def in_place_target(node: ast.AST) -> str:
    """`x` for the statements `x.mul_(2).add_(1)` and `x.append(y)`."""
    inner = node.value if isinstance(node, ast.Expr) else None
    while isinstance(inner, ast.Call) and isinstance(inner.func, ast.Attribute):
        if not (inner.func.attr.endswith("_") or inner.func.attr in _MUTATORS):
            break
        if isinstance(inner := inner.func.value, ast.Name):
            return inner.id
    return ""


def start_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _value_of(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr="append"), [value])):
            return value
        case ast.Expr(ast.Yield(value)) | ast.Expr(value) | ast.Return(value):
            return value
        case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.Lambda(body=value):
            return value
        case ast.If(value) | ast.While(value) | ast.Assert(value) | ast.For(iter=value):
            return value
    return node if isinstance(node, ast.AugAssign) else None


def _catches(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any(callee_name(x.context_expr) in ("suppress", "raises") for x in node.items)
    return isinstance(node, ast.Try) and bool(node.handlers)


def _only_reads(call: ast.AST) -> bool:
    return callee_name(call) in C_CALLERS | {"cat", "stack"}


def _leaves(block: Iterator[ast.stmt] | Sequence[ast.AST]) -> bool:
    """Whether every way through these statements returns or raises."""
    for node in block:
        if isinstance(node, ast.Return | ast.Raise):
            return True
        if isinstance(node, ast.If) and _leaves(node.body) and _leaves(node.orelse):
            return True
        if isinstance(node, ast.With) and _leaves(node.body):
            return True
        if isinstance(node, ast.Try) and all(
            map(_leaves, [node.body, *(x.body for x in node.handlers)])
        ):
            return True
    return False


def _walk(root: ast.AST) -> Iterator[ast.AST]:
    pending = list(ast.iter_child_nodes(root))[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*FUNCTIONS, ast.expr)):
            pending += list(ast.iter_child_nodes(node))[::-1]


def _header(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement, without its blocks or what has variables of its own."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.Lambda | ast.comprehension):
            yield child
            yield from _header(child)


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    return (x for x in ast.walk(node) if isinstance(x, ast.expr))


def _reads_sizes(node: ast.AST) -> bool:
    return callee_name(node) in ("size", "dim", "len")


NO_STATEMENT = Statement(ast.Pass(), Syntax(ast.Module([], [])))
