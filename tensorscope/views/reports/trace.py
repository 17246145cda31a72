"""The report of a run: its verdict, its findings, its steps and what its hooks kept."""

from collections.abc import Iterator, Mapping, Sequence

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, dtype_text, seconds_text, shape_text
from tensorscope.record.steps import ModuleCall, Step, Value
from tensorscope.session.run import Run
from tensorscope.tracing.source import line_text, place
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import (
    Foldout,
    Heading,
    HtmlOnly,
    Report,
    ReportPart,
    gap_parts,
    note_parts,
)
from tensorscope.views.reports.table import VALUE_HEADINGS, Table, TableCell, TableRow, ValueCells
from tensorscope.views.verdict import run_verdict

_MAX_ROWS = 1000  # keeps a saved notebook small


def trace_report(run: Run) -> Report:
    record, findings, verdict = run.record, run.findings(), run_verdict(run)
    extent = f"{counted(len(record.steps), 'step')} in {seconds_text(record.seconds)}"
    calls = [counted(len(record.calls), "module call")] * bool(record.calls)
    return Report(
        Heading(run.name, [extent, *verdict.badges], "Trace of {}: {}.", asides=calls),
        *gap_parts(verdict.gaps),
        FindingList(findings),
        *note_parts(record.notes),
        HtmlOnly(lambda: _tables(run, findings)),
    )


def _tables(run: Run, findings: Sequence[Finding]) -> Iterator[ReportPart]:
    if steps := run.record.steps:
        yield Foldout("Steps", _steps(steps, findings), is_open=not findings)
    elif calls := run.record.calls:
        yield Foldout("Modules", _modules(calls), is_open=True)
    if kept := run.tensors.described():
        yield Foldout(f"Kept tensors ({len(kept):,})", _kept(kept))


def _steps(steps: Sequence[Step], findings: Sequence[Finding]) -> Table:
    marks = {found.cause.step: "blamed" for found in findings}
    marks |= {found.step: "flagged" for found in findings}
    half = _MAX_ROWS // 2
    shown = steps if len(steps) <= _MAX_ROWS else [*steps[:half], *steps[-half:]]
    rows: list[TableRow | str] = [_step_row(step, marks.get(step.index, "")) for step in shown]
    if rest := len(steps) - len(shown):
        rows.insert(half, f"{counted(rest, 'more step')}: see trace.steps")
    return Table(["#.num", "op", "module", *VALUE_HEADINGS, "time.num", "line"], rows, "tall")


def _step_row(step: Step, mark: str) -> TableRow:
    return TableRow(
        TableCell(str(step.index), "num.muted"),
        TableCell(step.op, "op.strong", step.op),
        TableCell(step.module, "path", step.module),
        ValueCells(next(iter(step.outputs), None), step.failed, len(step.outputs) - 1),
        TableCell("" if step.failed else seconds_text(step.seconds), "num.muted"),
        TableCell(place(step.site), "muted", line_text(step.site)),
        mark=mark,
    )


def _modules(calls: Sequence[ModuleCall]) -> Table:
    rows = [
        TableRow(call.path, TableCell(call.kind, "muted"), ValueCells(call.output, call.failed))
        for call in calls[:_MAX_ROWS]
    ]
    return Table(["module", "class", *VALUE_HEADINGS], rows, "tall")


def _kept(kept: Mapping[str, Value]) -> Table:
    rows = [
        TableRow(name, shape_text(value.shape), dtype_text(value.dtype), str(value.device))
        for name, value in list(kept.items())[:_MAX_ROWS]
    ]
    return Table(["name", "shape", "dtype", "device"], rows)
