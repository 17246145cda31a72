"""Finds the cuts that lie between a loss and what it was computed from."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorscope.checks.lineage.axes import as_list
from tensorscope.checks.silent.graph_tracker import Cut, GraphTracker
from tensorscope.checks.silent.producers import is_state, line_of, parents, upstream
from tensorscope.record.op_traits import CASTS, JOINS, REARRANGING
from tensorscope.record.steps import Opaque, Record, Step, Value

OVERWRITES = ("copy_", "set_data")

_SUMS = frozenset({"add", "sub", "rsub"})
_TOTALS = JOINS | CASTS | REARRANGING | {"mean", "sum", "neg"}
_FROM_PYTHON = ("tensor", "as_tensor", "asarray", "scalar_tensor", "new_tensor")
_HORIZON = 12  # how many steps may lie between leaving torch and coming back
_MAX_READS = 1024  # that are searched for a number


class CutSearch:
    """The cuts of a finished run, with the ways out of torch and back in."""

    def __init__(self, graph: GraphTracker, record: Record) -> None:
        self._graph, self._record = graph, record

    def parameters_behind(self, losses: Iterable[Value]) -> dict[Value, Cut]:
        """Each parameter that goes into these only across a cut, with the cut nearest to them."""
        behind = self.sources_behind(losses)
        return {value: cut for value, cut in behind.items() if value.origin == "parameter"}

    def sources_behind(self, losses: Iterable[Value]) -> dict[Value, Cut]:
        """The same for every tensor from outside that asks for a gradient."""
        found: dict[Value, Cut] = {}
        seen: set[Value] = set()
        pending: deque[tuple[Value, Cut | None, Step | None]]
        passes = {x.operands[0]: x for x in self._record.steps if x.op == "backward" and x.operands}
        pending = deque((loss, None, passes.get(loss)) for loss in losses)
        targets: deque[tuple[Value, Cut | None, Step | None]] = deque()
        while pending or targets:  # the ways that cross no cut come first
            value, crossed, reader = (pending or targets).popleft()
            if value in seen:
                continue
            seen.add(value)
            if crossed and value.step is None and value in self._graph.connected:
                found[value] = crossed
            cut, step = self._cut_at(value, reader), self._record.producer(value)
            # A target is rightly detached, so any other cut is more to blame.
            queue = targets if cut and not crossed and self._is_target(cut, reader) else pending
            if cut := cut or self._overwrite(step):
                queue.extend((source, crossed or cut, None) for source in cut.sources)
            if step and (left := self._exit_among(step.args, step) or self._setting_of(step)):
                pending.extend((source, crossed or left, None) for source in left.sources)
            behind = [(x, crossed or cut, step) for x in parents(value, self._record)]
            (queue.extend if crossed or cut else pending.extendleft)(behind)
        return found

    def nearest(self, values: Iterable[Value], reader: Step | None = None) -> list[Cut]:
        """The cuts that these values, which have no graph, came out of."""
        cuts: list[Cut] = []
        pending = [(value, reader) for value in values]
        seen = {value for value, _ in pending}
        for value, reader in pending:  # grows as it goes
            if cut := self._cut_at(value, reader):
                cuts.append(cut)
            elif value not in self._graph.connected:
                step = self._record.producer(value)
                new = [x for x in parents(value, self._record) if x not in seen]
                seen.update(new)
                pending += [(x, step) for x in new]
        return cuts

    def idle_terms(self, losses: Sequence[Value]) -> list[Cut]:
        """The cuts whose results are only ever added to these losses, and so train nothing."""
        connected, record = self._graph.connected, self._record
        if not (self._graph.cuts or self._graph.exits):
            return []
        terms = [term for loss in losses for term in self._constant_terms(loss)]
        cuts = [cut for term, step in terms for cut in self._cuts_of_term(term, step)]
        if not cuts:
            return []
        trained = upstream(losses, record, connected.__contains__)
        if any(self._is_straight_through(cut, trained) for cut in cuts):
            return []
        # A constant such as a teacher's entropy comes from targets that other terms do use.
        sums = {step.index for _, step in terms}
        others = (x for x in trained if x in connected and x.step not in sums)
        used = self.nearest(x for y in others for x in parents(y, record) if x not in connected)
        return [cut for cut in cuts if cut not in used]

    def _is_target(self, cut: Cut, reader: Step | None) -> bool:
        if cut.how != "detach" or reader is None:
            return False
        is_trained = not self._graph.connected.isdisjoint(reader.operands)
        return is_trained and (reader.op == "sub" or reader.op.endswith("_loss"))

    def _overwrite(self, step: Step | None) -> Cut | None:
        """A parameter takes the elements of what is written into it, and stays a leaf."""
        if step is None or step.op not in OVERWRITES or len(step.operands) < 2:
            return None
        target, source = step.operands[:2]
        if (maker := self._record.producer(target)) and maker.op in ("data", "detach"):
            target = maker.operands[0]
        if not any(x.origin == "parameter" for x in target.history()):
            return None
        return Cut(step.op, step, step.site, step.module, (source,))

    def _constant_terms(self, loss: Value) -> Iterator[tuple[Any, Step]]:
        """Each tensor or number with no graph that is added on the way to the loss, and where."""
        connected, pending, seen = self._graph.connected, [loss], {loss}
        for value in pending:  # grows as it goes
            step = self._record.producer(value)
            if step is None or value not in connected:
                continue
            op, live = step.op.rstrip("_"), [x for x in step.operands if x in connected]
            if step.first_node == step.stop_node and op not in _TOTALS:
                continue  # it is the last op of a custom function that the run did not see
            if op in _SUMS or op in JOINS:
                given = as_list(step.args[0]) if op in JOINS and step.args else step.args[:2]
                for term in given:
                    if term not in live and not self._is_baseline(term, step):
                        yield term, step
            elif op not in _TOTALS and not (op in ("mul", "div") and _is_weighting(step, live)):
                continue
            pending += [x for x in live if x not in seen]
            seen.update(live)

    def _is_baseline(self, term: object, step: Step) -> bool:
        """A difference from a fixed reference is meant. A term that is taken off has a weight."""
        if "sub" not in step.op or not isinstance(term, Value):
            return False
        maker = self._record.producer(step.operands[-1])
        return term.numel > 1 or maker is None or maker.op not in ("mul", "div")

    def _cuts_of_term(self, term: object, step: Step) -> list[Cut]:
        if isinstance(term, Value):
            return self.nearest([term], step)
        return [cut] if (cut := self._exit_among([term], step)) else []

    def _is_straight_through(self, cut: Cut, trained: Iterable[Value]) -> bool:
        """Whether it swaps the value of a term that keeps its gradient, as `x - x.detach()`."""
        source = cut.sources[0]
        is_trained = source in trained or source.step is None  # perhaps in an earlier iteration
        if source.numel == 1 and source.origin != "parameter" and is_trained:
            return True
        maker = self._record.producer(source)
        is_difference = cut.how in ("detach", "data") and maker is not None and maker.op == "sub"
        return is_difference and any(x in trained for x in parents(source, self._record))

    def _cut_at(self, value: Value, reader: Step | None) -> Cut | None:
        if (cut := self._graph.cuts.get(value)) or not self._graph.exits:
            return cut
        if not value.can_be_nan or is_state(value):
            return None
        if (step := self._record.producer(value)) is not None:
            return self._exit_among(step.args, step) if step.op in _FROM_PYTHON else None
        read = self._latest_exit(reader) if reader else None  # as for `torch.from_numpy`
        if reader is None or read is None or value.numel in (1, read.sources[0].numel):
            return read
        numbers = [x for x in self._exits_before(reader, _HORIZON) if x.site.line == read.site.line]
        return read if len(numbers) > 1 else None  # as `torch.Tensor` takes them from a list

    def _exit_among(self, arguments: Iterable[Any], step: Step) -> Cut | None:
        """The read that a Python number or an array among these arguments came from."""
        if not self._graph.exits or step.op.rstrip("_") not in (*_SUMS, *_FROM_PYTHON):
            return None
        for argument in (x for given in arguments for x in as_list(given)):
            if isinstance(argument, float) and not _is_round(argument, 6):
                return self._exit_of_number(argument, step) or self._latest_exit(step, arrays=True)
            if isinstance(argument, Opaque | list):
                return self._latest_exit(step, arrays=True)
        return None

    def _setting_of(self, step: Step) -> Cut | None:
        """The read of a scalar parameter that this step may have taken, as in `x / t.item()`."""
        if not self._graph.exits or float not in map(type, step.args):
            return None
        for read in self._exits_before(step, _HORIZON):
            roots = [x for x in upstream(read.sources, self._record) if x.step is None]
            if {(x.origin, x.numel) for x in roots} == {("parameter", 1)}:
                return read
        return None

    def _exit_of_number(self, number: float, step: Step) -> Cut | None:
        """Python's arithmetic is unseen, but a round multiple of a read number is no chance."""
        recent = itertools.islice(self._exits_before(step, math.inf), _MAX_READS)
        reads = [x for x in recent if x.number]
        for _, group in itertools.groupby(reads, key=lambda read: line_of(read.site)):
            same_line = list(group)
            total = sum(x.number or 0 for x in same_line)
            candidates = [(x, x.number) for x in same_line]
            candidates += [(same_line[0], total), (same_line[0], total / len(same_line))]
            for read, part in candidates:
                is_multiple = part and (_is_round(number / part, 3) or _is_round(part / number, 5))
                if is_multiple and self._had_graph(read):
                    return read
        return None

    def _latest_exit(self, step: Step, arrays: bool = False) -> Cut | None:
        reads = (x for x in self._exits_before(step, _HORIZON) if not arrays or x.number is None)
        return next((x for x in reads if x.sources[0].can_be_nan and self._had_graph(x)), None)

    def _exits_before(self, step: Step, horizon: float) -> Iterator[Cut]:
        """The latest first, and none from before a backward pass."""
        exits, steps = self._graph.exits, self._record.steps
        index = step.index
        for place in reversed(range(bisect.bisect_right(exits, index, key=lambda x: x.position))):
            read = exits[place]
            between, index = steps[read.position : index], read.position
            if step.index - index > horizon or any(x.op == "backward" for x in between):
                return
            yield read

    def _had_graph(self, read: Cut) -> bool:
        connected = self._graph.connected
        behind = upstream(read.sources, self._record, lambda value: value not in connected)
        return not connected.isdisjoint(behind)


def _is_weighting(step: Step, live: Sequence[Value]) -> bool:
    """Whether it multiplies or divides one value that has a graph by a constant."""
    return len(live) == 1 and (step.op.startswith("mul") or step.operands[0] is live[0])


def _is_round(number: float, digits: int) -> bool:
    return not math.isfinite(number) or math.isclose(
        number, float(f"{number:.{digits}g}"), rel_tol=1e-11
    )
