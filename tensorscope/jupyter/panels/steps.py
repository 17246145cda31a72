"""The trace's verdict, its steps a page at a time, and the selection."""

import bisect
import fnmatch
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypedDict

from tensorscope.api.trace import run_of
from tensorscope.extraction.reproducing.planning import can_be_reproduced
from tensorscope.jupyter import staleness
from tensorscope.jupyter.panels.serialization import ValueText, place_json, value_json
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.record.notation import seconds_text
from tensorscope.record.steps import Step
from tensorscope.session.run import Run
from tensorscope.views.verdict import Badge, run_verdict

_MAX_ROWS = 300
_MAX_NOTES = 50
_UNMEASURED = "This run took no statistics, so the filter cannot tell which steps have NaN or inf."


class TraceState(TypedDict):
    """The trace in view.

    `subject` is the model, dtype and inputs that it is of, and `stale` why it is out of date.
    `reproducible` has the number and the step of each finding that a script can repeat.
    """

    id: int
    subject: str
    stale: str
    steps: int
    time: str
    findings: int
    badges: Sequence[Badge]
    gaps: list[str]
    notes: list[str]
    canBackward: bool
    canReplay: bool
    reproducible: list[tuple[int, int | None]]


class Selection(TypedDict):
    """What is in focus in every view."""

    step: int | None
    node: str | None
    kept: str | None


class StepLine(TypedDict):
    """The line that made a step."""

    label: str
    text: str


class StepRow(TypedDict):
    """One step. `mark` is "cause", or the severity of a finding at the step."""

    step: int
    op: str
    module: str
    value: ValueText | None
    failed: bool
    time: str
    place: StepLine | None
    mark: str | None


class StepPage(TypedDict):
    """Some of the `total` steps that pass a filter, from row `start`."""

    total: int
    start: int
    remark: str
    rows: list[StepRow]


def version(viewer: Viewer) -> str:
    """Changes whenever the steps, the findings or the graph may have. Empty if there are none."""
    return viewer.version


def selection(viewer: Viewer) -> Selection:
    """The user's choice, or else where the debugger is, or else the first finding."""
    chosen = viewer.selection
    return {"step": chosen.step, "node": chosen.node, "kept": chosen.kept}


def state(viewer: Viewer) -> TraceState | None:
    """The trace's size, verdict and notes, and what can be done with it."""
    if (trace := viewer.trace) is None:
        return None
    run = run_of(trace)
    verdict = run_verdict(run)
    gaps = [gap.text for gap in verdict.gaps]
    return {
        "id": serial(trace),
        "subject": staleness.subject_of(run),
        "stale": "" if viewer.is_inline else staleness.why_run_is_stale(trace),
        "steps": len(run.record.steps),
        "time": seconds_text(run.record.seconds) if run.finished else "",
        "findings": len(run.findings()),
        "badges": verdict.badges,
        "gaps": _first_of(gaps),
        "notes": _first_of([note for note in trace.notes if note not in gaps]),
        "canBackward": run.returned and run.diagnosis.gradients is None,
        "canReplay": run.replayer is not None,
        "reproducible": list(itertools.islice(_reproducible(run), _MAX_ROWS)),
    }


def page(viewer: Viewer, text: str, nonfinite: bool, start: int, count: int) -> StepPage:
    """`count` of the steps that pass the filter, from row `start`."""
    rows = _matching(viewer, text, nonfinite)
    findings = run_of(viewer.require_trace()).findings()
    marks = {found.cause.step: "cause" for found in findings}
    marks |= {found.step: found.severity for found in reversed(findings)}
    shown = rows[start : start + min(count, _MAX_ROWS)]
    return {
        "total": len(rows),
        "start": start,
        "remark": _UNMEASURED if nonfinite and not _has_statistics(viewer) else "",
        "rows": [_row(x, marks.get(x.index)) for x in shown],
    }


def locate(viewer: Viewer, text: str, nonfinite: bool, step: int) -> int | None:
    """The step's row under this filter."""
    rows = _matching(viewer, text, nonfinite)
    row = bisect.bisect_left(rows, step, key=lambda x: x.index)
    return row if row < len(rows) and rows[row].index == step else None


def select(
    viewer: Viewer, step: int | None = None, node: str | None = None, kept: str | None = None
) -> None:
    """Put a step, a node or a kept tensor in focus, in every view."""
    viewer.select(step, node, kept)


def _first_of(notes: list[str]) -> list[str]:
    more = len(notes) - _MAX_NOTES
    return notes[:_MAX_NOTES] + [f"`trace.notes` has {more:,} more."] * (more > 0)


def _has_statistics(viewer: Viewer) -> bool:
    run = run_of(viewer.require_trace())
    measured = (value.stats for step in run.record.steps for value in step.outputs)
    return (run.setup is None or run.setup.stats) and any(measured)


def _reproducible(run: Run) -> Iterator[tuple[int, int | None]]:
    if run.finished and run.replayer is not None:
        for number, found in enumerate(run.findings()):
            if can_be_reproduced(found, run.diagnosis.crash):
                yield number, found.step


def _matching(viewer: Viewer, text: str, nonfinite: bool) -> Sequence[Step]:
    """Each word is a glob over any part of `module:op`."""
    steps, words = run_of(viewer.require_trace()).record.steps, text.lower().split()
    if not (words or nonfinite):
        return steps

    @functools.cache
    def fits(module: str, op: str) -> bool:
        name = f"{module}:{op}".lower()
        return all(word in name or fnmatch.fnmatchcase(name, f"*{word}*") for word in words)

    def wanted(step: Step) -> bool:
        is_nonfinite = any(value.stats and not value.stats.finite for value in step.outputs)
        return (is_nonfinite or not nonfinite) and fits(step.module, step.op)

    return viewer.cached("steps", (words, nonfinite), lambda: list(filter(wanted, steps)))


def _row(step: Step, mark: str | None) -> StepRow:
    place = place_json(step.site)
    return {
        "step": step.index,
        "op": step.op,
        "module": step.module,
        "value": value_json(step.outputs[0]) if step.outputs else None,
        "failed": step.failed,
        "time": "" if step.failed else seconds_text(step.seconds),
        "place": {"label": place["label"], "text": place["text"]} if place else None,
        "mark": mark,
    }


STATE = {"version": version, "trace": state, "selection": selection}
REQUESTS = (page, locate, select)
