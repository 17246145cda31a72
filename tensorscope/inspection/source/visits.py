"""Sorts a run's steps and module calls into calls of functions, and those into statements.

The tracer knows where each module call begins and ends. Of a plain function it has only the path
of each op, so a call has ended when the next op lies where that call could not have gone on to.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tensorscope.inspection.source.places import Place, Places
from tensorscope.inspection.source.syntax import NO_STATEMENT, Statement, start_of
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import ModuleCall, Record, Returned, Site, Step, Value


@dataclass(slots=True, eq=False)
class Invocation:
    """One call of a function, or one run of a cell's statement.

    Attributes:
        place: The first place in it that ran an op.
        module: The path of the module that was running.
        module_call: The call that returned what it did, if it is a module's `forward`.
        is_cut: Whether it raised or was still running when the record ended.
        may_have_raised: Whether a caller would have caught that.
        doubt: A caller's visit that may really be several, each with a call of its own.
    """

    place: Place
    module: str
    visits: list[Visit]
    module_call: ModuleCall | None = None
    is_cut: bool = False
    may_have_raised: bool = False
    doubt: Visit | None = None


Event = tuple[Place, Step | ModuleCall | Invocation]


@dataclass(slots=True, eq=False)
class Visit:
    """One run of a statement.

    Attributes:
        position: Among its invocation's visits.
        time: The number of steps before it.
        events: What its expressions led to, in order.
        doubt: A visit in a loop, this one or a caller's, that may really be several.
        result: Its statement's, once that is known.
    """

    statement: Statement
    invocation: Invocation
    position: int
    time: int
    events: list[Event]
    doubt: Visit | None = None
    result: Returned | None = None

    @property
    def end(self) -> int:
        """The number of steps until it was over."""
        source = self.events[-1][1] if self.events else None
        if isinstance(source, Invocation):
            return source.visits[-1].end
        if isinstance(source, ModuleCall):
            return source.stop or source.start
        return self.time if source is None else source.index + 1

    @property
    def is_cut(self) -> bool:
        return self.invocation.is_cut and self.position >= len(self.invocation.visits) - 1

    @property
    def may_be_several(self) -> bool:
        """Any other op in the loop would have told its iterations apart."""
        if (visit := self.doubt) is None:
            return False
        near = visit.invocation.visits[max(visit.position - 1, 0) : visit.position + 2]
        return not any(x is not visit and x.statement.loops >= visit.statement.loops for x in near)

    @property
    def written_tensor(self) -> Value | None:
        """`x` after `x[i] = y`, if that is a tensor."""
        if isinstance(self.statement.target, ast.Subscript) and self.events:
            place, source = self.events[-1]
            if place.node is self.statement.target and isinstance(source, Step):
                return source.outputs[0] if source.op == "setitem" else None
        return None


def may_be_silent(event: Event) -> bool:
    """Whether another call of the same function could return before any op, and leave no trace."""
    return isinstance(source := event[1], Invocation) and source.place.statement.can_be_skipped


class _Move(NamedTuple):
    """From one op or module call to the next."""

    level: int  # of the innermost frame that both are in; -1 if there is none
    is_new_visit: bool = False  # in that frame
    doubt: int = -1  # the level of a loop that would explain the move too


def invocations_of(
    record: Record, places: Places, wanted: Callable[[Site], bool], has_ended: bool
) -> list[Invocation]:
    """Those with a wanted line, and the functions that they call. `has_ended` is without error."""
    reader = _Reader(places, wanted)
    for owner, events in _by_module_call(record).items():
        reader.read(owner, events, has_ended if owner is None else not owner.failed)
    for invocation in reader.invocations:
        reader.finish(invocation)
    return reader.invocations


def _by_module_call(record: Record) -> dict[ModuleCall | None, list[Step | ModuleCall]]:
    """What each module's own Python code did. Torch's has the site of the module's call."""
    groups: dict[ModuleCall | None, list[Step | ModuleCall]] = {}
    calls = iter(record.calls)
    call = next(calls, None)
    for step in (*record.steps, None):
        while call is not None and (step is None or call.start <= step.index):
            if call.parent is None or call.site is not call.parent.site:
                groups.setdefault(call.parent, []).append(call)
            call = next(calls, None)
        if step is None or step.failed or _is_placeholder(step):
            continue
        if (owner := step.call) is None or step.site is not owner.site:
            groups.setdefault(owner, []).append(step)
    return groups


def _is_placeholder(step: Step) -> bool:
    """Torch's own code makes empty tensors for its bookkeeping, as `checkpoint` does in 2.11."""
    return step.site.indirect and len(step.outputs) == 1 and step.outputs[0].shape == (0,)


class _Reader:
    """Builds the invocations and their visits, from the events of one module call at a time."""

    def __init__(self, places: Places, wanted: Callable[[Site], bool]) -> None:
        self.invocations: list[Invocation] = []
        self._places, self._wanted = places, wanted
        self._paths: dict[int, list[Place]] = {}
        self._lookups = functools.cache(Statement.lookups_until)
        self._moves: dict[tuple[int, int], _Move] = {}

    def read(self, owner: ModuleCall | None, events: list[Step | ModuleCall], ended: bool) -> None:
        paths, moves, start = self._paths, self._moves, owner.site if owner else None
        module = owner.path if owner else ""
        stack: list[Visit] = []
        before: list[Place] = []
        for event in events:
            if (path := paths.get(id(event.site))) is None:
                path = paths[id(event.site)] = self._places.below(event.site, start, self._wanted)
            if not path:
                continue
            if not stack:
                move = _Move(-1)
            elif type(event) is FunctionStep and event.start < event.index:
                move = _closing(before, path)
            elif (known := moves.get((id(before), id(path)))) is None:
                move = moves[id(before), id(path)] = _move(before, path)
            else:
                move = known
            level, is_new_visit, doubt = move
            time = event.index if isinstance(event, Step) else event.start
            if doubt >= 0:
                _cast_doubt(stack, level + (not is_new_visit), doubt, path[level], is_new_visit)
            if len(stack) > level + 1:
                del stack[level + 1 :]
            if is_new_visit:
                stack[level] = self._visit(stack[level].invocation, path[level].statement, time)
            while len(stack) < len(path):
                stack.append(self._enter(path, stack, module, time))
            stack[-1].events.append((path[-1], event))
            before = path
        if not ended:
            for visit in stack:
                visit.invocation.is_cut = True
        elif stack and owner is not None:
            outermost = stack[0].invocation
            code = outermost.place.code
            if code is not None and (code.co_name == "forward" or not owner.kind):
                outermost.module_call = owner

    def finish(self, invocation: Invocation) -> None:
        last = invocation.visits[-1]
        is_whole = not (invocation.is_cut or invocation.may_have_raised)
        if is_whole and self._lookups(last.statement, NO_STATEMENT):
            self._visit(invocation, NO_STATEMENT, last.end)
            invocation.visits.pop()

    def _enter(self, path: list[Place], stack: list[Visit], module: str, time: int) -> Visit:
        """The first visit of a call that the innermost on the stack has made."""
        place = path[len(stack)]
        self.invocations.append(invocation := Invocation(place, module, []))
        if stack:
            caller = stack[-1]
            caller.events.append((path[len(stack) - 1], invocation))
            is_caught = caller.statement.is_in_try and not caller.statement.is_return
            invocation.may_have_raised = is_caught or caller.invocation.may_have_raised
        return self._visit(invocation, place.statement, time)

    def _visit(self, invocation: Invocation, statement: Statement, time: int) -> Visit:
        """Add a visit, after those that lead up to it and that no op tells of."""
        visits = invocation.visits
        lookups = self._lookups(visits[-1].statement if visits else NO_STATEMENT, statement)
        if lookups and not invocation.place.site.node:  # ONNX's code runs in pieces, by module
            for lookup in lookups:
                visits.append(Visit(lookup, invocation, len(visits), time, []))
        visits.append(visit := Visit(statement, invocation, len(visits), time, []))
        return visit


def _move(before: list[Place], after: list[Place]) -> _Move:
    for level, (old, new) in enumerate(zip(before, after, strict=False)):
        if old.code is not new.code:
            return _again(before, level - 1)
        if old.order == new.order:
            continue
        if NO_STATEMENT in (old.statement, new.statement):
            return _Move(level, True)
        if old.statement is not new.statement:
            if not old.statement.can_reach(new.statement):
                return _again(before, level - 1)
            goes_back = start_of(new.statement.node) < start_of(old.statement.node)
            return _Move(level, True, _loop_from(before, level - 1) if goes_back else -1)
        if old.order[0] == new.order[0] and len(old.order) != len(new.order):
            return _Move(level, False, _loop_from(before, level, itself=False))  # as in `sum(...)`
        return _Move(level) if old.order < new.order else _repeat(before, level, new)
    return _again(before, min(len(before), len(after)) - 1)


def _again(before: list[Place], level: int) -> _Move:
    """The frame at this level is at the same expression, which has led to something new."""
    if level < 0:
        return _Move(-1)
    place = before[level]
    if not place.is_direct:
        return _Move(level, False, _loop_from(before, level, itself=False))
    return _repeat(before, level, place)


def _repeat(before: list[Place], level: int, new: Place) -> _Move:
    """The frame at this level has gone back within its statement."""
    if before[level].comprehensions & new.comprehensions:
        return _Move(level, False, _loop_from(before, level, itself=False))
    if new.statement.loops:
        return _Move(level, True, _loop_from(before, level - 1))
    return _again(before, level - 1)


def _closing(before: list[Place], after: list[Place]) -> _Move:
    """A custom function's step comes after the ops of its forward, at the line that called it."""
    pairs = list(zip(before, after, strict=False))
    is_around = len(pairs) == len(after) and all(a.order == b.order for a, b in pairs)
    return _Move(len(after) - 1) if is_around else _move(before, after)


def _loop_from(places: list[Place], level: int, itself: bool = True) -> int:
    """The innermost level up to this one that is in a loop. `itself` counts its comprehension."""
    for depth in range(level, -1, -1):
        place = places[depth]
        if place.statement.loops or (place.comprehensions and (itself or depth < level)):
            return depth
    return -1


def _cast_doubt(stack: list[Visit], stop: int, level: int, new: Place, is_loop: bool) -> None:
    if is_loop and not stack[stop].invocation.place.statement.loops & new.statement.loops:
        return  # a new call would have begun with the op that comes before the loop
    for visit in stack[level:stop]:
        visit.doubt = stack[level]
    for visit in stack[level + 1 : stop + is_loop]:
        visit.invocation.doubt = stack[level]
