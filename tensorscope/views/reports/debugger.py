"""The report of a debugger: where it is, and the tensors there."""

import linecache
import textwrap
from collections.abc import Iterator
from types import FrameType

from tensorscope.record.notation import counted
from tensorscope.record.steps import Value
from tensorscope.session.debugging import DebugSession
from tensorscope.stepping.breakpoints import BreakpointState
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.sites import frame_site
from tensorscope.tracing.source import place
from tensorscope.tracing.statistics import statistics
from tensorscope.views.reports import parts
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import VALUE_HEADINGS, PlainText, Table, cell, row, value_cells
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.verdict import Badge, run_verdict

_CONTEXT = 2  # lines on each side
_MAX_TENSORS = 4  # inputs, and outputs


def debugger_report(session: DebugSession) -> Report:
    run, frame = session.run, session.frame
    verdict = run_verdict(run)
    badges = [Badge("warning", reason) for reason in reasons_of(session)]
    if run.finished or verdict.gaps:  # "Step 3" already says that the rest is still to come
        badges += verdict.badges
    title, where = " ".join(filter(None, position_of(session))), _place(frame)
    headline = " ".join(filter(None, [title, *(f"[{x.text}]" for x in badges), where]))
    rows = [row(cell(label, "strong"), value_cells(x)) for label, x in tensors_of(session)]
    tensors = Table(["", *VALUE_HEADINGS], rows, style="")
    return Report(
        parts.heading(headline, title, *badges, where),
        _source(frame),
        Element("", tensors, text=tensors.text(gap=" ")) if rows else None,
        parts.gap_lines(verdict.gaps),
        FindingList(run.findings(), separator="\n"),
        parts.note_lines(run.record.notes),
        separator="\n",
    )


def source_text(frame: FrameType | None) -> str:
    lines = (
        f"{'->' if here else '  '} {number:4} {text}" for number, text, here in excerpt_of(frame, 5)
    )
    return PlainText("\n".join(lines))


def breakpoint_text(point: BreakpointState) -> str:
    where = "on entering" if point.on_entry else "at"
    parts = [f"Breakpoint {point.number} {where} {point.target.selector}"]
    if point.when is not None:
        parts.append(f"when {getattr(point.when, '__name__', point.when)}")
    parts += [f"on hit {point.hit}" if point.hit else "", "" if point.enabled else "disabled"]
    return ", ".join(filter(None, parts))


def position_of(session: DebugSession) -> tuple[str, str]:
    """What has just happened, and where."""
    record, steps = session.run.record, counted(session.position + 1, "step")
    if session.is_running:
        return "Running", f"after {steps}"
    if session.pause is None:
        failed = session.run.error is not None or session.recording.hooks.error is not None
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


def reasons_of(session: DebugSession) -> list[str]:
    breakpoints = session.pause.breakpoints if session.pause else []
    edits = ["edited"] * session.is_edited + ["edit ahead"] * session.has_edit_ahead
    return [f"breakpoint {x.number}" for x in breakpoints] + edits


def tensors_of(session: DebugSession) -> Iterator[tuple[str, Value]]:
    if session.pause is None:
        return
    event = session.pause.event
    inputs = [] if event.kind == "tap" else main_tensors(event.arguments)
    keywords = {id(x): name for name, x in event.arguments[1].items()} if inputs else {}
    for side, tensors in (("in", inputs), ("out", main_tensors(session.pending_output.output))):
        for index, tensor in enumerate(tensors[:_MAX_TENSORS]):
            value = describe(tensor)
            value.stats = statistics(tensor)
            which = keywords.get(id(tensor), index) if side == "in" else index
            yield f"{side} {which}" if len(tensors) > 1 else side, value


def _place(frame: FrameType | None) -> str:
    return f"({place(frame_site(frame))})" if frame else ""


def excerpt_of(frame: FrameType | None, context: int = _CONTEXT) -> list[tuple[int, str, bool]]:
    """Each line's number and text, and whether it is the current one. Within the function."""
    if frame is None:
        return []
    code, here = frame.f_code, frame.f_lineno
    last = max((line or 0 for _, line, _, _ in code.co_positions()), default=here)
    numbers = range(max(code.co_firstlineno, here - context), min(last, here + context) + 1)
    text = textwrap.dedent("".join(linecache.getline(code.co_filename, n) for n in numbers))
    return [(n, line, n == here) for n, line in zip(numbers, text.splitlines(), strict=False)]


def _source(frame: FrameType | None) -> Element | None:
    lines = [
        Element(
            "div.here" if here else "div",
            Element("span.muted", f"{number:4}  "),
            line,
            text=f"  | {line.strip()}" * here,
        )
        for number, line, here in excerpt_of(frame)
    ]
    return Element("div.source.mono", lines) if lines else None
