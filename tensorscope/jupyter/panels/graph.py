"""Passes the graph explorer's requests on to the graph."""

from collections.abc import Mapping

from tensorscope.api.graph import explorer_of
from tensorscope.api.trace import Trace
from tensorscope.errors import UsageError
from tensorscope.jupyter.panels.compare import latest_comparison
from tensorscope.jupyter.viewer import Viewer
from tensorscope.views.assets import asset


def ask(viewer: Viewer, method: str, params: Mapping[str, object]) -> object:
    """Answer one of the explorer's `QUESTIONS` about the graph in view."""
    source = viewer.graph_source
    if source is None:
        raise UsageError("That graph is no longer in the kernel.")
    graph = source.graph if isinstance(source, Trace) else source
    return explorer_of(graph).answer(method, dict(params))


def ask_comparison(viewer: Viewer, method: str, params: Mapping[str, object]) -> object:
    """Answer a request about the latest comparison's graph."""
    return explorer_of(latest_comparison().graph).answer(method, dict(params))


def worker(viewer: Viewer) -> bytes:
    """The layout worker. It is large, so a page asks for it once."""
    return asset("elk-worker.min.js").encode()


REQUESTS = (ask, ask_comparison, worker)
