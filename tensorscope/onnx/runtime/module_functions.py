"""The generated `forward`, split into a function for each call of one of the original's modules.

It works on the syntax tree, so each op keeps its line and columns in the source that users read.
What it adds has a name that starts with a dot, which no variable can have.
"""

import ast
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tqdm.auto import tqdm

from tensorscope.onnx.hierarchy.scopes import Calls, shared
from tensorscope.onnx.lowering.program import SourceNode

AT_NODE, CALL = ".at_node", ".call"
_LOAD = ast.Load()


@dataclass
class ModuleFunctions:
    """The functions split off `forward`. `.call(n, self, *inputs)` stands for `calls[n]`."""

    calls: list[tuple[Calls, ast.FunctionDef]] = field(default_factory=list)
    nodes: list[tuple[str, str]] = field(default_factory=list)  # each one's module and name


def split_by_module(forward: ast.FunctionDef, origins: Mapping[int, SourceNode]) -> ModuleFunctions:
    """Changes `forward`. Each node's inputs and outputs go through `.at_node(name, side, ...)`."""
    nodes = len({origin.name for origin in origins.values()})
    with tqdm(
        desc="Preparing", total=nodes, unit="node", delay=2, leave=False, disable=None
    ) as progress:
        splitter = _FunctionSplitter(forward, origins, progress.update)
        forward.body[:-1] = splitter.body(forward.body[:-1], (), "")
    return splitter.functions


@dataclass(frozen=True)
class _Dataflow:
    inputs: list[str]  # in the order in which they are read
    outputs: list[str]  # in the order in which they are assigned
    unread: list[str]


class _FunctionSplitter:
    def __init__(
        self,
        forward: ast.FunctionDef,
        origins: Mapping[int, SourceNode],
        advance: Callable[[], object],
    ) -> None:
        self.functions = ModuleFunctions()
        self._origins, self._advance = origins, advance
        # Noted before anything moves: each statement's own names, without those of its blocks.
        self._writes = {s: _assigned(s) for s in _statements(forward.body)}
        self._variables = {x.arg for x in forward.args.args[1:]}.union(*self._writes.values())
        self._reads = {s: self._read_by(s) for s in _statements(forward.body)}
        self._readers = collections.Counter(itertools.chain(*self._reads.values()))

    def body(self, statements: Sequence[ast.stmt], around: Calls, holder: str) -> list[ast.stmt]:
        """`around` are the calls that are open, and `holder` is the node whose block this is."""

        def next_call(statement: ast.stmt) -> Calls:
            origin = self._origins[statement.lineno]
            depth = len(shared([origin.scope, around]))
            is_inside = origin.name != holder and depth < len(origin.scope)
            return origin.scope[: depth + 1] if is_inside else ()

        written: list[ast.stmt] = []
        for calls, run in itertools.groupby(statements, next_call):
            if calls:
                written.append(self._call(list(run), calls))
                continue
            for name, lines in itertools.groupby(run, lambda x: self._origins[x.lineno].name):
                write = self._with_blocks if name == holder else self._node
                written += write(list(lines), around, name)
        return written

    def _call(self, statements: list[ast.stmt], calls: Calls) -> ast.stmt:
        flow, first, last = (
            self._flow(statements),
            _NodesAtLine.first(statements),
            _NodesAtLine.last(statements),
        )
        # A hook takes the first output, and what a module computes last is its result.
        outputs = flow.outputs[::-1] or flow.unread[-1:]
        function = first.function(["self", *flow.inputs])
        number = first.constant(len(self.functions.calls))
        self.functions.calls.append((calls, function))
        result = ast.Return(last.names(outputs, bare=True), **last.place)
        function.body = [*self.body(statements, calls, ""), result]
        call = first.call(CALL, number, *map(first.name, ["self", *flow.inputs]))
        return first.assign(outputs, call, bare=True)

    def _node(self, statements: list[ast.stmt], around: Calls, name: str) -> list[ast.stmt]:
        """An input that a hook replaces is put back afterwards, for its other readers."""
        flow, first, last = (
            self._flow(statements),
            _NodesAtLine.first(statements),
            _NodesAtLine.last(statements),
        )
        self.functions.nodes.append((around[-1].module if around else "", name))
        self._advance()
        outputs = flow.outputs + flow.unread
        held = f".held{first.number}" if _blocks(statements) else ".held"
        before = first.call(AT_NODE, *map(first.constant, (name, "input")), first.name(held))
        after = last.call(AT_NODE, *map(last.constant, (name, "output")), last.names(outputs))
        return [
            first.assign([held], first.names(flow.inputs), bare=True),
            first.assign(flow.inputs, before),
            *self._with_blocks(statements, around, name),
            last.assign([held if x in outputs else x for x in flow.inputs], last.name(held)),
            last.assign(outputs, after),
        ]

    def _with_blocks(self, statements: list[ast.stmt], around: Calls, name: str) -> list[ast.stmt]:
        for block in _blocks(statements):
            block[:] = self.body(block, around, name)
        return statements

    def _flow(self, statements: list[ast.stmt]) -> _Dataflow:
        inputs: dict[str, None] = {}
        assigned: dict[str, None] = {}
        inside: collections.Counter[str] = collections.Counter()
        for statement in _statements(statements):
            reads = self._reads[statement]
            inside.update(reads)
            inputs.update(dict.fromkeys(name for name in reads if name not in assigned))
            assigned.update(dict.fromkeys(self._writes[statement]))
        # What only a block assigns may stay unbound, so it counts only if something reads it.
        certain = [name for s in statements if not _blocks([s]) for name in self._writes[s]]
        outputs = [name for name in assigned if self._readers[name] > inside[name]]
        return _Dataflow(
            list(inputs), outputs, [name for name in certain if not self._readers[name]]
        )

    def _read_by(self, statement: ast.stmt) -> list[str]:
        parts = (x for x in ast.iter_child_nodes(statement) if isinstance(x, ast.expr))
        names = [x for x in _names(parts) if x.id in self._variables and type(x.ctx) is ast.Load]
        return [x.id for x in sorted(names, key=lambda x: x.col_offset)]


def _statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        for block in _blocks([statement]):
            yield from _statements(block)


def _blocks(statements: Iterable[ast.stmt]) -> list[list[ast.stmt]]:
    holders = (x for x in statements if isinstance(x, ast.If | ast.For | ast.While))
    return [block for holder in holders for block in (holder.body, holder.orelse)]


def _assigned(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.For):
        return [x.id for x in _names([statement.target])]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [x.id for x in _names(targets) if type(x.ctx) is ast.Store]


def _names(trees: Iterable[ast.AST]) -> Iterator[ast.Name]:
    return (x for tree in trees for x in ast.walk(tree) if type(x) is ast.Name)


class _NodesAtLine:
    """Makes syntax that stands at the start of one line. Parsing text would be far slower."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.place: dict[str, Any] = {"lineno": number, "col_offset": 0}

    @classmethod
    def first(cls, statements: Sequence[ast.stmt]) -> Self:
        return cls(statements[0].lineno)

    @classmethod
    def last(cls, statements: Sequence[ast.stmt]) -> Self:
        return cls(statements[-1].end_lineno or statements[-1].lineno)

    def constant(self, value: str | int) -> ast.expr:
        return ast.Constant(value, **self.place)

    def name(self, name: str, context: ast.expr_context = _LOAD) -> ast.expr:
        return ast.Name(name, context, **self.place)

    def names(
        self, names: Sequence[str], context: ast.expr_context = _LOAD, bare: bool = False
    ) -> ast.expr:
        """A tuple; with `bare`, a single name stands alone."""
        members = [self.name(name, context) for name in names]
        return members[0] if bare and len(names) == 1 else ast.Tuple(members, context, **self.place)

    def call(self, function: str, *args: ast.expr) -> ast.expr:
        return ast.Call(self.name(function), list(args), [], **self.place)

    def assign(self, names: Sequence[str], value: ast.expr, bare: bool = False) -> ast.stmt:
        return ast.Assign([self.names(names, ast.Store(), bare)], value, **self.place)

    def function(self, parameters: Sequence[str]) -> ast.FunctionDef:
        text = f"def forward({', '.join(parameters)}): pass"
        function = ast.increment_lineno(ast.parse(text), self.number - 1).body[0]
        assert isinstance(function, ast.FunctionDef)
        return function
