"""A table as a part of a report, and the cells that several reports share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorscope.record.notation import (
    counted,
    dtype_text,
    number_text,
    shape_text,
    statistics_text,
)
from tensorscope.record.steps import Statistics, Value
from tensorscope.views.reports.markup import Html, joined, tag
from tensorscope.views.reports.parts import ReportPart

STATISTICS_HEADINGS = ["min.num", "max.num", "mean.num", "std.num", "NaN.num", "inf.num"]
VALUE_HEADINGS = ["shape", "dtype", *STATISTICS_HEADINGS]


class TableCell(NamedTuple):
    """`before` and `after` are dimmed, and `css` is the cell's own style attribute."""

    words: str
    style: str = ""
    tooltip: str | None = None
    before: str = ""
    after: str = ""
    css: str | None = None

    def text(self) -> str:
        return self.before + self.words + self.after

    def html(self) -> Html:
        before, after = (x and tag("span.muted", x) for x in (self.before, self.after))
        words = tag("span", self.words) if "path" in self.style else self.words
        return tag(f"td.{self.style}", before, words, after, title=self.tooltip, style=self.css)


class StatisticsCells(NamedTuple):
    """The cells under `STATISTICS_HEADINGS`."""

    stats: Statistics | None

    def text(self) -> str:
        return statistics_text(self.stats) if self.stats else ""

    def html(self) -> Html:
        if (stats := self.stats) is None:
            return tag("td", colspan=len(STATISTICS_HEADINGS))
        cells = [tag("td.num", "" if math.isnan(x) else number_text(x)) for x in stats[:4]]
        for count, style in ((stats.nan, "error"), (stats.inf, "warning")):
            cells.append(
                tag(f"td.num.{style if count else 'muted'}", f"{count:,}" if count else "·")
            )
        return joined(cells)


class ValueCells(NamedTuple):
    """The cells under `VALUE_HEADINGS`. `others` counts further outputs of the same op."""

    value: Value | None
    failed: bool = False
    others: int = 0

    def text(self) -> str:
        described = " ".join(cell.words for cell in self._described()).strip()
        return ": ".join(filter(None, [described, self._statistics().text()]))

    def html(self) -> Html:
        return joined([*(cell.html() for cell in self._described()), self._statistics().html()])

    def _described(self) -> list[TableCell]:
        if self.value is None:
            return [TableCell("raised" * self.failed, "error"), TableCell("")]
        shape = shape_text(self.value.shape) + f" +{self.others}" * (self.others > 0)
        return [TableCell(shape), TableCell(dtype_text(self.value.dtype), "muted")]

    def _statistics(self) -> StatisticsCells:
        return StatisticsCells(self.value.stats if self.value else None)


class TableRow:
    """A string is a plain cell. `mark` is "flagged" for a fault, and "blamed" for its cause."""

    def __init__(self, *cells: str | ReportPart, mark: str = "") -> None:
        self.cells = [TableCell(x) if isinstance(x, str) else x for x in cells]
        self.mark = mark


@dataclass(frozen=True)
class Table:
    """Rows under headings.

    Attributes:
        headings: Each may end in a style, as in "min.num".
        rows: A string among them spans the table, to say what is left out.
        text_rows: How many rows text has room for. Marked rows are kept first.
        text_headings: Whether text has the headings too.
        separator: What text puts between columns.
        indent: What text puts before each row.
    """

    headings: Sequence[str]
    rows: Sequence[TableRow | str]
    style: str = "tall.snug"
    text_rows: int | None = None
    text_headings: bool = False
    separator: str = "  "
    indent: str = "  "

    def text(self) -> str:
        rows = [row for row in self.rows if isinstance(row, TableRow)]
        kept = set(sorted(rows, key=lambda row: not row.mark)[: self.text_rows])
        cells = [[x.partition(".")[0] for x in self.headings]] * self.text_headings
        cells += [[cell.text() for cell in row.cells] for row in rows if row in kept]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [self.separator.join(map(str.ljust, row, widths)).rstrip() for row in cells]
        if len(kept) < len(rows):
            lines.append(f"and {counted(len(rows) - len(kept), 'more row')}")
        lines += [row for row in self.rows if isinstance(row, str)]
        return "\n".join(self.indent + line for line in lines)

    def html(self) -> Html:
        if not self.rows:
            return Html()
        rows = (
            tag("tr", tag("td.muted", row, colspan=len(self.headings)))
            if isinstance(row, str)
            else tag(f"tr.{row.mark}", (cell.html() for cell in row.cells))
            for row in self.rows
        )
        return tag(f"div.scroll.{self.style}", grid("rows", self.headings, rows), tabindex=0)


def grid(style: str, headings: Iterable[str], rows: Iterable[Html]) -> Html:
    cells = (tag(f"th.{x.partition('.')[2]}", x.partition(".")[0], scope="col") for x in headings)
    return tag(f"table.{style}", tag("thead", tag("tr", cells)), tag("tbody", rows))
