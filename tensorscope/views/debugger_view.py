"""Where a debugger is, compactly, as text and as HTML."""

import linecache
import textwrap
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, dtype_text, shape_text, statistics_text
from tensorscope.record.steps import Value
from tensorscope.stepping.breakpoints import Trap
from tensorscope.stepping.session import Session
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.sites import site_at
from tensorscope.tracing.source import place
from tensorscope.tracing.statistics import statistics
from tensorscope.views.findings_html import findings_html
from tensorscope.views.markup import Html, grid, heading, page, tag
from tensorscope.views.report import Report, findings_text
from tensorscope.views.trace_html import STATISTICS_HEADINGS, statistics_cells

_CONTEXT = 2  # lines on each side
_MAX_TENSORS = 4  # inputs, and outputs


def debugger_text(
    session: Session[Any], frame: FrameType | None, findings: Sequence[Finding]
) -> str:
    lines = [" ".join(filter(None, [*position_of(session), *reasons_of(session), _place(frame)]))]
    lines += [f"  | {text.strip()}" for _, text, here in excerpt_of(frame) if here]
    for label, value in tensors_of(session):
        stats = f": {statistics_text(value.stats)}" if value.stats else ""
        lines.append(f"  {label:6} {shape_text(value.shape)} {dtype_text(value.dtype)}{stats}")
    notes = (f"Note: {note}" for note in session.run.tracer.record.notes)
    return "\n".join([*lines, *findings_text(findings), *notes])


def debugger_html(
    session: Session[Any], frame: FrameType | None, findings: Sequence[Finding]
) -> str:
    title, where = position_of(session)
    badges = (tag("span.badge.warning", reason) for reason in reasons_of(session))
    rows = [
        tag(
            "tr",
            tag("td", tag("b", label) if label.startswith("out") else label),
            tag("td", shape_text(value.shape)),
            tag("td.muted", dtype_text(value.dtype)),
            statistics_cells(value.stats),
        )
        for label, value in tensors_of(session)
    ]
    tensors = grid("rows", ["", "shape", "dtype", *STATISTICS_HEADINGS], rows)
    return page(
        heading(title, where, *badges, _place(frame)),
        _source_html(frame),
        tag("div.scroll", tensors) if rows else None,
        findings_html(findings) if findings else None,
        (tag("div.note", note) for note in session.run.tracer.record.notes),
    )


def source_text(frame: FrameType | None) -> str:
    lines = (
        f"{'->' if here else '  '} {number:4} {text}" for number, text, here in excerpt_of(frame, 5)
    )
    return Report("\n".join(lines))


def trap_text(trap: Trap) -> str:
    where = "on entering" if trap.on_entry else "at"
    parts = [f"Breakpoint {trap.number} {where} {trap.target.selector}"]
    if trap.when is not None:
        parts.append(f"when {getattr(trap.when, '__name__', trap.when)}")
    parts += [f"on hit {trap.hit}" if trap.hit else "", "" if trap.enabled else "disabled"]
    return ", ".join(filter(None, parts))


def position_of(session: Session[Any]) -> tuple[str, str]:
    """What has just happened, and where."""
    record, steps = session.run.tracer.record, counted(session.position + 1, "step")
    if session.is_running:
        return "Running", f"after {steps}"
    if session.pause is None:
        failed = session.run.diagnosis.crash or session.run.hooks.error
        return (
            "Stopped" if session.stopped else "Failed" if failed else "Finished",
            f"after {steps}",
        )
    event = session.pause.event
    module = event.call.path if event.call else ""
    inside, after = f"in {module}" if module else "", f"after step {session.position}"
    if event.kind == "op":
        return (
            f"Step {session.position}: {record.steps[-1].op}{' raised' if event.error else ''}",
            inside,
        )
    if event.kind in ("tap", "node"):
        title = f"{event.kind.capitalize()} {event.name.partition(':')[2]}"
        return title, f"{inside} {after}".strip()
    return f"{'Entering' if event.kind == 'entry' else 'Leaving'} {module or 'the model'}", after


def reasons_of(session: Session[Any]) -> list[str]:
    traps = session.pause.traps if session.pause else []
    return [f"[breakpoint {x.number}]" for x in traps] + (
        ["[edited]"] if session.draft.changes() else []
    )


def tensors_of(session: Session[Any]) -> Iterator[tuple[str, Value]]:
    if session.pause is None:
        return
    event = session.pause.event
    inputs = [] if event.kind == "tap" else main_tensors(event.arguments)
    keywords = {id(x): name for name, x in event.arguments[1].items()} if inputs else {}
    for side, tensors in (("in", inputs), ("out", main_tensors(session.draft.output))):
        for index, tensor in enumerate(tensors[:_MAX_TENSORS]):
            value = describe(tensor)
            value.stats = statistics(tensor)
            which = keywords.get(id(tensor), index) if side == "in" else index
            yield f"{side} {which}" if len(tensors) > 1 else side, value


def _place(frame: FrameType | None) -> str:
    return f"({place(site_at(frame, frame.f_lineno, frame.f_lasti))})" if frame else ""


def excerpt_of(frame: FrameType | None, context: int = _CONTEXT) -> list[tuple[int, str, bool]]:
    """Each line's number and text, and whether it is the current one. Within the function."""
    if frame is None:
        return []
    code, here = frame.f_code, frame.f_lineno
    last = max((line or 0 for _, line, _, _ in code.co_positions()), default=here)
    numbers = range(max(code.co_firstlineno, here - context), min(last, here + context) + 1)
    text = textwrap.dedent("".join(linecache.getline(code.co_filename, n) for n in numbers))
    return [(n, line, n == here) for n, line in zip(numbers, text.splitlines(), strict=False)]


def _source_html(frame: FrameType | None) -> Html | None:
    lines = [
        tag("div.here" if here else "div", tag("span.muted", f"{number:4}  "), text)
        for number, text, here in excerpt_of(frame)
    ]
    return tag("div.source.mono", lines) if lines else None
