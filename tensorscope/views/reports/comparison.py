"""The report of a comparison: the verdict, where the two diverge, and the rows."""

import math
from collections.abc import Iterable, Iterator, Sequence

from tensorscope.comparison.result import Result, Row, Unpaired
from tensorscope.record.notation import counted, listed
from tensorscope.tracing.source import line_text
from tensorscope.views.reports.findings import INDENTED, Location
from tensorscope.views.reports.parts import (
    Foldout,
    Group,
    Heading,
    HtmlOnly,
    Paragraph,
    Report,
    ReportPart,
    SourceLines,
    note_parts,
)
from tensorscope.views.reports.table import Table, TableCell, TableRow
from tensorscope.views.verdict import Badge

_MAX_NAMED = 4
_MAX_ROWS = 600  # keeps a saved notebook small
_LEAD = 3  # rows shown before the first that adds error
_WORTH_SAYING = ("no counterpart", "unreadable")
_STYLES = {"ok": "muted", "new": "error", "raised": "error", "inherited": "warning"}
_HEADINGS = ["#.num", "module", "op", "status", "rel error.num", "new.num", "abs error.num"]
_HEADINGS += ["cosine.num", "non-finite.num", "passing rtol.num", "candidate"]


def comparison_report(result: Result) -> Report:
    verdict, title = result.verdict, f"{result.reference} against {result.candidate}"
    extent = counted(sum(row.status != "raised" for row in result.rows), "row")
    return Report(
        Heading(title, [Badge(verdict.level, verdict.headline)], asides=[extent]),
        *(Paragraph(caveat.text, "note.gap") for caveat in result.caveats),
        _divergence(result.first) if result.first else None,
        Group(*map(Paragraph, summary(result))),
        *note_parts(result.notes, is_literal=False),
        HtmlOnly(lambda: _tables(result)),
    )


def size(row: Row) -> str:
    """How large a row's error is, and which tolerance would pass it."""
    if not math.isfinite(row.passing_rtol):
        return "No tolerance would pass." if row.status == "new" and not row.cause else ""
    return (
        f"The relative error is {error_text(row.rel_error)}, and elements differ by up to "
        f"{error_text(row.abs_error)}. That would pass with rtol={_up(row.passing_rtol)}; the "
        f"tolerance is {row.rtol:g}."
    )


def summary(result: Result) -> list[str]:
    """What holds for the comparison as a whole."""
    lines, first = [], result.first
    if result.outputs:
        worst = max(result.outputs, key=lambda row: row.passing_rtol)
        said = "The output" if len(result.outputs) == 1 else f"The worst output, `{worst.op}`,"
        passes = math.isfinite(worst.passing_rtol) and worst.status != "ok"
        lines.append(
            f"{said} has a relative error of {error_text(worst.rel_error)}"
            + (f", and would pass with rtol={_up(worst.passing_rtol)}." if passes else ".")
        )
        if first is None and worst.status != "ok":
            lines.append("No step adds more than the tolerance: rounding adds up along the way.")
    others = [x for x in result.rows if x is not first]
    elsewhere = (x for x in others if x.status == "new" and first and x.name != first.name)
    if names := _named(x.name for x in elsewhere):
        lines.append(f"Error is also added in {names}.")
    lines += [
        f"Later, {_location(x).text()} fails. {x.cause}" for x in others if x.status == "raised"
    ]
    if names := _named(x.name for x in others if x.status == "absorbed"):
        lines.append(f"Differences in {names} do not last.")
    if names := _named(x.name for x in result.unpaired if x.reason in _WORTH_SAYING):
        lines.append(f"Not paired: {names}.")
    return lines


def error_text(number: float) -> str:
    if math.isnan(number):
        return ""
    return f"{number:.1e}" if 0 < number < 0.01 or 1e4 <= number < math.inf else f"{number:.3g}"


def _location(row: Row) -> Location:
    return Location(row.op or "the call", row.module, row.site, row.step)


def _divergence(row: Row) -> ReportPart:
    lead = Group(Paragraph(row.cause, "strong"), Paragraph(size(row)), separator=INDENTED)
    source = SourceLines([line_text(row.site)])
    return Group(_location(row), source, lead, style="explanation", separator=INDENTED)


def _tables(result: Result) -> Iterator[ReportPart]:
    yield Foldout("Rows", _rows(result.rows, result.first), is_open=result.first is not None)
    if result.unpaired:
        yield Foldout(f"Not paired ({len(result.unpaired):,})", _unpaired(result.unpaired))


def _rows(rows: Sequence[Row], first: Row | None) -> Table:
    """They start just before `first`, as a static table cannot be scrolled there."""
    start = max(next((i for i, row in enumerate(rows) if row is first), 0) - _LEAD, 0)
    stop = min(start + _MAX_ROWS, len(rows))
    shown: list[TableRow | str] = [_row(i, rows[i], rows[i] is first) for i in range(start, stop)]
    if start:
        shown.insert(0, f"{counted(start, 'earlier row')}: see .table")
    if stop < len(rows):
        shown.append(f"{counted(len(rows) - stop, 'more row')}: see .table")
    return Table(_HEADINGS, shown, "tall")


def _row(number: int, row: Row, is_first: bool) -> TableRow:
    counts = row.reference_nonfinite, row.candidate_nonfinite
    return TableRow(
        TableCell(str(number), "num.muted"),
        TableCell(row.module, "path", row.module),
        TableCell(row.op, "op.strong", row.op),
        TableCell(row.status, _STYLES.get(row.status, ""), row.cause or None),
        *(TableCell(error_text(x), "num") for x in (row.rel_error, row.new_error, row.abs_error)),
        TableCell("" if math.isnan(row.cosine) else f"{row.cosine:.5f}", "num"),
        TableCell("{:,} | {:,}".format(*counts) if any(counts) else "·", "num"),
        TableCell(error_text(row.passing_rtol), "num"),
        TableCell(row.candidate, "path.muted", row.candidate),
        mark="flagged" if is_first else "blamed" if row.status == "new" else "",
    )


def _unpaired(unpaired: Sequence[Unpaired]) -> Table:
    rows = [TableRow(x.side, x.name, TableCell(x.reason, "muted")) for x in unpaired[:_MAX_ROWS]]
    return Table(["side", "module", "reason"], rows)


def _named(names: Iterable[str]) -> str:
    return listed((f"`{name}`" for name in dict.fromkeys(names)), most=_MAX_NAMED)


def _up(number: float) -> str:
    """Two digits, rounded up, so that it does pass when it is typed in."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1) if number > 0 else 1.0
    return f"{math.ceil(number / unit) * unit:.2g}"
