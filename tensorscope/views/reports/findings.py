"""Findings as parts of a report."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tensorscope.record.findings import Finding, Sketch
from tensorscope.record.steps import Site
from tensorscope.tracing.source import line_text, place
from tensorscope.views.reports.parts import Table, labelled, paragraph, prose, unstyled
from tensorscope.views.reports.tree import Element

_MAX_HTML_ROWS = 50
INDENTED = "\n   "


class FindingList(Element):
    """Findings in full. Text numbers them from 1, unless `labels` are given."""

    def __init__(
        self, findings: Sequence[Finding], labels: Iterable[object] = (), separator: str = "\n\n"
    ) -> None:
        rows = list(map(_row, itertools.chain(labels, itertools.count(1)), findings))
        shown: list[Element | str] = [*rows[:_MAX_HTML_ROWS]]
        if rest := len(rows) - len(shown):
            shown.append(f"{rest:,} more are in trace.findings.")
        table = Table(["Check", "Where", "What went wrong"], shown, "fluid", "findings")
        super().__init__("", table if rows else None, text=separator.join(x.text() for x in rows))


def location(
    op: str, module: str, site: Site, step: int | None, iteration: int | None = None
) -> Element:
    words = filter(None, [op, module and f"in {module}", site.file and f"({place(site)})"])
    moments = [f"iteration {iteration:,}"] if iteration is not None else []
    moments += [f"step {step}"] if step is not None else []
    return Element(
        "div.location",
        Element("div", Element("b", op), " ", Element("span.muted", ", ".join(moments))),
        Element("div.mono", module) if module else None,
        Element("div.mono.muted", place(site), title=site.file),
        text=", ".join(filter(None, [" ".join(words), *moments])),
    )


def source_line(site: Site) -> Element | None:
    """The user's line, and under it the library's."""
    lines = filter(None, map(line_text, [site.own, site] if site.in_library else [site]))
    shown = [Element("pre.source.mono.wrapped", x, text=f"| {x}") for x in lines]
    return Element("", shown, separator=INDENTED) if shown else None


def _row(label: object, found: Finding) -> Element:
    severity = Element(f"span.badge.{found.severity}", found.severity)
    check = Element("div", severity), Element("div.mono.muted", found.check)
    lead = paragraph(found.description, "strong"), paragraph(found.details)
    explanation = Element(
        "div.explanation",
        source_line(found.site),
        Element("div.lead", lead, separator=INDENTED),
        _diagram(found.operands) if found.operands else None,
        labelled("Cause", prose(found.cause.text)) if found.cause.text else None,
        labelled("Try", prose(found.hint)) if found.hint else None,
        separator=INDENTED,
        style="text-align:left",  # which survives in a notebook that is not trusted
    )
    what = Element("td.check", check, text=f"{label}. {found.severity} [{found.check}]")
    where = Element(
        "td.where", location(found.op, found.module, found.site, found.step, found.iteration)
    )
    first_line = Element("", what, where, separator=" ")
    return Element("tr", first_line, Element("td", explanation), separator=INDENTED)


def _diagram(operands: Sequence[Sketch]) -> Element:
    """A row of boxes per operand, aligned at the last axis as in broadcasting."""
    width = max(1, *(len(operand.shape or ()) for operand in operands))
    rows = (Element("div", _diagram_row(operand, width)) for operand in operands)
    return Element("div.diagram.mono", rows, text="", style=f"--axes:{width}")


def _diagram_row(operand: Sketch, width: int) -> Iterator[Element]:
    sizes = operand.shape or ["ragged" if operand.shape is None else "scalar"]
    yield Element("span.name", operand.name, title=operand.name)
    yield from [Element("span")] * (width - len(sizes))
    for axis, size in enumerate(sizes):
        yield unstyled(", " if axis else " (")
        yield Element("b.axis.clash" if axis in operand.marked else "span.axis", size)
    yield unstyled(") ")
    dtype = Element("b.clash" if "dtype" in operand.marked else "span.muted", operand.dtype)
    device = Element("b.clash" if "device" in operand.marked else "span.muted", operand.device)
    yield Element("span.kind", dtype, " ", device)
