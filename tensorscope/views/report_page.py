"""A whole trace as one HTML file that needs no kernel and no network."""

from tensorscope.graph.explorer import Explorer
from tensorscope.record.steps import Record
from tensorscope.views.graph_page import MAX_NODES, document, explorer_markup
from tensorscope.views.reports.tree import Element, Report

_STYLE = """
body { margin: 0 auto; max-width: 1100px; padding: 20px 24px 32px; }
body > .ts-page { margin-bottom: 8px; }
main {
  border: 1px solid color-mix(in srgb, currentColor 14%, transparent);
  border-radius: 4px; height: 82vh; overflow: hidden; position: relative;
}"""


def report_page(name: str, summary: str, record: Record, graph: Explorer | None) -> str:
    """`summary` is the trace's own HTML."""
    if graph is None:
        return document(name, _STYLE, summary)
    if len(record.steps) > MAX_NODES:
        note = f"The graph is left out: a page holds up to {MAX_NODES:,} nodes."
        return document(name, _STYLE, summary + Report(Element("div.note", note)).html())
    heading = Report(Element("b", "Graph")).html()
    return document(name, _STYLE, summary + heading + explorer_markup(graph))
