"""The old home of what is now in `reports/graph.py`."""

from tensorscope.graph.explorer import Explorer
from tensorscope.views.reports.graph import graph_report


def outline_text(explorer: Explorer) -> str:
    return graph_report(explorer).text()


def outline_html(explorer: Explorer) -> str:
    return graph_report(explorer).html()
