"""The trace's headline, its steps a page at a time, and the selection."""

import bisect
import fnmatch
import functools
import itertools
from collections.abc import Iterator, Sequence

from tensorscope.api.trace import Trace, run_of
from tensorscope.extraction.reproducing.planning import can_be_reproduced
from tensorscope.jupyter.panels.serialization import Json, place_json, value_json
from tensorscope.jupyter.viewer import Subject
from tensorscope.record.notation import seconds_text
from tensorscope.record.steps import Step

_MAX_ROWS = 300


def state(subject: Subject) -> Json | None:
    if (trace := subject.trace) is None:
        return None
    severities = [found.severity for found in run_of(trace).findings()]
    return {
        "name": run_of(trace).name,
        "steps": len(run_of(trace).record.steps),
        "time": seconds_text(run_of(trace).record.seconds) if run_of(trace).finished else "",
        "errors": severities.count("error"),
        "warnings": severities.count("warning"),
        "notes": trace.notes,
        "canBackward": run_of(trace).returned and run_of(trace).diagnosis.gradients is None,
        "canReplay": run_of(trace).replayer is not None,
        "reproducible": list(itertools.islice(_reproducible(trace), _MAX_ROWS)),
    }


def page(subject: Subject, text: str, nonfinite: bool, start: int, count: int) -> Json:
    rows, findings = (
        _matching(subject, text, nonfinite),
        run_of(subject.required_trace()).findings(),
    )
    marks = {found.cause.step: "cause" for found in findings}
    marks |= {found.step: found.severity for found in reversed(findings)}
    shown = rows[start : start + min(count, _MAX_ROWS)]
    return {
        "total": len(rows),
        "start": start,
        "rows": [_row(x, marks.get(x.index)) for x in shown],
    }


def locate(subject: Subject, text: str, nonfinite: bool, step: int) -> int | None:
    """The step's row under this filter."""
    rows = _matching(subject, text, nonfinite)
    row = bisect.bisect_left(rows, step, key=lambda x: x.index)
    return row if row < len(rows) and rows[row].index == step else None


def select(
    subject: Subject, step: int | None = None, node: str | None = None, kept: str | None = None
) -> None:
    subject.select(step, node, kept)


def _reproducible(trace: Trace) -> Iterator[tuple[int, int | None]]:
    if run_of(trace).finished and run_of(trace).replayer is not None:
        for number, found in enumerate(run_of(trace).findings()):
            if can_be_reproduced(found, run_of(trace).diagnosis.crash):
                yield number, found.step


def _matching(subject: Subject, text: str, nonfinite: bool) -> Sequence[Step]:
    """Each word is a glob over any part of `module:op`."""
    steps, words = run_of(subject.required_trace()).record.steps, text.lower().split()
    if not (words or nonfinite):
        return steps

    @functools.cache
    def fits(module: str, op: str) -> bool:
        name = f"{module}:{op}".lower()
        return all(word in name or fnmatch.fnmatchcase(name, f"*{word}*") for word in words)

    def wanted(step: Step) -> bool:
        spoiled = any(value.stats and not value.stats.finite for value in step.outputs)
        return (spoiled or not nonfinite) and fits(step.module, step.op)

    return subject.remembered("steps", (words, nonfinite), lambda: list(filter(wanted, steps)))


def _row(step: Step, mark: str | None) -> Json:
    return {
        "step": step.index,
        "op": step.op,
        "module": step.module,
        "value": value_json(step.outputs[0] if step.outputs else None),
        "failed": step.failed,
        "time": "" if step.failed else seconds_text(step.seconds),
        "place": place_json(step.site),
        "mark": mark,
    }


REQUESTS = (page, locate, select)
