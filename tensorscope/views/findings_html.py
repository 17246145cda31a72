"""The findings table as HTML."""

from collections.abc import Iterable, Iterator, Sequence

from tensorscope.record.findings import Finding, Sketch
from tensorscope.tracing.source import line_text, place
from tensorscope.views.markup import Html, grid, prose, tag, unstyled

_MAX_ROWS = 50


def findings_html(findings: Sequence[Finding], labels: Iterable[object] | None = None) -> Html:
    if not findings:
        return tag("div", tag("span.badge.good", "No findings"))
    numbered = zip(range(len(findings)) if labels is None else labels, findings, strict=True)
    rows = [_row(label, found) for label, found in list(numbered)[:_MAX_ROWS]]
    if len(findings) > _MAX_ROWS:
        rest = f"{len(findings) - _MAX_ROWS:,} more are in trace.findings."
        rows.append(tag("tr", tag("td.muted", rest, colspan=3)))
    return tag("div.scroll.fluid", grid("findings", ["Check", "Where", "What went wrong"], rows))


def _row(label: object, found: Finding) -> Html:
    step = "" if found.step is None else f" step {found.step}"
    source = line_text(found.site)
    return tag(
        "tr",
        tag(
            "td.check",
            tag("div", tag(f"span.badge.{found.severity}", found.severity, title=f"row {label}")),
            tag("div.mono.muted", found.check),
        ),
        tag(
            "td.where",
            tag("div", tag("b", found.op), tag("span.muted", step)),
            tag("div.mono", found.module) if found.module else None,
            tag("div.mono.muted", place(found.site), title=found.site.file),
        ),
        tag(
            "td",
            tag(
                "div.story",
                tag("div", tag("div", tag("b", prose(found.description))), prose(found.details)),
                tag("div.source.wrapped", tag("code", source)) if source else None,
                _diagram(found.operands),
                _labelled("Cause", found.cause.text),
                _labelled("Try", found.hint),
                style="text-align:left",  # which survives in a notebook that is not trusted
            ),
        ),
    )


def _labelled(label: str, text: str) -> Html | None:
    if not text:
        return None
    return tag("div.labelled", tag("b.label", label, unstyled(": ")), tag("span", prose(text)))


def _diagram(operands: Sequence[Sketch]) -> Html | None:
    """A row of boxes per operand, aligned at the last axis as in broadcasting."""
    if not operands:
        return None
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
