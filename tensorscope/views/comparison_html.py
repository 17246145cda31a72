"""A comparison as HTML: the verdict, where the two part, and the rows."""

import math
from collections.abc import Sequence

from tensorscope.comparison.result import Result, Row, Unpaired
from tensorscope.record.notation import counted
from tensorscope.tracing.source import line_text, place
from tensorscope.views.comparison_text import error_text, extent, size, summary, verdict
from tensorscope.views.markup import Html, grid, heading, page, prose, tag

_MAX_ROWS = 600  # keeps a saved notebook small
_LEAD = 3  # rows shown before the first that adds error
_STYLES = {"ok": "muted", "new": "error", "raised": "error", "inherited": "warning"}
_HEADINGS = ["#.num", "module", "op", "status", "rel error.num", "new.num", "abs error.num"]
_HEADINGS += ["cosine.num", "non-finite.num", "passing rtol.num", "candidate"]


def comparison_html(result: Result) -> str:
    first = result.first
    agrees = all(row.status == "ok" for row in result.outputs)
    style = "error" if first else "good" if agrees else "warning"
    return page(
        heading(
            f"{result.reference} against {result.candidate}",
            tag(f"span.badge.{style}", verdict(result)),
            extent(result),
        ),
        _story(first) if first else None,
        tag("div", (tag("div", prose(line)) for line in summary(result))),
        (tag("div.note", prose(note)) for note in result.notes),
        _rows(result.rows, first),
        _unpaired(result.unpaired) if result.unpaired else None,
    )


def _story(row: Row) -> Html:
    source = line_text(row.site)
    return tag(
        "div.story",
        tag(
            "div",
            tag("b", row.op),
            [" in " if row.op else "", tag("code", row.module)] if row.module else None,
            tag("span.mono.muted", f" {place(row.site)}", title=row.file),
        ),
        tag("div.source.wrapped", tag("code", source)) if source else None,
        tag("div", tag("div", tag("b", prose(row.cause))), size(row)),
    )


def _rows(rows: Sequence[Row], first: Row | None) -> Html:
    """They start just before `first`, as a static table cannot be scrolled there."""
    start = max(next((i for i, row in enumerate(rows) if row is first), 0) - _LEAD, 0)
    stop = min(start + _MAX_ROWS, len(rows))
    shown = [_row(i, rows[i], rows[i] is first) for i in range(start, stop)]
    if start:
        shown.insert(0, _gap(counted(start, "earlier row")))
    if stop < len(rows):
        shown.append(_gap(counted(len(rows) - stop, "more row")))
    table = tag("div.scroll.tall", grid("rows", _HEADINGS, shown), tabindex=0)
    return tag("details", tag("summary", "Rows"), table, open="" if first else None)


def _gap(text: str) -> Html:
    return tag("tr", tag("td.muted", f"{text}: see .table", colspan=len(_HEADINGS)))


def _row(number: int, row: Row, is_first: bool) -> Html:
    counts = row.reference_nonfinite, row.candidate_nonfinite
    errors = (row.rel_error, row.new_error, row.abs_error)
    return tag(
        "tr.flagged" if is_first else "tr.blamed" if row.status == "new" else "tr",
        tag("td.num.muted", number),
        tag("td.path", tag("span", row.module), title=row.module),
        tag("td.op", tag("b", row.op), title=row.op),
        tag(f"td.{_STYLES.get(row.status, '')}", row.status, title=row.cause or None),
        (tag("td.num", error_text(x)) for x in errors),
        tag("td.num", "" if math.isnan(row.cosine) else f"{row.cosine:.5f}"),
        tag("td.num", "{:,} | {:,}".format(*counts)) if any(counts) else tag("td.num.muted", "·"),
        tag("td.num", error_text(row.passing_rtol)),
        tag("td.path.muted", tag("span", row.candidate), title=row.candidate),
    )


def _unpaired(unpaired: Sequence[Unpaired]) -> Html:
    rows = (
        tag("tr", tag("td.muted", x.side), tag("td", x.name), tag("td.muted", x.reason))
        for x in unpaired[:_MAX_ROWS]
    )
    table = tag("div.scroll.tall.snug", grid("rows", ["side", "module", "reason"], rows))
    return tag("details", tag("summary", f"Not paired ({len(unpaired):,})"), table)
