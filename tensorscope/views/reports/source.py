"""The report of a listing: each line of source, and at its end what it gave."""

from collections.abc import Iterator

from tensorscope.inspection.source.hints import Hint
from tensorscope.inspection.source.listing import Line, ListedFile, Listing
from tensorscope.inspection.source.wording import results_text, values_in
from tensorscope.record.notation import counted, listed, statistics_text
from tensorscope.views.reports import parts
from tensorscope.views.reports.tree import Element, Report

_MAX_HTML_LINES = 1500  # keeps a saved notebook small
_MAX_CALLS, _MAX_TENSORS = 6, 4  # in a tooltip
_TAB = 4
_WIDEST_ALIGNED = 72  # a longer line does not push the hints of all others out


def source_report(name: str, listing: Listing) -> Report:
    count = counted(sum(x.is_annotated for f in listing.files for x in f.lines.values()), "line")
    gone = f"The text of {listed(listing.missing.values())} is gone, or differs from what ran."
    remarks = listing.remarks + [gone] * bool(listing.missing)
    if not (listing.files or remarks):
        remarks = ["No line of source is known to have given a tensor."]
    room, files = _MAX_HTML_LINES, []
    for file in listing.files:
        files.append(_file(file, room))
        room = max(room - len(file.lines), 0)
    heading = parts.heading(f"Source of {name}: {count}.", name, count)
    return Report(heading, files, parts.note_lines(remarks))


def _file(file: ListedFile, room: int) -> Element:
    lines = file.in_order()
    digits = len(str(lines[-1].number))
    lengths = (len(x.text.expandtabs(_TAB)) for x in lines if x.is_annotated)
    width = max((x for x in lengths if x <= _WIDEST_ALIGNED), default=0)
    rows: list[Element] = []
    for position, line in enumerate(lines):
        if position and line.number > lines[position - 1].number + 1:
            rows.append(Element("span.line.muted", "⋮".rjust(digits), parts.html_only("\n")))
        row = _row(line, digits, width)
        rows.append(row if position < room or line.marks else Element("", text=row.text()))
    title = Element("div.mono.strong", file.label, title=file.name)
    listing = Element("pre.listing.mono", rows, separator="\n", tabindex=0)
    rest = f"Only the first {_MAX_HTML_LINES:,} lines are shown. Printing it gives them all."
    cut = parts.html_only(parts.paragraph(rest, "muted")) if 0 < room < len(lines) else None
    shown = Element("div", title, listing, cut, separator="\n")
    return shown if room or any(x.marks for x in lines) else Element("", text=shown.text())


def _row(line: Line, digits: int, width: int) -> Element:
    """Spaces and line breaks lay it out, so it reads the same without a stylesheet."""
    text = line.text.expandtabs(_TAB)
    number = Element("span.number", str(line.number).rjust(digits), " | " if line.text else " |")
    ends = [
        line.shapes and Element("span.hint", line.shapes, title="\n".join(_tooltip(line)) or None),
        line.note and Element("span.muted", line.note),
        *(Element(f"span.mark.{x.kind}", x.label, title=x.text) for x in line.marks),
    ]
    end = [x for part in ends if part for x in (Element("span.muted", " · "), part)][1:]
    lead = Element("span.number", " " * (width - len(text)), "  # ") if end else None
    style = f"span.line.is-{line.marks[0].kind}" if line.marks else "span.line"
    return Element(style, number, text, lead, end, parts.html_only("\n"))


def _tooltip(line: Line) -> Iterator[str]:
    for hint in line.hints:
        yield from _calls_text(hint)


def _calls_text(hint: Hint) -> Iterator[str]:
    calls = hint.calls()
    if len(calls) > _MAX_CALLS:
        yield f"The last {_MAX_CALLS} of {len(calls):,} calls:"
    for call in map(hint.call, calls[-_MAX_CALLS:]):
        for name, value in list(values_in(call.result))[:_MAX_TENSORS]:
            step = "" if value.step is None else f"step {value.step}"
            where = " ".join(filter(None, [step, call.module and f"in {call.module}", name]))
            stats = f", {statistics_text(value.stats)}" if value.stats else ""
            yield f"{where}: {results_text([value])}{stats}".removeprefix(": ")
