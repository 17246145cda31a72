"""The report of a graph: a short folded outline, for terminals and saved notebooks."""

from collections.abc import Collection, Iterator

from tensorscope.graph.boxes import Box
from tensorscope.graph.captions import caption, shape_label
from tensorscope.graph.drawing import Drawing
from tensorscope.graph.explorer import Explorer
from tensorscope.record.notation import counted, shortened
from tensorscope.views.reports.parts import Table, cell, heading, row
from tensorscope.views.reports.tree import Element, Report

_MAX_ROWS = 60
_MARKS = {"error": "flagged", "cause": "blamed", "warning": "blamed"}


def graph_report(explorer: Explorer) -> Report:
    drawing = explorer.drawing
    boxes = list(_visible(drawing, set(explorer.opening())))
    rows: list[Element | str] = [_row(drawing, box) for box in boxes[:_MAX_ROWS]]
    if rest := len(boxes) - len(rows):
        rows.append(f"{counted(rest, 'more row')}: see graph.nodes")
    name, facts = shortened(drawing.flat.name, 200), _facts(drawing)
    return Report(
        heading(f"Graph of {name}: {', '.join(facts)}", name, *facts),
        Table(["name", "type", "output", "parameters.num", ""], rows, "tall"),
        separator="\n",
    )


def _facts(drawing: Drawing) -> list[str]:
    flat = drawing.flat
    parameters = sum(x.elements for x in flat.parameters if x.category == "parameter")
    counts = {"node": len(flat.nodes), "cluster": len(flat.clusters), "parameter": parameters}
    return [counted(count, noun) for noun, count in counts.items() if count or noun == "node"]


def _visible(drawing: Drawing, opened: Collection[Box]) -> Iterator[Box]:
    waiting = list(reversed(drawing.root.children))
    while waiting:
        if not drawing.is_all_arithmetic(box := waiting.pop()):
            yield box
            if box in opened:
                waiting += reversed(box.children)


def _row(drawing: Drawing, box: Box) -> Element:
    title, subtitle = (shortened(text, 40) for text in caption(box))
    ports = [x.port for x in drawing.reads(box)] if box.kind == "output" else drawing.results(box)
    shapes = [shape_label(port.shape) for port in ports]
    parameters, role = drawing.measures(box).get("parameters"), drawing.role(box)
    return row(
        cell("  " * (box.depth - 1) + title, "strong.indented"),
        cell(box.kind if box.kind == "input" else subtitle, "muted"),
        shapes[-1] if shapes else "",
        cell(f"{parameters:,}" if parameters else "", "num"),
        "" if role == "path" else role,
        mark=_MARKS.get(role, ""),
    )
