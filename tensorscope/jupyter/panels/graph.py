"""Passes the graph explorer's requests on to the graph."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from tensorscope.api.graph import Graph, explorer_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.errors import UsageError
from tensorscope.graph.answers import DetailSection
from tensorscope.jupyter.panels.compare import latest_comparison
from tensorscope.jupyter.panels.extraction import Extracted, unused_name
from tensorscope.jupyter.viewer import Viewer
from tensorscope.session import stored_statistics
from tensorscope.views.assets import layout_worker

_MAX_MEASURED = 30


def ask(viewer: Viewer, method: str, params: Mapping[str, object]) -> object:
    """Answer one of the explorer's `QUESTIONS` about the graph in view."""
    return explorer_of(_graph(viewer)).answer(method, params)


def ask_comparison(viewer: Viewer, method: str, params: Mapping[str, object]) -> object:
    """The same about the latest comparison's graph."""
    return explorer_of(latest_comparison().graph).answer(method, params)


def measure(viewer: Viewer, id: str) -> DetailSection:
    """Read the weights of a box that have no statistics yet."""
    every = explorer_of(_graph(viewer)).unmeasured(id)
    source, setup, names = viewer.graph_source, viewer.graph_setup, every[:_MAX_MEASURED]
    if isinstance(source, Trace):
        texts = stored_statistics.of_run(run_of(source), names)
    elif setup is not None and setup.loaded.onnx is not None:
        texts = stored_statistics.of_file(setup, names)
    else:
        raise UsageError("This graph holds no weights. Display its trace or its file's graph.")
    rows = [[name, text] for name, text in zip(names, texts, strict=True)]
    return {"title": "Weight statistics", "rows": rows, "more": len(every) - len(names)}


def save(viewer: Viewer, of: Literal["model", "comparison"]) -> Extracted:
    """Write the graph's page as a new file beside the notebook."""
    graph = latest_comparison().graph if of == "comparison" else _graph(viewer)
    stem = re.sub(r"[^\w-]+", "_", explorer_of(graph).overview()["name"])[:50].strip("_")
    name = unused_name(stem or "graph", lambda x: Path(f"{x}.html").exists())
    path = graph.to_html(f"{name}.html")
    return {"text": f"The file `{path}` has this graph, and opens with no kernel.", "place": None}


def worker(viewer: Viewer) -> bytes:
    """The layout worker, gzipped. It is large, so a page asks for it once."""
    return layout_worker()


def _graph(viewer: Viewer) -> Graph:
    if (source := viewer.graph_source) is None:
        raise UsageError("That graph is no longer in the kernel.")
    return source.graph if isinstance(source, Trace) else source


REQUESTS = (ask, ask_comparison, measure, save, worker)
