"""The report of a run: its verdict, its findings, its steps and what its hooks kept."""

from collections.abc import Iterator, Mapping, Sequence

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, dtype_text, seconds_text, shape_text
from tensorscope.record.steps import ModuleCall, Step, Value
from tensorscope.session.run import Run
from tensorscope.tracing.source import leading, line_text, place
from tensorscope.views.reports import parts
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import VALUE_HEADINGS, Table, cell, foldout, row, value_cells
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.verdict import run_verdict

_MAX_ROWS = 1000  # keeps a saved notebook small


def trace_report(run: Run) -> Report:
    record, findings, verdict = run.record, run.findings(), run_verdict(run)
    steps, seconds = counted(len(record.steps), "step"), seconds_text(record.seconds)
    calls = counted(len(record.calls), "module call") if record.calls else ""
    headline = f"Trace of {run.name}: {steps} in {seconds}, {verdict.text}."
    facts = [steps, calls, seconds]
    if run.provenance.findings_only:
        facts = [counted(run.provenance.iteration or 0, "iteration")]
        headline = f"Watch of {run.name}: {facts[0]}, {verdict.text}."
    return Report(
        parts.heading(headline, run.name, *verdict.badges, *facts),
        parts.gap_lines(verdict.gaps),
        FindingList(findings),
        parts.note_lines(record.notes),
        parts.html_only(_tables(run, findings)),
    )


def _tables(run: Run, findings: Sequence[Finding]) -> Iterator[Element]:
    if steps := run.record.steps:
        yield foldout("Steps", _steps(steps, findings), is_open=not findings)
    elif calls := run.record.calls:
        yield foldout("Modules", _modules(calls), is_open=True)
    if kept := run.tensors.described():
        yield foldout(f"Kept tensors ({len(kept):,})", _kept(kept))


def _steps(steps: Sequence[Step], findings: Sequence[Finding]) -> Table:
    marks = {found.cause.step: "blamed" for found in findings}
    marks |= {found.step: "flagged" for found in findings}
    half = _MAX_ROWS // 2
    shown = steps if len(steps) <= _MAX_ROWS else [*steps[:half], *steps[-half:]]
    rows: list[Element | str] = [_step_row(step, marks.get(step.index, "")) for step in shown]
    if rest := len(steps) - len(shown):
        rows.insert(half, f"{counted(rest, 'more step')}: see trace.steps")
    return Table(["#.num", "op", "module", *VALUE_HEADINGS, "time.num", "line"], rows, "tall")


def _step_row(step: Step, mark: str) -> Element:
    return row(
        cell(step.index, "num.muted"),
        cell(step.op, "op.strong", step.op),
        cell(step.module, "path", step.module),
        value_cells(next(iter(step.outputs), None), step.failed, len(step.outputs) - 1),
        cell("" if step.failed else seconds_text(step.seconds), "num.muted"),
        cell(place(step.site), "muted", line_text(leading(step.site))),
        mark=mark,
    )


def _modules(calls: Sequence[ModuleCall]) -> Table:
    rows = [
        row(call.path, cell(call.kind, "muted"), value_cells(call.output, call.failed))
        for call in calls[:_MAX_ROWS]
    ]
    return Table(["module", "class", *VALUE_HEADINGS], rows, "tall")


def _kept(kept: Mapping[str, Value]) -> Table:
    rows = [
        row(name, shape_text(value.shape), dtype_text(value.dtype), str(value.device))
        for name, value in list(kept.items())[:_MAX_ROWS]
    ]
    return Table(["name", "shape", "dtype", "device"], rows)
