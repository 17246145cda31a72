"""A trace as HTML: its findings, its steps and what its hooks kept."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tensorscope.record.findings import Finding
from tensorscope.record.notation import (
    counted,
    dtype_text,
    number_text,
    seconds_text,
    shape_text,
)
from tensorscope.record.steps import ModuleCall, Record, Statistics, Step, Value
from tensorscope.tracing.source import line_text, place
from tensorscope.views.findings_html import findings_html
from tensorscope.views.markup import Html, grid, heading, page, tag
from tensorscope.views.report import severity_counts

_MAX_ROWS = 1000  # keeps a saved notebook small
STATISTICS_HEADINGS = ["min.num", "max.num", "mean.num", "std.num", "NaN.num", "inf.num"]


def trace_html(
    name: str, record: Record, findings: Sequence[Finding], kept: Mapping[str, Value]
) -> str:
    badges = [tag(f"span.badge.{kind}", text) for kind, text in severity_counts(findings)]
    return page(
        heading(
            name,
            *(badges or [tag("span.badge.good", "no findings")]),
            counted(len(record.steps), "step"),
            counted(len(record.calls), "module call") if record.calls else "",
            seconds_text(record.seconds),
        ),
        findings_html(findings) if findings else None,
        (tag("div.note", note) for note in record.notes),
        _section("Steps", steps_html(record.steps, findings), not findings)
        if record.steps
        else None,
        _section("Modules", _modules(record.calls), is_open=True)
        if record.calls and not record.steps
        else None,
        _section(f"Kept tensors ({len(kept):,})", _kept(kept), is_open=False) if kept else None,
    )


def steps_html(steps: Sequence[Step], findings: Sequence[Finding] = ()) -> Html:
    marks = {found.cause.step: "blamed" for found in findings}
    marks |= {found.step: "flagged" for found in findings}
    headings = ["#.num", "op", "module", "shape", "dtype", *STATISTICS_HEADINGS, "time.num", "line"]
    half = _MAX_ROWS // 2
    shown = steps if len(steps) <= _MAX_ROWS else [*steps[:half], *steps[-half:]]
    rows = [_step_row(step, marks.get(step.index, "")) for step in shown]
    if len(steps) > _MAX_ROWS:
        gap = f"{counted(len(steps) - _MAX_ROWS, 'more step')}: see trace.steps"
        rows.insert(half, tag("tr", tag("td.muted", gap, colspan=len(headings))))
    return tag("div.scroll.tall", grid("rows", headings, rows), tabindex=0)


def statistics_cells(stats: Statistics | None) -> Iterator[Html]:
    if stats is None:
        yield tag("td", colspan=len(STATISTICS_HEADINGS))
        return
    for number in stats[:4]:
        yield tag("td.num", "" if math.isnan(number) else number_text(number))
    for count, style in ((stats.nan, "error"), (stats.inf, "warning")):
        yield tag(f"td.num.{style}", f"{count:,}") if count else tag("td.num.muted", "·")


def _section(title: str, body: Html, is_open: bool) -> Html:
    return tag("details", tag("summary", title), body, open="" if is_open else None)


def _step_row(step: Step, mark: str) -> Html:
    value = step.outputs[0] if step.outputs else None
    shape = tag("span.error", "raised") if step.failed else ""
    if value is not None:
        more = f" +{len(step.outputs) - 1}" if len(step.outputs) > 1 else ""
        shape = shape_text(value.shape) + more
    return tag(
        f"tr.{mark}",
        tag("td.num.muted", step.index),
        tag("td.op", tag("b", step.op), title=step.op),
        tag("td.path", tag("span", step.module), title=step.module),
        tag("td", shape),
        tag("td.muted", dtype_text(value.dtype) if value else ""),
        statistics_cells(value.stats if value else None),
        tag("td.num.muted", "" if step.failed else seconds_text(step.seconds)),
        tag("td.muted", place(step.site), title=line_text(step.site)),
    )


def _modules(calls: Sequence[ModuleCall]) -> Html:
    rows = (
        tag(
            "tr",
            tag("td", call.path),
            tag("td.muted", call.kind),
            tag("td", shape_text(call.output.shape) if call.output else "raised" * call.failed),
            statistics_cells(call.output.stats if call.output else None),
        )
        for call in calls[:_MAX_ROWS]
    )
    headings = ["module", "class", "shape", *STATISTICS_HEADINGS]
    return tag("div.scroll.tall", grid("rows", headings, rows), tabindex=0)


def _kept(kept: Mapping[str, Value]) -> Html:
    rows = (
        tag(
            "tr",
            tag("td", name),
            tag("td", shape_text(value.shape)),
            tag("td.muted", dtype_text(value.dtype)),
            tag("td.muted", value.device),
        )
        for name, value in list(kept.items())[:_MAX_ROWS]
    )
    return tag("div.scroll.tall.snug", grid("rows", ["name", "shape", "dtype", "device"], rows))
