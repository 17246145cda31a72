"""Finds the step at which an experiment first went wrong, and makes it a finding."""

from collections.abc import Callable, Sequence

from tensorscope.checks.catalog import Violation
from tensorscope.checks.lineage.wording import link
from tensorscope.checks.located import at_step, finding
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.steps import Record, Value


def affected_values(
    result: Value, record: Record, is_affected: Callable[[Value], bool]
) -> dict[Value, Value | None]:
    """Walk back from an output through affected values. Each, with the next on the way to it."""
    reached: dict[Value, Value | None] = {result: None}
    pending = [result]
    while pending:
        value = pending.pop()
        operands = [] if value.step is None else record.steps[value.step].operands
        for earlier in (*operands, *filter(None, [value.before])):
            if earlier.step is not None and earlier not in reached and is_affected(earlier):
                reached[earlier] = value
                pending.append(earlier)
    return reached


def affected_path(
    result: Value, record: Record, is_affected: Callable[[Value], bool]
) -> list[Value]:
    """The path to an output from the earliest of its `affected_values`."""
    reached = affected_values(result, record, is_affected)
    path = [min(reached, key=lambda value: value.step or 0)]
    while (later := reached[path[-1]]) is not None:
        path.append(later)
    return path


def blamed(
    violation: Violation,
    path: Sequence[Value],
    record: Record,
    verb: str,
    rounding_from: int | None,
) -> Finding:
    """The violation as a finding at the start of the path.

    Args:
        violation: What the experiment showed.
        path: The affected values, from the first to the output.
        record: The run that they belong to.
        verb: Completes "this is the first step to".
        rounding_from: The step from which rounding could not be taken out, if any.
    """
    step = record.producer(path[0])
    if step is None:
        return finding(violation)
    chain = tuple(
        link(record.producer(x), x, "Passed on" if i else "The first") for i, x in enumerate(path)
    )
    text = f"On the way to the output, this is the first step to {verb}."
    if rounding_from is not None and step.index >= rounding_from:
        text += f" It may be rounding: `scope.budget` ran out at step {rounding_from}."
    return at_step(finding(violation, cause=Cause(text, step.index, "", chain)), step)
