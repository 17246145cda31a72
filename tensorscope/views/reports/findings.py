"""Findings as parts of a report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorscope.record.findings import Finding, Sketch
from tensorscope.record.steps import Site
from tensorscope.tracing.source import line_text, place
from tensorscope.views.reports.markup import Html, tag, unstyled
from tensorscope.views.reports.parts import Group, HtmlOnly, Paragraph, ReportPart, SourceLines
from tensorscope.views.reports.table import grid

_MAX_HTML_ROWS = 50
INDENTED = "\n   "


@dataclass(frozen=True)
class Location:
    """Where in a run something happened."""

    op: str
    module: str
    site: Site
    step: int | None

    def text(self) -> str:
        words = [self.op, self.module and f"in {self.module}"]
        words.append(self.site.file and f"({place(self.site)})")
        return " ".join(filter(None, words)) + ("" if self.step is None else f", step {self.step}")

    def html(self) -> Html:
        step = None if self.step is None else tag("span.muted", f" step {self.step}")
        return tag(
            "div.location",
            tag("div", tag("b", self.op), step),
            tag("div.mono", self.module) if self.module else None,
            tag("div.mono.muted", place(self.site), title=self.site.file),
        )


class FindingList:
    """Findings in full, numbered from 1 unless `labels` are given."""

    def __init__(
        self,
        findings: Sequence[Finding],
        labels: Iterable[object] | None = None,
        separator: str = "\n\n",
    ) -> None:
        labels = range(1, len(findings) + 1) if labels is None else labels
        self._numbered = list(zip(labels, findings, strict=True))
        self._separator = separator

    def text(self) -> str:
        return self._separator.join(
            f"{label}. {x.severity} [{x.check}] {_location(x).text()}{INDENTED}{_body(x).text()}"
            for label, x in self._numbered
        )

    def html(self) -> Html:
        if not self._numbered:
            return Html()
        rows = [_row(found) for _, found in self._numbered[:_MAX_HTML_ROWS]]
        if rest := len(self._numbered) - len(rows):
            rows.append(tag("tr", tag("td.muted", f"{rest:,} more are in .findings.", colspan=3)))
        return tag(
            "div.scroll.fluid", grid("findings", ["Check", "Where", "What went wrong"], rows)
        )


def _location(found: Finding) -> Location:
    return Location(found.op, found.module, found.site, found.step)


def _body(found: Finding) -> ReportPart:
    lead = Paragraph(found.description, "strong"), Paragraph(found.details)
    return Group(
        SourceLines([line_text(found.site)]),
        Group(*lead, style="lead", separator=INDENTED),
        HtmlOnly(lambda: [_diagram(found.operands)] if found.operands else []),
        Paragraph(found.cause.text, label="Cause"),
        Paragraph(found.hint, label="Try"),
        style="explanation",
        separator=INDENTED,
    )


def _row(found: Finding) -> Html:
    badge = tag("div", tag(f"span.badge.{found.severity}", found.severity))
    return tag(
        "tr",
        tag("td.check", badge, tag("div.mono.muted", found.check)),
        tag("td.where", _location(found).html()),
        # A style attribute on a div survives in a notebook that is not trusted.
        tag("td", tag("div", _body(found).html(), style="text-align:left")),
    )


def _diagram(operands: Sequence[Sketch]) -> Html:
    """A row of boxes per operand, aligned at the last axis as in broadcasting."""
    width = max(1, *(len(operand.shape or ()) for operand in operands))
    rows = (tag("div", _diagram_row(operand, width)) for operand in operands)
    return tag("div.diagram.mono", rows, style=f"--axes:{width}")


def _diagram_row(operand: Sketch, width: int) -> Iterator[Html]:
    sizes = operand.shape or ["ragged" if operand.shape is None else "scalar"]
    yield tag("span.name", operand.name, title=operand.name)
    yield from [tag("span")] * (width - len(sizes))
    for axis, size in enumerate(sizes):
        yield unstyled(", " if axis else " (")
        yield tag("b.axis.clash" if axis in operand.marked else "span.axis", size)
    yield unstyled(") ")
    dtype = tag("b.clash" if "dtype" in operand.marked else "span.muted", operand.dtype)
    device = tag("b.clash" if "device" in operand.marked else "span.muted", operand.device)
    yield tag("span.kind", dtype, " ", device)
