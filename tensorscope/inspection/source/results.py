"""Works out the value of an expression in one visit of its statement.

An op's outputs and what a module returned are in the record. All else follows from those by the
rules of Python, and is None where they leave room for doubt.
"""

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator

from tensorscope.inspection.source.op_results import result_of, writes_of
from tensorscope.inspection.source.places import Place
from tensorscope.inspection.source.syntax import (
    C_CALLERS,
    Statement,
    callee_name,
    in_place_target,
)
from tensorscope.inspection.source.visits import Activation, Event, Visit
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.op_traits import EXPOSING, VALUE_READS
from tensorscope.record.steps import ModuleCall, Opaque, Returned, Step, Value
from tensorscope.tracing.returns import NONE

UNKNOWN = Opaque("?")

# The visits that are searched for a variable, or a long loop would take quadratic time.
_MAX_VISITS, _MAX_READERS = 400, 40
# Functions of Python and of torch.distributions that run several ops, and return the last's result.
_END_WITH_RESULT = {"sum", "abs", "pow", "round", "reduce"}
_END_WITH_RESULT |= {"sample", "rsample", "log_prob", "entropy", "cdf", "icdf", "kl_divergence"}
_GIVE_NO_TENSOR = VALUE_READS | EXPOSING | C_CALLERS | {"size", "dim", "numel", "get", "pop"}
_PATTERNS = (ast.Tuple, ast.List)
_PAIR = {"values": 0, "indices": 1}


class Results:
    """The values of the expressions of one run."""

    def __init__(self, activations: Iterable[Activation], steps: Iterable[Step]) -> None:
        self._writes = writes_of(steps)
        self._seen: set[Statement] = set()
        for visit in itertools.chain.from_iterable(x.visits for x in activations):
            self._seen.add(statement := visit.statement)
            if not visit.events or type(statement.target) in _PATTERNS:
                continue
            place, source = visit.events[-1]  # most statements end with an op that is their value
            if type(source) is Step and place.node is statement.value and place.is_direct:
                visit.result = result if type(result := result_of(source)) is Value else None
        self._unseen_binder = functools.cache(self._has_unseen_binder)
        self._binders = functools.cache(Statement.binders)
        self._is_volatile = functools.cache(Statement.is_volatile)
        self._may_alter = functools.cache(Statement.may_alter_before)
        self._exits: dict[Activation, tuple[Visit, Returned | None] | None] = {}

    def of_statement(self, visit: Visit) -> Returned | None:
        """What it assigned, returned or tested."""
        if visit.result is None:
            visit.result = self._of_statement(visit)
        return visit.result

    def _of_statement(self, visit: Visit) -> Returned | None:
        statement = visit.statement
        if statement.value is None:
            return None
        if visit.events and (last := visit.events[-1])[0].node is statement.value:
            result = self._of_event(last)
        elif type(statement.value) is ast.Name and not visit.is_cut:
            result = self._variable(statement.value.id, visit)
        else:
            result = self.of(statement.value, visit)
        if type(result) is Value:
            if type(statement.target) not in _PATTERNS:
                return result
            result = _rows(visit)
        if visit.is_cut:
            return result
        call = visit.activation.module_call
        if statement.is_return and call is not None:
            return call.returned
        target = statement.target
        return result if target is None else self._completed(result, target, visit)

    def of(self, node: ast.AST, visit: Visit) -> Returned | None:
        for event in reversed(visit.events):
            if event[0].node is node:
                return self._of_event(event)
        return None if visit.is_cut else self._of_syntax(node, visit)

    def each(self, node: ast.AST, visit: Visit) -> list[Returned | None]:
        """Its values in a visit: several in a comprehension, none if it led to no op."""
        events = [x for x in visit.events if x[0].node is node]
        is_repeated = all(place.is_direct and place.comprehensions for place, _ in events)
        return list(map(self._of_event, events if is_repeated else events[-1:]))

    def exit_of(self, activation: Activation) -> tuple[Visit, Returned | None] | None:
        """The visit of the return that ended it, and its value. None if that cannot be told."""
        if activation not in self._exits:
            self._exits[activation] = self._exit(activation)
        return self._exits[activation]

    def _exit(self, activation: Activation) -> tuple[Visit, Returned | None] | None:
        last = activation.visits[-1]
        if activation.is_cut or not activation.place.returns:
            return None
        if last.statement.is_return:
            return last, self.of_statement(last)
        if activation.may_have_raised:
            return None
        exits, moment = last.statement.exits, (activation, last.position + 1, last.end)
        if len(exits) == 1:
            visit = Visit(exits[0], *moment, [], activation.doubt) if exits[0] else None
            return (visit, self._of_statement(visit)) if visit else None
        if (call := activation.module_call) is None or call.returned is NONE:
            return None
        visits = (Visit(x, *moment, [], activation.doubt) for x in exits if x)
        fitting = [
            x for x in visits if (node := x.statement.value) and self.of(node, x) == call.returned
        ]
        return (fitting[0], call.returned) if len(fitting) == 1 else None

    def _of_event(self, event: Event) -> Returned | None:
        place, source = event
        if isinstance(source, Step):
            return (
                result_of(source) if place.is_direct or _ends_with_result(place, source) else None
            )
        if isinstance(source, ModuleCall):
            return source.returned if place.is_direct else None
        code = source.place.code
        if place.is_direct or (
            code and code.co_name == callee_name(place.node) and not place.site.indirect
        ):
            ended = self.exit_of(source)
            return ended and ended[1]
        return None

    def _of_syntax(self, node: ast.AST, visit: Visit) -> Returned | None:
        """The value of an expression that ran no op itself."""
        match node:
            case ast.Name(name):
                return self._variable(name, visit)
            case ast.Tuple(items) | ast.List(items):
                if not any(isinstance(x, ast.Starred) for x in items):
                    return tuple(self.of(x, visit) or UNKNOWN for x in items)
            case ast.Constant(constant):
                return NONE if constant is None else Opaque(type(constant).__name__)
            case ast.Dict(keys, values):
                names = [x.value for x in keys if isinstance(x, ast.Constant)]
                if len(names) == len(keys):
                    members = (self.of(x, visit) or UNKNOWN for x in values)
                    return dict(zip(map(str, names), members, strict=True))
            case ast.Subscript(whole, index):
                return _member(self.of(whole, visit), _literal(index))
            case ast.Attribute(whole, name):
                members_of = self.of(whole, visit)
                is_pair = isinstance(members_of, tuple) and len(members_of) == len(_PAIR)
                return _member(members_of, _PAIR.get(name) if is_pair else name)
            case ast.NamedExpr(value=value) | ast.Await(value):
                return self.of(value, visit)
            case ast.IfExp(_, chosen, other):
                ran = next((x for x in (chosen, other) if _has_event(x, visit)), None)
                return self.of(ran, visit) if ran else None
            case ast.BoolOp(values=[*_, last]) if _has_event(last, visit):
                return self.of(last, visit)
            case ast.ListComp() | ast.GeneratorExp():
                return self._elements(node, visit)
            case ast.Call(ast.Name("tuple" | "list"), [ast.GeneratorExp() as inner]):
                return self._elements(inner, visit)
        return None

    def _elements(self, node: ast.ListComp | ast.GeneratorExp, visit: Visit) -> Returned | None:
        events = [x for x in visit.events if x[0].node is node.elt]
        if visit.may_be_several or any(not x[0].is_direct or _may_be_silent(x) for x in events):
            return None
        is_all = isinstance(node, ast.ListComp) or node is not visit.statement.value
        if not (is_all or isinstance(visit.statement.target, _PATTERNS)):
            return None  # a generator, which runs where it is read
        return tuple(self._of_event(x) or UNKNOWN for x in events) or None

    def _variable(self, name: str, visit: Visit) -> Returned | None:
        """Its value as the visit began."""
        if self._is_volatile(visit.statement, name):
            return None
        if not self._binders(visit.statement, name):  # as of most parameters
            reads = (_read(name, x) for x in visit.activation.visits[:_MAX_READERS])
            return self._at(visit.time, next(filter(None, reads), None))
        earlier = reversed(range(max(visit.position - _MAX_VISITS, 0), visit.position))
        for binder in map(visit.activation.visits.__getitem__, earlier):
            if name in binder.statement.binds:
                found = self._as_bound(name, binder)
                strictly = type(found) is not Value  # `outputs += (x,)` needs no op
                is_unsure = self._unseen_binder(name, binder.statement, visit.statement, strictly)
                if strictly and self._may_alter(binder.statement, name, visit.statement):
                    return None
                if is_unsure or (binder.statement.loops and _may_run_unseen(binder, name)):
                    return None
                return self._at(visit.time, found) if self._writes else found
        return None

    def _at(self, time: int, result: Returned | None) -> Returned | None:
        """A tensor after the writes until then, be they under another name or in a callee."""
        while type(result) is Value and (write := self._writes.get(result)) and write.index < time:
            result = write.outputs[0]
        return result

    def _as_bound(self, name: str, visit: Visit) -> Returned | None:
        node, target = visit.statement.node, visit.statement.target
        if type(target) is ast.Name and target.id == name:
            return visit.result or self.of_statement(visit)
        if in_place_target(node) == name:
            is_op = callee_name(getattr(node, "value", None)).endswith("_")
            return self.of_statement(visit) if is_op else None
        if target is None:
            return None
        is_written = isinstance(target, ast.Subscript) and getattr(target.value, "id", "") == name
        return (
            written_tensor(visit) if is_written else _bound(name, target, self.of_statement(visit))
        )

    def _completed(self, result: Returned | None, target: ast.AST, visit: Visit) -> Returned | None:
        """What is not known of an assignment may show when its variables are read."""
        if isinstance(target, ast.Name):
            is_known = result is not None and result is not UNKNOWN
            return result if is_known else self._as_read(target.id, visit)
        if not isinstance(target, _PATTERNS):
            return result
        members = tuple(result.values()) if isinstance(result, dict) else result or _rows(visit)
        if any(isinstance(x, ast.Starred) for x in target.elts):
            return members
        if not isinstance(members, tuple) or len(members) != len(target.elts):
            members = (UNKNOWN,) * len(target.elts)
        pairs = zip(members, target.elts, strict=True)
        return tuple(self._completed(member, x, visit) or UNKNOWN for member, x in pairs)

    def _as_read(self, name: str, visit: Visit) -> Returned | None:
        """The value that a visit gave a variable, if an op takes it before it is bound again."""
        if self._is_volatile(visit.statement, name):
            return None
        visits = visit.activation.visits
        for later in visits[visit.position + 1 : visit.position + 1 + _MAX_READERS]:
            if self._unseen_binder(name, visit.statement, later.statement, strictly=True):
                return None
            if found := _read(name, later):
                made = -1 if found.step is None else found.step
                may_be_old = visit.statement.is_in_try and made < visit.time  # if it raised
                return None if may_be_old or made >= visit.end else found
            if name in later.statement.binds:
                return None
        call, exits = visit.activation.module_call, visits[-1].statement.exits
        if call and len(visits) - visit.position <= _MAX_READERS and len(exits) == 1 and exits[0]:
            last = exits[0]
            if last.value and not self._unseen_binder(name, visit.statement, last, strictly=True):
                return _bound(name, last.value, call.returned)
        return None

    def _has_unseen_binder(
        self, name: str, first: Statement, last: Statement, strictly: bool
    ) -> bool:
        """Whether a statement that runs no op may have bound the variable between these two."""
        return any(
            (x not in self._seen or isinstance(x.node, ast.For))  # which binds at each iteration
            and (first.can_reach(x) or x.node in first.loops)
            and x.can_reach(last)
            and (strictly or not _would_run_an_op(x, name, last))
            for x in self._binders(first, name)
        )


def _read(name: str, visit: Visit) -> Value | None:
    """The variable as an op or one of torch's modules took it, if one did."""
    for place, source in visit.events:
        if name not in place.names or not place.is_direct or place.comprehensions:
            continue
        if isinstance(found := dict(_arguments(place.node, source)).get(name), Value):
            return found
    return None


def _rows(visit: Visit) -> Returned | None:
    """What `a, b = x` took out of a tensor."""
    steps = (x for place, x in visit.events if place.node is visit.statement.target)
    return next((x.outputs for x in steps if isinstance(x, Step) and x.op == "unbind"), None)


def written_tensor(visit: Visit) -> Value | None:
    """`x` after `x[i] = y`, if that is a tensor."""
    if isinstance(visit.statement.target, ast.Subscript) and visit.events:
        place, source = visit.events[-1]
        if place.node is visit.statement.target and isinstance(source, Step):
            return source.outputs[0] if source.op == "setitem" else None
    return None


def _may_run_unseen(visit: Visit, name: str) -> bool:
    """Whether its statement may also have given the variable another value, with no op."""
    value = visit.statement.value
    if isinstance(value, ast.IfExp):
        return not all(_is_call_or(name, x) for x in (value.body, value.orelse))
    last = visit.events[-1] if visit.events else None
    return bool(last and last[0].node is value and _may_be_silent(last))


def _is_call_or(name: str, node: ast.AST) -> bool:
    return isinstance(node, ast.Call | ast.BinOp) or getattr(node, "id", "") == name


def _may_be_silent(event: Event) -> bool:
    """Whether another call of the same function could return before any op, and leave no trace."""
    return isinstance(source := event[1], Activation) and source.place.statement.can_be_skipped


def _would_run_an_op(statement: Statement, name: str, reader: Statement) -> bool:
    """As `if self.norm: x = self.norm(x)` would have, had it run or changed anything."""
    node, called = statement.value, callee_name(statement.value)
    if not isinstance(statement.target, ast.Name) or statement.around[0:1] == reader.around[0:1]:
        return False
    if isinstance(node, ast.Call) and (called in _GIVE_NO_TENSOR or called[:1].isupper()):
        return False
    if isinstance(getattr(node, "func", None), ast.Name) and not statement.is_local(called):
        return False  # a plain function, which may only wrap or choose
    if not isinstance(node, ast.Call | ast.BinOp | ast.AugAssign | ast.Subscript):
        return False
    taken = node.value if isinstance(node, ast.Subscript) else node  # an index is only read
    return any(isinstance(x, ast.Name) and x.id == name for x in ast.walk(taken))


def _ends_with_result(place: Place, step: Step) -> bool:
    if isinstance(step, FunctionStep):
        return callee_name(place.node) == "apply"
    if place.site.node:  # an ONNX operator's function, which computes nothing but its result
        return isinstance(place.statement.target, ast.Name)
    name = callee_name(place.node)
    return name in _END_WITH_RESULT or (name == step.op and not place.site.indirect)


def _arguments(
    node: ast.AST | None, source: Step | ModuleCall | Activation
) -> Iterator[tuple[str, object]]:
    """The variables that an expression handed over as they were, each as the record has it."""
    if isinstance(source, Activation) or not source.args:
        return
    written: list[ast.AST] = []
    match node:
        case ast.Call(function, arguments):
            owner = getattr(getattr(source, "func", None), "__qualname__", "").partition(".")[0]
            is_method = isinstance(function, ast.Attribute) and owner in ("Tensor", "TensorBase")
            receiver = [function.value] if isinstance(function, ast.Attribute) and is_method else []
            is_plain = isinstance(source, ModuleCall) or source.op == callee_name(node)
            if is_plain and not any(isinstance(x, ast.Starred) for x in arguments):
                written = [*receiver, *arguments]
        case ast.Attribute(value) | ast.Subscript(value):
            written = [value]
        case (
            ast.BinOp(left, _, right)
            | ast.Compare(left, _, [right])
            | ast.AugAssign(left, _, right)
        ):
            if isinstance(left, ast.Constant):
                written = [right] if isinstance(source.args[0], Value) else []
            elif isinstance(right, ast.Constant) or len(source.operands) == len(source.args):
                written = [left, right]
    for argument, given in zip(written, source.args, strict=False):
        if isinstance(argument, ast.Name):
            yield argument.id, given


def _bound(name: str, target: ast.AST, result: Returned | None) -> Returned | None:
    """The part of a result that goes with this variable in `x` or in `a, (b, c)`."""
    if isinstance(target, ast.Name):
        return result if target.id == name and result is not UNKNOWN else None
    items = target.elts if isinstance(target, _PATTERNS) else []
    if not isinstance(result, tuple) or len(result) != len(items):
        return None
    if any(isinstance(x, ast.Starred) for x in items):
        return None
    parts = (_bound(name, item, part) for item, part in zip(items[::-1], result[::-1], strict=True))
    return next(filter(None, parts), None)


def _member(whole: Returned | None, key: object) -> Returned | None:
    if isinstance(whole, dict) and (isinstance(key, str) or str(key) in whole):
        return whole.get(str(key))
    members = tuple(whole.values()) if isinstance(whole, dict) else whole
    if isinstance(members, tuple) and isinstance(key, int) and -len(members) <= key < len(members):
        return members[key]
    return None


def _literal(node: ast.AST) -> object:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
    return None


def _has_event(node: ast.AST, visit: Visit) -> bool:
    inside = _nodes_in(node)
    return any(place.node in inside for place, _ in visit.events)


@functools.lru_cache(maxsize=256)
def _nodes_in(node: ast.AST) -> frozenset[ast.AST]:
    return frozenset(ast.walk(node))
