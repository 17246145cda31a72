"""A graph as a short folded outline, for terminals and saved notebooks."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tensorscope.graph.boxes import Box
from tensorscope.graph.captions import caption, shape_label
from tensorscope.graph.drawing import Drawing
from tensorscope.graph.explorer import Explorer
from tensorscope.record.notation import counted, shortened
from tensorscope.views.markup import Html, grid, heading, page, tag

_MAX_ROWS = 60
_ROW_STYLES = {"error": "flagged", "cause": "blamed", "warning": "blamed"}


class _Row(NamedTuple):
    depth: int
    title: str
    subtitle: str
    shape: str
    parameters: str
    role: str


def outline_text(explorer: Explorer) -> str:
    rows, more = _rows(explorer)
    cells = [(f"{'  ' * (x.depth + 1)}{x.title}", *x[2:]) for x in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    name, *facts = _facts(explorer.drawing)
    return "\n".join([f"Graph of {name}: {', '.join(facts)}", *lines, *[f"  {more}"] * bool(more)])


def outline_html(explorer: Explorer) -> str:
    rows, more = _rows(explorer)
    headings = ["name", "type", "output", "parameters.num", ""]
    return page(
        heading(*_facts(explorer.drawing)),
        tag("div.scroll.tall", grid("rows", headings, map(_row_html, rows)), tabindex=0),
        tag("div.note", more) if more else None,
    )


def _row_html(row: _Row) -> Html:
    return tag(
        f"tr.{_ROW_STYLES.get(row.role, '')}",
        tag("td", tag("b", row.title), style=f"padding-left: {8 + 16 * row.depth}px"),
        tag("td.muted", row.subtitle),
        tag("td", row.shape),
        tag("td.num", row.parameters),
        tag("td", row.role),
    )


def _facts(drawing: Drawing) -> list[str]:
    flat = drawing.flat
    parameters = sum(x.elements for x in flat.parameters if x.category == "parameter")
    counts = {"node": len(flat.nodes), "cluster": len(flat.clusters), "parameter": parameters}
    facts = (counted(count, noun) for noun, count in counts.items() if count or noun == "node")
    return [shortened(flat.name, 200), *facts]


def _rows(explorer: Explorer) -> tuple[list[_Row], str]:
    drawing = explorer.drawing
    shown = list(_visible(drawing, drawing.root, set(explorer.opening())))
    more = len(shown) - _MAX_ROWS
    note = f"{counted(more, 'more row')}: see graph.nodes" if more > 0 else ""
    return [_row(drawing, box) for box in shown[:_MAX_ROWS]], note


def _visible(drawing: Drawing, box: Box, opened: Collection[Box]) -> Iterator[Box]:
    for child in box.children:
        if not drawing.is_all_arithmetic(child):
            yield child
            if child in opened:
                yield from _visible(drawing, child, opened)


def _row(drawing: Drawing, box: Box) -> _Row:
    title, subtitle = (shortened(text, 40) for text in caption(box))
    ports = [x.port for x in drawing.reads(box)] if box.kind == "output" else drawing.results(box)
    shapes = [shape_label(port.shape) for port in ports]
    parameters = drawing.measures(box).get("parameters")
    return _Row(
        box.depth - 1,
        title,
        box.kind if box.kind == "input" else subtitle,
        shapes[-1] if shapes else "",
        f"{parameters:,}" if parameters else "",
        drawing.role(box).replace("path", ""),
    )
