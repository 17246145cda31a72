"""Which steps a cluster's name, or a pair of step lists, stands for."""

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorscope.errors import MissingKeyError, UsageError
from tensorscope.graph.from_record import run_graph
from tensorscope.hooks.patterns import Pattern
from tensorscope.record.notation import counted, listed, suggestion
from tensorscope.record.steps import ModuleCall, Record, Step, Value


@dataclass(frozen=True)
class Region:
    """The steps to extract, and the values at their two ends."""

    title: str
    steps: Collection[int]
    outputs: Sequence[Value]  # of a cluster: what is read after it
    inputs: Sequence[Value] = ()  # those that come first in the signature
    call: ModuleCall | None = None
    ends_run: bool = False  # its outputs are whatever the model goes on to return


class Reach:
    """The part of a run that goes with what a region takes in: its inputs, weights and buffers.

    Attributes:
        steps: Those that are computed from these, in the region or beside it.
    """

    def __init__(self, record: Record, region: Region) -> None:
        operands = (x for index in region.steps for x in record.steps[index].operands)
        versions = {x for value in operands for x in value.history()}
        taken = {
            x for x in versions if x.step not in region.steps and (x.origin or x.step is not None)
        }
        self._record = record
        self._names = {x.name for x in taken if x.step is None}
        self._makers = {x.step for x in taken if x.step is not None}
        self._start = min((x.step or 0 for x in region.inputs), default=-1)
        self.steps = descendants(record, range(len(record.steps)), taken) - self._makers

    def includes(self, position: int, steps: set[int], names: set[str]) -> bool:
        """For a read, before this step, of some steps' results and of tensors from outside."""
        is_reached = steps & self.steps or steps & self._makers or names & self._names
        return position > self._start and bool(is_reached)

    def leading_to(self, steps: Iterable[int]) -> set[int]:
        """These, and those of its steps that they need."""
        results = (x for index in steps for x in self._record.steps[index].outputs)
        return ancestors(self._record, results, self._makers) & self.steps


def cluster_region(record: Record, name: str, whole: str) -> Region:
    """`whole` is the title of the model itself, whose name as a cluster is empty."""
    if not isinstance(name, str):
        raise UsageError(
            f"A cluster is named by text, such as 'encoder.layer.0', not by {type(name).__name__}. "
            "Steps are given as outputs=[...]."
        )
    clusters = [cluster.name for cluster in run_graph(whole, record, ()).structure.clusters]
    calls = dict(zip(clusters, record.calls[len(record.calls) - len(clusters) :], strict=True))
    name = _matched(name, calls) if name else name
    roots = (step.call.stack()[0] for step in record.steps if step.call)
    call = calls.get(name) if name else next((x for x in roots if not x.path), None)
    if call is None:
        inside = [repr(x) for x in calls if x.rpartition(".")[0] == name]
        advice = f" It only holds {listed(inside, most=4)}." if inside else suggestion(name, calls)
        raise MissingKeyError(f"No cluster of this trace is named {name!r}.{advice}")
    if call.failed or call.stop is None:
        raise UsageError(
            f"{name or whole} did not return, so it has no outputs. Extract the part before its "
            "failure with outputs=[step], or write the failure out with trace.reproducer(folder)."
        )
    later = [x for step in record.steps[call.stop :] for x in step.operands]
    read = {x for value in (*later, *record.results) for x in value.history()}
    made = (value for step in record.steps[call.start : call.stop] for value in step.outputs)
    outputs = [value for value in made if value in read or value is call.output]
    steps = {step.index for step in record.steps[call.start : call.stop] if not step.failed}
    return Region(name or whole, steps, outputs, call=call)


def _matched(text: str, clusters: Collection[str]) -> str:
    """A pattern stands for the one cluster that it fits."""
    found = list(filter(Pattern(text, clusters).fits, clusters))
    if len(found) > 1:
        raise UsageError(f"{text!r} fits {listed(map(repr, found), most=4)}. Name one of them.")
    return found[0] if found else text


def region_between(record: Record, inputs: Any, outputs: Any) -> Region:
    """All that the outputs need, back to the inputs. Where a path from the model's own inputs
    bypasses those, the tensor at which it joins is a further input."""
    starts = [] if inputs is None else _steps(record, inputs, "inputs")
    given = [value for step in starts for value in step.outputs]
    if outputs is None:
        wanted = [value for value in record.results if value.step is not None]
    else:
        wanted = [value for step in _steps(record, outputs, "outputs") for value in step.outputs]
    if not wanted:
        raise UsageError("There is nothing to return. Name at least one step in outputs=[...].")

    stops = {step.index for step in starts}
    steps = ancestors(record, wanted, stops)
    if starts:
        downstream = descendants(record, steps, given)
        bypassing = _fed_by_model_inputs(record, steps) - downstream
        steps = ancestors(record, wanted, stops | bypassing)
    used = {
        x for index in steps for value in record.steps[index].operands for x in _producers(value)
    }
    if unused := sorted(stops - used):
        raise UsageError(f"No output is computed from step {listed(unused)}, so it is no input.")
    if unconnected := sorted(
        {x.step for x in wanted if x.step not in steps and x.step is not None}
    ):
        raise UsageError(f"Step {listed(unconnected)} is not computed from any of the inputs.")
    title = f"steps_{min(steps)}_to_{max(steps)}" if len(steps) > 1 else f"step_{min(steps)}"
    return Region(title, steps, wanted, given, ends_run=outputs is None)


def ancestors(record: Record, values: Iterable[Value], stops: Collection[int]) -> set[int]:
    found: set[int] = set()
    pending = [index for value in values for index in _producers(value)]
    while pending:
        if (index := pending.pop()) not in found and index not in stops:
            found.add(index)
            pending += [x for value in record.steps[index].operands for x in _producers(value)]
    return found


def descendants(record: Record, among: Iterable[int], values: Iterable[Value]) -> set[int]:
    reached, found = set(values), set()
    for step in (record.steps[index] for index in sorted(among)):
        if any(x in reached or x.step in found for y in step.operands for x in (y, y.before or y)):
            found.add(step.index)
    return found


def _fed_by_model_inputs(record: Record, among: Collection[int]) -> set[int]:
    operands = (value for index in among for value in record.steps[index].operands)
    inputs = [
        x for value in operands for x in (value, value.before or value) if x.origin == "input"
    ]
    return descendants(record, among, inputs)


def _producers(value: Value) -> Iterator[int]:
    """The step that made it, and any that wrote to it through a view. A replacement has none."""
    for version in value.history():
        if version.replaced_at:
            return
        if version.step is not None:
            yield version.step


def _steps(record: Record, numbers: Any, role: str) -> list[Step]:
    several = isinstance(numbers, Iterable) and not isinstance(numbers, str)
    steps: dict[int, Step] = {}
    for number in numbers if several else [numbers]:
        try:
            step = record.steps[operator.index(number)]
        except (TypeError, IndexError):
            count = counted(len(record.steps), "step")
            raise UsageError(
                f"`{role}` takes step numbers, and there is no step {number!r}: this trace has "
                f"{count}, from 0."
            ) from None
        if not step.outputs:
            reason = "raised an error" if step.failed else "returns no tensor"
            raise UsageError(
                f"Step {step.index} ({step.op}) {reason}, so it is none of the {role}."
            )
        steps[step.index] = step
    return list(steps.values())
