"""Gathers the results of a run by line."""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorscope.inspection.source.places import Places
from tensorscope.inspection.source.results import Results
from tensorscope.inspection.source.syntax import Statement, start_of
from tensorscope.inspection.source.visits import Visit, invocations_of
from tensorscope.inspection.source.wording import kind_of, label_of, named, results_text, values_in
from tensorscope.record.steps import Record, Returned, Site, Value


class Evaluation(NamedTuple):
    """One evaluation of an expression.

    Attributes:
        step: The one that made its first tensor. None if all are from outside the run.
        module: The path of the module whose code it is part of.
    """

    result: Returned | None
    step: int | None
    module: str


@dataclass(eq=False)
class Hint:
    """An expression that ends on a line, with its value each time that it was evaluated.

    Attributes:
        site: A place in the same function.
        label: What tells it from others on the line.
    """

    site: Site
    statement: Statement
    node: ast.AST
    label: str = ""
    visits: list[Visit] = field(default_factory=list)
    results: list[Returned | None] = field(default_factory=list)

    @property
    def line(self) -> int:
        is_whole = self.node is self.statement.value and not hasattr(self.statement.node, "body")
        return getattr(self.statement.node if is_whole else self.node, "end_lineno", 0)

    @property
    def is_lambda(self) -> bool:
        return isinstance(self.statement.node, ast.Lambda)

    @functools.cached_property
    def kinds(self) -> list[Returned | None]:
        """A result of each kind, in the order in which they first came."""
        results = map(self.results.__getitem__, self._order)
        kinds = {(x.shape, x.dtype) if type(x) is Value else kind_of(x): x for x in results}
        return list(map(self._named, kinds.values()))

    @property
    def is_count_certain(self) -> bool:
        return not any(x.may_be_several for x in self.visits if x.doubt)

    @property
    def has_nan(self) -> bool:
        for result in self.results:
            if type(result) is Value:
                if result.stats.nan if result.stats else result.has_nan:  # saves a call for most
                    return True
            elif any(x.has_nan for _, x in values_in(result)):
                return True
        return False

    def text(self, is_labelled: bool) -> str:
        label = "lambda" if self.is_lambda else self.label
        if is_labelled and not label and isinstance(self.statement.target, ast.Name):
            label = self.statement.target.id
        parts = [f"{label}: " * bool(label) + results_text(self.kinds)]
        if not self.is_count_certain:
            parts[0] += " at its last call"
        elif len(self.results) > 1:
            parts.append(f"{len(self.results):,} calls")
        return " · ".join(parts + ["NaN"] * self.has_nan)

    def calls(self) -> list[int]:
        """The numbers that `call` takes, in the order in which the calls ran."""
        return self._order

    def last_call(self) -> Evaluation:
        return self.call(self._order[-1])

    def call(self, number: int) -> Evaluation:
        result, visit = self._named(self.results[number]), self.visits[number]
        made = (x.step for _, x in values_in(result) if x.step is not None)
        return Evaluation(result, next(made, None), visit.invocation.module)

    @functools.cached_property
    def _order(self) -> list[int]:
        """They were gathered one invocation after another, and those can be nested."""
        times = [x.time for x in self.visits]
        return sorted(range(len(times)), key=times.__getitem__)

    def _named(self, result: Returned | None) -> Returned | None:
        return named(result, self.statement.target if self.node is self.statement.value else None)


def hints_of(
    record: Record, places: Places, wanted: Callable[[Site], bool], has_ended: bool
) -> list[Hint]:
    """Those of the wanted lines that are known to have given a tensor, in the order of the text."""
    invocations = invocations_of(record, places, wanted, has_ended)
    results = Results(invocations, record.steps)
    hints: dict[ast.AST, Hint] = {}

    def add(visit: Visit, node: ast.AST, result: Returned | None, label: str = "") -> None:
        if result is None and visit.is_cut:
            return
        if (hint := hints.get(node)) is None:
            hint = hints[node] = Hint(visit.invocation.place.site, visit.statement, node, label)
        hint.visits.append(visit)
        hint.results.append(result)

    plain: dict[Statement, Hint | None] = {}  # those that have one hint
    is_wanted = functools.cache(lambda place: wanted(place.site))
    inner_lines = functools.cache(_inner_lines)
    for invocation in invocations:
        if not is_wanted(invocation.place):
            continue
        for visit in invocation.visits:
            statement = visit.statement
            if visit.result and (hint := plain.get(statement)):  # there can be millions of these
                hint.visits.append(visit)
                hint.results.append(visit.result)
                continue
            if statement.value is None:
                continue
            if type(statement.target) is ast.Subscript and (written := visit.written_tensor):
                add(visit, statement.target, written, label_of(statement.target.value))
            else:
                add(visit, statement.value, results.of_statement(visit))
            for node in inner_lines(statement):
                for result in results.each(node, visit):
                    add(visit, node, result)
            if type(statement.target) is not ast.Subscript and not inner_lines(statement):
                plain[statement] = hints.get(statement.value)
        ended = results.exit_of(invocation)
        if ended and not ended[0].events and (value := ended[0].statement.value):
            add(ended[0], value, ended[1])
    known = [x for x in hints.values() if any(any(values_in(kind)) for kind in x.kinds)]
    return sorted(known, key=lambda x: (x.line, start_of(x.node)))


def _inner_lines(statement: Statement) -> list[ast.AST]:
    """In a statement of several lines, the last whole operation to end on each but the last."""
    value = statement.value
    if value is None or getattr(value, "lineno", 0) == getattr(value, "end_lineno", 0):
        return []
    by_line: dict[int | None, ast.AST] = {}
    for node in ast.walk(value):  # from the outside in
        if isinstance(node, ast.Call | ast.BinOp | ast.Subscript | ast.Compare | ast.UnaryOp):
            known = by_line.setdefault(node.end_lineno, node)
            if (node.end_col_offset or 0) > getattr(known, "end_col_offset", 0):
                by_line[node.end_lineno] = node
    return [x for line, x in by_line.items() if line != getattr(value, "end_lineno", 0)]
