"""Findings as parts of a report."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tensorscope.record.findings import Cause, Finding, Sketch
from tensorscope.record.steps import Site
from tensorscope.tracing.source import frame_label, line_label, line_text, place
from tensorscope.views.reports.parts import Table, labelled, paragraph, prose, unstyled
from tensorscope.views.reports.tree import Element

_MAX_HTML_ROWS = 50
_MAX_FRAMES = 100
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
        Element("div.mono.muted", line_label(site.shown), title=site.shown.file),
        text=", ".join(filter(None, [" ".join(words), *moments])),
    )


def source_line(site: Site) -> Element | None:
    """The user's line, and under it the library's."""
    if site.shown is site:
        return _line(site)
    label, line = f"via {frame_label(site)}", line_text(site)
    parts = Element("span", label, title=site.file), unstyled(" | "), Element("span", line)
    library = Element("div.via.mono.muted", parts, text=f"{label} | {line}".removesuffix(" | "))
    return Element("", _line(site.shown), library, separator=INDENTED)


def _line(site: Site) -> Element | None:
    line = line_text(site)
    return Element("pre.source.mono.wrapped", line, text=f"| {line}") if line else None


def _path(site: Site) -> Element | None:
    """Every frame, outermost first, if that is more than `source_line` shows."""
    if len(path := list(site.path())) <= 2:
        return None
    frames = (
        Element(
            "div.via.mono" + ".muted" * x.in_library,
            Element("span", frame_label(x), title=x.file),
            unstyled(" | "),
            Element("span", line_text(x)),
        )
        for x in reversed(path[:_MAX_FRAMES])
    )
    return Element("details.frames", Element("summary", f"{len(path):,} frames"), frames, text="")


def _cause(cause: Cause, site: Site) -> Element | None:
    """A library's op means little to the user, so it comes with the line of theirs behind it."""
    if not cause.text:
        return None
    own = cause.site.own
    is_news = cause.site.in_library and (own.file, own.line) != (site.own.file, site.own.line)
    line = _line(own) if is_news else None
    return Element("", labelled("Cause", prose(cause.text)), line, separator=INDENTED)


def _row(label: object, found: Finding) -> Element:
    severity = Element(f"span.badge.{found.severity}", found.severity)
    check = Element("div", severity), Element("div.mono.muted", found.check)
    lead = paragraph(found.description, "strong"), paragraph(found.details)
    explanation = Element(
        "div.explanation",
        source_line(found.site),
        _path(found.site),
        Element("div.lead", lead, separator=INDENTED),
        _diagram(found.operands) if found.operands else None,
        _cause(found.cause, found.site),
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
