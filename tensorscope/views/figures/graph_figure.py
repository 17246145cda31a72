"""A graph as a Plotly icicle: a column per level of clusters, and a click drills into one."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go

from tensorscope.graph.boxes import Box
from tensorscope.graph.captions import caption, name_of, sort_of
from tensorscope.graph.drawing import Drawing
from tensorscope.record.notation import bytes_text, counted, seconds_text
from tensorscope.views.figures.style import INK, ROLE_COLOURS, RULE, label, layout, paragraph

MAX_TILES = 3000
_COLUMNS = 5
# No red or orange, which are for findings.
TINTS = ("#4479bd", "#23897f", "#7766bd", "#4a8a52", "#2a86a6", "#9160a8", "#5a69b5")
PLAIN_TILE = "#737b87"
_AROUND = {"error": "#b0585c", "cause": "#b3763c", "warning": "#a08635"}  # it holds one
_SIZES = {"nodes": "nodes", "parameters": "parameters", "time": "seconds", "memory": "memory"}


def graph_figure(drawing: Drawing) -> go.Figure:
    tiles = _tiles(drawing)
    ids = {box: str(number) for number, box in enumerate(tiles)}
    measures = [drawing.measures(box) | {"nodes": _nodes(drawing, box)} for box in tiles]
    parents = {box.parent for box in tiles}
    tints = defaultdict[str, str](itertools.cycle(TINTS).__next__)
    # Plotly adds up the ends. A total of our own would count a shared weight once, and not fit.
    sizes = {
        name: [x.get(key, 0) * (box not in parents) for box, x in zip(tiles, measures, strict=True)]
        for name, key in _SIZES.items()
        if measures[0].get(key) or key == "nodes"
    }
    icicle = go.Icicle(
        ids=list(ids.values()),
        parents=[ids[box.parent] if box.parent else "" for box in tiles],
        labels=[label(caption(x)[0] if x.parent else drawing.flat.name, 40) for x in tiles],
        text=[label(caption(box)[1], 40) if box.parent else "" for box in tiles],
        values=sizes["nodes"],
        hovertext=[_hover(drawing, *pair) for pair in zip(tiles, measures, strict=True)],
        hovertemplate="%{hovertext}<extra></extra>",
        texttemplate="<b>%{label}</b> %{text}",
        textfont={"color": "white", "size": 12},
        marker={"colors": [_colour(drawing, x, tints) for x in tiles], "line": {"width": 0}},
        tiling={"pad": 1},
        leaf={"opacity": 1},
        maxdepth=_COLUMNS,
        sort=False,
    )
    menu = size_menu({f"by {name}": {"values": values} for name, values in sizes.items()})
    return go.Figure(
        icicle,
        layout(f"Graph of {drawing.flat.name}", 560)
        | {"uniformtext": {"minsize": 10, "mode": "hide"}}
        | {"margin": {"l": 4, "r": 4, "t": 62, "b": 40}, "updatemenus": [menu]},
    )


def _tiles(drawing: Drawing) -> list[Box]:
    """The way to each finding first, and then level by level while there is room."""
    tiles, waiting = [drawing.root], [(False, 0, 0, drawing.root)]
    while waiting:
        *_, box = heapq.heappop(waiting)
        children = [x for x in box.children if x.kind not in ("input", "output")]
        if len(tiles) + len(children) <= MAX_TILES:
            tiles += children
            for child in children:
                is_plain = drawing.role(child) not in ROLE_COLOURS
                heapq.heappush(waiting, (is_plain, child.depth, child.start, child))
    return tiles


def _nodes(drawing: Drawing, box: Box) -> int:
    return sum(x.kind not in ("input", "output") for x in drawing.leaves[box.start : box.stop])


def _colour(drawing: Drawing, box: Box, tints: dict[str, str]) -> str:
    if (role := drawing.role(box)) in ROLE_COLOURS:
        return ROLE_COLOURS[role] if box in drawing.marks else _AROUND[role]
    if box.kind not in ("cluster", "repeat") or box.parent is None:
        return PLAIN_TILE
    return tints[sort_of(box)]


def _hover(drawing: Drawing, box: Box, measures: dict[str, float]) -> str:
    name = (name_of(box) or caption(box)[0]) if box.parent else drawing.flat.name
    facts = [counted(int(measures["nodes"]), "node")]
    if measures.get("parameters"):
        facts.append(counted(int(measures["parameters"]), "parameter"))
    if "seconds" in measures:
        facts.append(seconds_text(measures["seconds"]))
    if "memory" in measures:
        facts.append(bytes_text(measures["memory"]))
    marks = [paragraph(x.text) for x in drawing.marks.get(box, ()) if x.role in ROLE_COLOURS]
    return "<br>".join([f"<b>{label(name, 120)}</b>", ", ".join(facts), *marks[:3]])


def size_menu(looks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A button for each label, which gives an icicle those attributes."""
    buttons = [
        {"label": name, "method": "restyle", "args": [{key: [x] for key, x in look.items()}]}
        for name, look in looks.items()
    ]
    place = {"x": 0, "xanchor": "left", "y": 0, "yanchor": "top", "pad": {"t": 4}}
    look = {"type": "buttons", "direction": "right", "bordercolor": RULE, "font": {"color": INK}}
    return {"buttons": buttons, **place, **look}
