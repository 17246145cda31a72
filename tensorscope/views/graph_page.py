"""The graph explorer as one HTML file that needs no kernel and no network."""

import base64
import gzip
import json
import os
from pathlib import Path

from tensorscope.codegen.staging import nearest_existing, staged
from tensorscope.errors import SaveError, UsageError
from tensorscope.graph.explorer import Explorer
from tensorscope.record.notation import shortened
from tensorscope.views.assets import asset, layout_worker
from tensorscope.views.reports.graph import graph_report
from tensorscope.views.reports.tree import Element

MAX_NODES = 200_000  # a browser has to parse them as one string
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "worker-src blob:; img-src data: blob:"
)
_NOTICE = """\
This page includes the layout engine elkjs (https://github.com/kieler/elkjs), copyright Kiel
University and others, unchanged and under the Eclipse Public License 2.0
(https://www.eclipse.org/legal/epl-2.0/). Its source code is at the first address.
It also includes Preact (MIT licence) and parts of D3 (ISC licence)."""


def graph_page(name: str, nodes: int, explorer: Explorer) -> str:
    if nodes > MAX_NODES:
        raise UsageError(
            f"An HTML file holds up to {MAX_NODES:,} nodes, and this graph has {nodes:,}. "
            "Display it in a notebook, or trace a part of the model."
        )
    return document(
        name, "html, body, main { height: 100%; margin: 0; }", explorer_markup(explorer)
    )


def explorer_markup(explorer: Explorer) -> str:
    """A `main` element, and all that it takes to draw the graph in it."""
    # Base64 has no character that means anything to HTML, whatever the names are.
    worker = base64.b64encode(layout_worker()).decode()
    graph = _packed(json.dumps(explorer.everything(), allow_nan=False, separators=(",", ":")))
    return f"""<!-- {_NOTICE} -->
<style>{asset("standalone.css")}</style>
<noscript>{graph_report(explorer).html()}</noscript>
<main></main>
<script type="text/plain" id="graph">{graph}</script>
<script type="text/plain" id="layout-worker">{worker}</script>
<script type="module">{asset("standalone.js")}</script>"""


def document(name: str, style: str, body: str) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
{Element("title", f"{name} · Tensorscope").html()}
<style>{style}</style>
</head>
<body>
{body}
</body>
</html>
"""


def _packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def write_page(path: str | os.PathLike[str], text: str) -> Path:
    """A file that is already there stays as it is until the new one is whole."""
    try:
        named = Path(path).expanduser()
        target = named.resolve()
        if target.exists() and not target.is_file():
            raise ValueError("it is not a file")
        if not (folder := nearest_existing(target.parent)).is_dir():
            raise ValueError(f"{folder} is not a folder")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SaveError(
            f"The page cannot be written to {shortened(str(path), 200)!r}: {reason}. "
            "Give the path of a file, such as 'model.html'."
        ) from error
    with staged(target.parent, target.name) as staging:
        (staging / target.name).write_text(text, encoding="utf-8", errors="replace")
    return named
