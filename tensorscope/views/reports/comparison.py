"""The report of a comparison: the verdict, where the two diverge, and the rows."""

import math
from collections.abc import Iterable, Iterator, Sequence

from tensorscope.comparison.result import Result, Row, Unpaired
from tensorscope.record.notation import counted, listed, share_text
from tensorscope.views.reports import parts
from tensorscope.views.reports.findings import INDENTED, location, source_line
from tensorscope.views.reports.parts import Table, cell, foldout, paragraph
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.verdict import Badge

_MAX_NAMED = 4
_MAX_BOLD = 200  # characters
_MAX_ROWS = 600  # keeps a saved notebook small
_LEAD = 3  # rows shown before the first that adds error
_WORTH_SAYING = ("no counterpart", "unreadable")
_STYLES = {"ok": "muted", "new": "error", "raised": "error", "inherited": "warning"}
_HEADINGS = ["#.num", "module", "op", "status", "rel error.num", "new.num", "harm.num"]
_HEADINGS += ["abs error.num", "cosine.num", "non-finite.num", "passing rtol.num", "candidate"]


def comparison_report(result: Result) -> Report:
    title = f"{result.reference} against {result.candidate}"
    claim = Badge(result.verdict.level, result.verdict.headline)
    checked = extent(result)
    subject = f"{title}, on {checked}" if checked else title
    return Report(
        parts.heading(f"{subject}: {claim.text}.", title, claim, checked),
        (paragraph(caveat.text, "note.gap") for caveat in result.caveats),
        paragraph(result.other_inputs.text, "note") if result.other_inputs else None,
        _divergence(result.first, result.outputs) if result.first else None,
        Element("div", map(paragraph, summary(result)), separator="\n"),
        parts.note_lines(map(parts.prose, result.notes)),
        parts.html_only(_tables(result)),
    )


def extent(result: Result) -> str:
    """What was compared and what was not, as in "1 output and 38 inner tensors"."""
    counts = {"output": len(result.outputs), "inner tensor": result.inner}
    counts["gradient"] = len(result.gradients)
    compared = listed(counted(x, noun) for noun, x in counts.items() if x)
    if not compared:
        return ""
    modules = {x.name for x in result.unpaired if x.reason in _WORTH_SAYING and not x.is_output}
    return (
        f"{compared} (not on {counted(len(modules), 'unpaired module')})" if modules else compared
    )


def size(row: Row) -> str:
    """How large a row's error is, and which tolerance would pass it."""
    if not math.isfinite(row.passing_rtol):
        return "No tolerance would pass." if row.status == "new" and not row.cause else ""
    whole = (
        f"Elements differ by up to {error_text(row.abs_error)}, and the tensor as a whole by "
        f"{share_text(row.rel_error)} of its norm."
    )
    return f"{row.hidden.text if row.hidden else whole} {against_tolerance(row)}"


def summary(result: Result) -> list[str]:
    """What holds for the comparison as a whole."""
    lines, first = [], result.first
    if result.outputs:
        worst = max(result.outputs, key=lambda row: row.passing_rtol)
        said = "The output" if len(result.outputs) == 1 else f"The worst output, `{worst.op}`,"
        lines.append(f"{said} {_output_size(worst)}")
        if first is None and worst.status != "ok":
            lines.append("No step adds more than the tolerance: rounding adds up along the way.")
    if result.gradients:
        worst = max(result.gradients, key=lambda row: row.passing_rtol)
        name = " in ".join(f"`{x}`" for x in (worst.op, worst.module) if x)
        said = f"The worst gradient, {name}," if worst.abs_error else "Each gradient"
        lines.append(f"{said} {_output_size(worst)}")
    others = [x for x in result.rows if x is not first]
    elsewhere = (x for x in others if x.status == "new" and first and x.name != first.name)
    if names := _named(x.name for x in sorted(elsewhere, key=lambda x: -max(0, x.harm))):
        lines.append(f"Error is also added in {names}.")
    if first and first.harm >= 0:
        lines.append(
            "`worst()` ranks the layers, and `ts.bisect` finds the fewest to keep as they were."
        )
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


def against_tolerance(row: Row) -> str:
    """Only what is measured like `rtol` stands beside it. Other sizes are percentages."""
    subject = "That" if row.hidden else "Its worst element"
    return f"{subject} needs rtol={_up(row.passing_rtol)}; the tolerance is {row.rtol:g}."


def _output_size(row: Row) -> str:
    if not math.isfinite(row.passing_rtol):
        return "differs by more than any tolerance."
    if not row.abs_error:
        return "is identical."
    whole = f"differs by {share_text(row.rel_error)} of its norm."
    whole += f" {row.hidden.text}" if row.hidden else ""
    return whole if row.status == "ok" else f"{whole} {against_tolerance(row)}"


def _harm(row: Row, outputs: Sequence[Row]) -> str:
    if not math.isfinite(row.harm + row.new_error):
        return ""
    harmed = "the part of the output that fails" if any(x.hidden for x in outputs) else "the output"
    return (
        f"On the reference's inputs its result is off by {share_text(row.new_error)} of its norm. "
        f"That alone changes {harmed} by {share_text(row.harm)}, the most of any layer tried."
    )


def _location(row: Row) -> Element:
    return location(row.op or "the call", row.module, row.site, row.step)


def _cause(cause: str) -> Element | None:
    """Of a long one, only the first sentence is bold."""
    lead, stop, rest = cause.partition(". ")
    if len(cause) <= _MAX_BOLD or lead.count("`") % 2:
        return paragraph(cause, "strong")
    return Element("div", Element("span.strong", parts.prose(lead + stop)), parts.prose(rest))


def _divergence(row: Row, outputs: Sequence[Row]) -> Element:
    said = _cause(row.cause), paragraph(_harm(row, outputs) or size(row))
    why = Element("div", *said, separator=INDENTED)
    return Element(
        "div.explanation", _location(row), source_line(row.site), why, separator=INDENTED
    )


def _tables(result: Result) -> Iterator[Element]:
    yield foldout("Rows", _rows(result.rows, result.first), is_open=result.first is not None)
    if result.unpaired:
        yield foldout(f"Not paired ({len(result.unpaired):,})", _unpaired(result.unpaired))


def _rows(rows: Sequence[Row], first: Row | None) -> Table:
    """They start just before `first`, as a static table cannot be scrolled there."""
    start = max(next((i for i, row in enumerate(rows) if row is first), 0) - _LEAD, 0)
    stop = min(start + _MAX_ROWS, len(rows))
    has_harm = any(x.harm >= 0 for x in rows)
    shown: list[Element | str] = [
        _row(i, rows[i], rows[i] is first, has_harm) for i in range(start, stop)
    ]
    if start:
        shown.insert(0, f"{counted(start, 'earlier row')}: see .table")
    if stop < len(rows):
        shown.append(f"{counted(len(rows) - stop, 'more row')}: see .table")
    return Table([x for x in _HEADINGS if has_harm or x != "harm.num"], shown, "tall")


def _row(number: int, row: Row, is_first: bool, has_harm: bool) -> Element:
    errors = row.rel_error, row.new_error, *[row.harm] * has_harm, row.abs_error
    counts = row.reference_nonfinite, row.candidate_nonfinite
    return parts.row(
        cell(number, "num.muted"),
        cell(row.module, "path", row.module),
        cell(row.op, "op.strong", row.op),
        cell(row.status, _STYLES.get(row.status, ""), row.cause),
        *(cell(error_text(x), "num") for x in errors),
        cell("" if math.isnan(row.cosine) else f"{row.cosine:.5f}", "num"),
        cell("{:,} | {:,}".format(*counts) if any(counts) else "·", "num"),
        cell(error_text(row.passing_rtol), "num"),
        cell(row.candidate, "path.muted", row.candidate),
        mark="flagged" if is_first else "blamed" if row.status == "new" else "",
    )


def _unpaired(unpaired: Sequence[Unpaired]) -> Table:
    rows = [parts.row(x.side, x.name, cell(x.reason, "muted")) for x in unpaired[:_MAX_ROWS]]
    return Table(["side", "module", "reason"], rows)


def _named(names: Iterable[str]) -> str:
    return listed((f"`{name}`" for name in dict.fromkeys(names)), most=_MAX_NAMED)


def _up(number: float) -> str:
    """Two digits, rounded up, so that it does pass when it is typed in."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1) if number > 0 else 1.0
    return f"{math.ceil(number / unit) * unit:.2g}"
