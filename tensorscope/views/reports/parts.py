"""The parts that several reports share."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from tensorscope.record import notation
from tensorscope.record.steps import Gap, Statistics, Value
from tensorscope.views.reports.tree import Element, text_of
from tensorscope.views.verdict import Badge

STATISTICS_HEADINGS = ["min.num", "max.num", "mean.num", "std.num", "NaN.num", "inf.num"]
VALUE_HEADINGS = ["shape", "dtype", *STATISTICS_HEADINGS]
_CODE_OR_SHAPE = re.compile(r"(`[^`]*`|\(\d+(?:, \d+){1,5}\))")


class PlainText(str):
    """Text that a notebook shows as text, not as one quoted line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self[:]


class Table(Element):
    """Rows under headings such as "min.num". A string among the rows says what is left out.

    Text aligns the columns, with `gap` between them, and has the headings only if asked.
    """

    def __init__(
        self,
        headings: Sequence[str],
        rows: Sequence[Element | str],
        style: str = "tall.snug",
        kind: str = "rows",
    ) -> None:
        pairs = (heading.partition(".") for heading in headings)
        self._head = Element("tr", (Element(f"th.{x}", name, scope="col") for name, _, x in pairs))
        self._rows = rows
        wide = len(headings)
        body = (row(cell(x, "muted", colspan=wide)) if isinstance(x, str) else x for x in rows)
        grid = Element(f"table.{kind}", Element("thead", self._head), Element("tbody", body))
        super().__init__(f"div.scroll.{style}", grid, tabindex=0)

    def text(self, has_headings: bool = False, gap: str = "  ") -> str:
        rows = [self._head] * has_headings + [x for x in self._rows if isinstance(x, Element)]
        cells = [list(map(text_of, x.children)) for x in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [gap.join(map(str.ljust, x, widths)).rstrip() for x in cells]
        return "\n".join(f"  {x}" for x in (*lines, *self._rows) if isinstance(x, str))


def row(*cells: Element | str, mark: str = "") -> Element:
    """A string is a plain cell. `mark` is "flagged" for a fault, and "blamed" for its cause."""
    return Element(f"tr.{mark}", (cell(x) if isinstance(x, str) else x for x in cells))


def cell(content: object, style: str = "", title: str = "", colspan: int | None = None) -> Element:
    if "path" in style:  # the cell runs right to left, to lose the start of a long path
        content = Element("span", content)
    return Element(f"td.{style}", content, title=title or None, colspan=colspan)


def statistics_cells(stats: Statistics | None) -> Element:
    if stats is None:
        return cell("", colspan=len(STATISTICS_HEADINGS))
    cells = [cell("" if math.isnan(x) else notation.number_text(x), "num") for x in stats[:4]]
    for count, style in ((stats.nan, "error"), (stats.inf, "warning")):
        cells.append(cell(f"{count:,}", f"num.{style}") if count else cell("·", "num.muted"))
    return Element("", cells, text=notation.statistics_text(stats))


def value_cells(value: Value | None, failed: bool = False, others: int = 0) -> Element:
    """The cells under `VALUE_HEADINGS`. `others` counts further outputs of the same op."""
    if value is None:
        return cell("raised" * failed, "error", colspan=len(VALUE_HEADINGS))
    shape = cell(notation.shape_text(value.shape) + f" +{others}" * (others > 0))
    kind = Element("", shape, cell(notation.dtype_text(value.dtype), "muted"), separator=" ")
    return Element("", kind, statistics_cells(value.stats), separator=": ")


def heading(text: str, title: str, *facts: str | Badge) -> Element:
    """`text` is the whole line as text, where a sentence reads better than a row of facts."""
    shown = (badge(x) if isinstance(x, Badge) else x for x in facts if x)
    spans = ((unstyled(" · "), Element("span.fact", fact)) for fact in shown)
    return Element("div.heading", Element("b.title", title), spans, text=text)


def badge(claim: Badge) -> Element:
    return Element(f"span.badge.{claim.level}", claim.text)


def prose(words: str) -> Iterator[Element | str]:
    """Sentences in which pairs of backticks mark code."""
    for index, x in enumerate(_CODE_OR_SHAPE.split(words)):
        if index % 2 and x.startswith("`"):
            yield Element("code", x[1:-1], text=x)
        else:
            yield Element("span.unbroken", x) if index % 2 else x


def paragraph(words: str, style: str = "") -> Element | None:
    return Element(f"div.{style}", prose(words)) if words else None


def labelled(label: str, content: object, style: str = "") -> Element:
    lead = Element("b.label", label, unstyled(": "))
    return Element(f"div.labelled.{style}", lead, Element("span", content))


def note_lines(notes: Iterable[object]) -> Iterator[Element]:
    return (labelled("Note", note, "note") for note in notes)


def gap_lines(gaps: Iterable[Gap]) -> Iterator[Element]:
    return (labelled("Incomplete", gap.text, "note.gap") for gap in gaps)


def foldout(title: str, body: Element, is_open: bool = False) -> Element:
    summary = Element("summary", title, text=f"{title}:")
    return Element("details", summary, body, separator="\n", open="" if is_open else None)


def html_only(*children: object) -> Element:
    return Element("", children, text="")


def unstyled(punctuation: str) -> Element:
    """It shows in text, and in HTML only where there is no stylesheet to lay things out."""
    return Element("span.unstyled", punctuation)
