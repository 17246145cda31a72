"""Works out what a variable held, from the statement that bound it or an op that took it.

The answer is None wherever a statement that left no trace in the record may have changed it.
"""

import ast
import functools
from collections.abc import Callable, Container, Iterable, Iterator

from tensorscope.inspection.source.op_results import UNKNOWN, writes_of
from tensorscope.inspection.source.syntax import (
    C_CALLERS,
    PATTERNS,
    Statement,
    callee_name,
    in_place_target,
)
from tensorscope.inspection.source.visits import Invocation, Visit, may_be_silent
from tensorscope.record.op_traits import EXPOSING, VALUE_READS
from tensorscope.record.steps import ModuleCall, Returned, Step, Value

# The visits that are searched for a variable, or a long loop would take quadratic time.
_MAX_VISITS, _MAX_READERS = 400, 40
_GIVE_NO_TENSOR = VALUE_READS | EXPOSING | C_CALLERS | {"size", "dim", "numel", "get", "pop"}


class Bindings:
    """The values of the variables of one run.

    Args:
        steps: The run's.
        seen: The statements that it is known to have run.
        result_of: Gives the value of a visit's statement.
    """

    def __init__(
        self,
        steps: Iterable[Step],
        seen: Container[Statement],
        result_of: Callable[[Visit], Returned | None],
    ) -> None:
        self._writes, self._seen, self._result_of = writes_of(steps), seen, result_of
        self._unseen_binder = functools.cache(self._has_unseen_binder)
        self._binders = functools.cache(Statement.binders)
        self._is_volatile = functools.cache(Statement.is_volatile)
        self._may_alter = functools.cache(Statement.may_alter_before)

    def value_before(self, name: str, visit: Visit) -> Returned | None:
        """Its value as the visit began."""
        if self._is_volatile(visit.statement, name):
            return None
        if not self._binders(visit.statement, name):  # as of most parameters
            reads = (_read(name, x) for x in visit.invocation.visits[:_MAX_READERS])
            return self._at(visit.time, next(filter(None, reads), None))
        earlier = reversed(range(max(visit.position - _MAX_VISITS, 0), visit.position))
        for binder in map(visit.invocation.visits.__getitem__, earlier):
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

    def value_after(self, name: str, visit: Visit) -> Returned | None:
        """The value that a visit gave a variable, if an op takes it before it is bound again."""
        if self._is_volatile(visit.statement, name):
            return None
        visits = visit.invocation.visits
        for later in visits[visit.position + 1 : visit.position + 1 + _MAX_READERS]:
            if self._unseen_binder(name, visit.statement, later.statement, strictly=True):
                return None
            if found := _read(name, later):
                made = -1 if found.step is None else found.step
                may_be_old = visit.statement.is_in_try and made < visit.time  # if it raised
                return None if may_be_old or made >= visit.end else found
            if name in later.statement.binds:
                return None
        call, exits = visit.invocation.module_call, visits[-1].statement.exits
        if call and len(visits) - visit.position <= _MAX_READERS and len(exits) == 1 and exits[0]:
            last = exits[0]
            if last.value and not self._unseen_binder(name, visit.statement, last, strictly=True):
                return _bound(name, last.value, call.returned)
        return None

    def _at(self, time: int, result: Returned | None) -> Returned | None:
        """A tensor after the writes until then, be they under another name or in a callee."""
        while type(result) is Value and (write := self._writes.get(result)) and write.index < time:
            result = write.outputs[0]
        return result

    def _as_bound(self, name: str, visit: Visit) -> Returned | None:
        node, target = visit.statement.node, visit.statement.target
        if type(target) is ast.Name and target.id == name:
            return visit.result or self._result_of(visit)
        if in_place_target(node) == name:
            is_op = callee_name(getattr(node, "value", None)).endswith("_")
            return self._result_of(visit) if is_op else None
        if target is None:
            return None
        is_written = isinstance(target, ast.Subscript) and getattr(target.value, "id", "") == name
        return visit.written_tensor if is_written else _bound(name, target, self._result_of(visit))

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


def _may_run_unseen(visit: Visit, name: str) -> bool:
    """Whether its statement may also have given the variable another value, with no op."""
    value = visit.statement.value
    if isinstance(value, ast.IfExp):
        return not all(_is_call_or(name, x) for x in (value.body, value.orelse))
    last = visit.events[-1] if visit.events else None
    return bool(last and last[0].node is value and may_be_silent(last))


def _is_call_or(name: str, node: ast.AST) -> bool:
    return isinstance(node, ast.Call | ast.BinOp) or getattr(node, "id", "") == name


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


def _arguments(
    node: ast.AST | None, source: Step | ModuleCall | Invocation
) -> Iterator[tuple[str, object]]:
    """The variables that an expression handed over as they were, each as the record has it."""
    if isinstance(source, Invocation) or not source.args:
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
    items = target.elts if isinstance(target, PATTERNS) else []
    if not isinstance(result, tuple) or len(result) != len(items):
        return None
    if any(isinstance(x, ast.Starred) for x in items):
        return None
    parts = (_bound(name, item, part) for item, part in zip(items[::-1], result[::-1], strict=True))
    return next(filter(None, parts), None)
