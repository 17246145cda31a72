"""Works out the value of an expression in one visit of its statement.

An op's outputs and what a module returned are in the record. All else follows from those by the
rules of Python, and is None where they leave room for doubt.
"""

import ast
import functools
import itertools
from collections.abc import Iterable

from tensorscope.inspection.source.bindings import Bindings
from tensorscope.inspection.source.op_results import UNKNOWN, result_of
from tensorscope.inspection.source.places import Place
from tensorscope.inspection.source.syntax import PATTERNS, Statement, callee_name
from tensorscope.inspection.source.visits import Event, Invocation, Visit, may_be_silent
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import ModuleCall, Opaque, Returned, Step, Value
from tensorscope.tracing.returns import NONE

# Functions of Python and of torch.distributions that run several ops, and return the last's result.
_END_WITH_RESULT = {"sum", "abs", "pow", "round", "reduce"}
_END_WITH_RESULT |= {"sample", "rsample", "log_prob", "entropy", "cdf", "icdf", "kl_divergence"}
_PAIR = {"values": 0, "indices": 1}


class Results:
    """The values of the expressions of one run."""

    def __init__(self, invocations: Iterable[Invocation], steps: Iterable[Step]) -> None:
        seen: set[Statement] = set()
        for visit in itertools.chain.from_iterable(x.visits for x in invocations):
            seen.add(statement := visit.statement)
            if not visit.events or type(statement.target) in PATTERNS:
                continue
            place, source = visit.events[-1]  # most statements end with an op that is their value
            if type(source) is Step and place.node is statement.value and place.is_direct:
                visit.result = result if type(result := result_of(source)) is Value else None
        self._bindings = Bindings(steps, seen, self.of_statement)
        self._exits: dict[Invocation, tuple[Visit, Returned | None] | None] = {}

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
            result = self._bindings.value_before(statement.value.id, visit)
        else:
            result = self.of(statement.value, visit)
        if type(result) is Value:
            if type(statement.target) not in PATTERNS:
                return result
            result = _rows(visit)
        if visit.is_cut:
            return result
        call = visit.invocation.module_call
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

    def exit_of(self, invocation: Invocation) -> tuple[Visit, Returned | None] | None:
        """The visit of the return that ended it, and its value. None if that cannot be told."""
        if invocation not in self._exits:
            self._exits[invocation] = self._exit(invocation)
        return self._exits[invocation]

    def _exit(self, invocation: Invocation) -> tuple[Visit, Returned | None] | None:
        last = invocation.visits[-1]
        if invocation.is_cut or not invocation.place.returns:
            return None
        if last.statement.is_return:
            return last, self.of_statement(last)
        if invocation.may_have_raised:
            return None
        exits, moment = last.statement.exits, (invocation, last.position + 1, last.end)
        if len(exits) == 1:
            visit = Visit(exits[0], *moment, [], invocation.doubt) if exits[0] else None
            return (visit, self._of_statement(visit)) if visit else None
        if (call := invocation.module_call) is None or call.returned is NONE:
            return None
        visits = (Visit(x, *moment, [], invocation.doubt) for x in exits if x)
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
                return self._bindings.value_before(name, visit)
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
        if visit.may_be_several or any(not x[0].is_direct or may_be_silent(x) for x in events):
            return None
        is_all = isinstance(node, ast.ListComp) or node is not visit.statement.value
        if not (is_all or isinstance(visit.statement.target, PATTERNS)):
            return None  # a generator, which runs where it is read
        return tuple(self._of_event(x) or UNKNOWN for x in events) or None

    def _completed(self, result: Returned | None, target: ast.AST, visit: Visit) -> Returned | None:
        """What is not known of an assignment may show when its variables are read."""
        if isinstance(target, ast.Name):
            is_known = result is not None and result is not UNKNOWN
            return result if is_known else self._bindings.value_after(target.id, visit)
        if not isinstance(target, PATTERNS):
            return result
        members = tuple(result.values()) if isinstance(result, dict) else result or _rows(visit)
        if any(isinstance(x, ast.Starred) for x in target.elts):
            return members
        if not isinstance(members, tuple) or len(members) != len(target.elts):
            members = (UNKNOWN,) * len(target.elts)
        pairs = zip(members, target.elts, strict=True)
        return tuple(self._completed(member, x, visit) or UNKNOWN for member, x in pairs)


def _rows(visit: Visit) -> Returned | None:
    """What `a, b = x` took out of a tensor."""
    steps = (x for place, x in visit.events if place.node is visit.statement.target)
    return next((x.outputs for x in steps if isinstance(x, Step) and x.op == "unbind"), None)


def _ends_with_result(place: Place, step: Step) -> bool:
    if isinstance(step, FunctionStep):
        return callee_name(place.node) == "apply"
    if place.site.node:  # an ONNX operator's function, which computes nothing but its result
        return isinstance(place.statement.target, ast.Name)
    name = callee_name(place.node)
    return name in _END_WITH_RESULT or (name == step.op and not place.site.indirect)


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
