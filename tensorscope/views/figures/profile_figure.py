"""A profile as Plotly figures: an icicle of its modules and ops, and its memory over the pass."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from tensorscope.profiling.result import Level, Measurements
from tensorscope.profiling.tree import Branch, cost_tree
from tensorscope.record.notation import bytes_text, counted
from tensorscope.views import profile_text as wording
from tensorscope.views.figures.graph_figure import MAX_TILES, PLAIN_TILE, TINTS, size_menu
from tensorscope.views.figures.style import INK, RULE, label, layout, paragraph

_LEVELS = 7
_MAX_POINTS = 2000
_MAX_BLOCKS = 10
_KIND_COLOURS = dict(zip(wording.KINDS, (TINTS[0], TINTS[1], TINTS[2], PLAIN_TILE), strict=True))


def icicle_figure(found: Measurements, first: str) -> go.Figure:
    """The menu has each measure that there is any of, and `first` is the one shown."""
    root = cost_tree(found)
    measures = [x for x in dict.fromkeys([first, *wording.MEASURES]) if getattr(root.total, x)] or [
        first
    ]
    tiles = _tiles(root, measures)
    ids = {x: str(number) for number, x in enumerate(tiles)}
    tints = defaultdict[str, str](itertools.cycle(TINTS).__next__)
    looks = {x: _look(found, tiles, x) for x in measures}
    icicle = go.Icicle(
        ids=list(ids.values()),
        parents=[ids[x.parent] if x.parent else "" for x in tiles],
        labels=[label(f"{x.label} {x.kind}" if x.label.isdigit() else x.label, 40) for x in tiles],
        hovertext=[_hover(found, x) for x in tiles],
        hovertemplate="%{hovertext}<extra></extra>",
        texttemplate="<b>%{label}</b><br>%{text}",
        textposition="top left",
        textfont={"color": "white", "size": 12},
        marker={"colors": [tints[x.kind] if x.kind else PLAIN_TILE for x in tiles]},
        marker_line_width=0,
        tiling={"orientation": "v", "pad": 1},
        leaf={"opacity": 1},
        maxdepth=_LEVELS,
        sort=False,
        **looks[measures[0]],
    )
    height = 130 + 52 * min(_LEVELS, 1 + max(x.depth for x in tiles))
    menu = size_menu({wording.MEASURES[name]: look for name, look in looks.items()})
    menu |= {"type": "dropdown", "direction": "up"}  # a row of six would not fit a narrow figure
    return go.Figure(
        icicle,
        layout(f"Profile of {found.name}", height, wording.profile_verdict(found))
        | {"uniformtext": {"minsize": 10, "mode": "hide"}, "updatemenus": [menu]}
        | {"margin": {"l": 4, "r": 4, "t": 62, "b": 40}},
    )


def memory_figure(found: Measurements) -> go.Figure:
    unit, scale = _unit(found.peak_bytes or 0)
    points = wording.thinned(found.levels, _MAX_POINTS)
    figure = go.Figure(
        [
            *(_curve(points, is_backward, scale) for is_backward in (False, True)),
            *_blocks(found, scale),
        ],
        layout(f"Memory of {found.name}", 600, wording.profile_verdict(found)),
    )
    axis = {"gridcolor": RULE, "zeroline": False, "automargin": True}
    figure.update_layout(
        margin={"l": 56, "r": 16, "t": 64, "b": 40},
        showlegend=False,
        xaxis={
            "title": "steps" + ": forward, then backward" * found.has_backward,
            "anchor": "y",
            **axis,
            "showgrid": False,
        },
        yaxis={"title": unit, "domain": [0.58, 1], "rangemode": "tozero", **axis},
        xaxis2={"title": f"{unit} alive at the peak", "anchor": "y2", **axis},
        yaxis2={"domain": [0, 0.44], "autorange": "reversed", "visible": False},
        modebar_orientation="v",
    )
    if (peak := wording.peak_level(found)) is not None:
        position = found.levels.index(peak)
        figure.add_annotation(
            x=position,
            y=peak.peak_bytes / scale,
            text=f"peak {bytes_text(peak.peak_bytes)}",
            arrowcolor=INK,
            ax=-48 if 2 * position > len(found.levels) else 48,
            ay=-16,
        )
    return figure


def _tiles(root: Branch, measures: Sequence[str]) -> list[Branch]:
    """The branches with the largest share of any measure are opened first, while there is room."""
    tiles, waiting = [root], [(0.0, 0, root)]
    while waiting:
        *_, branch = heapq.heappop(waiting)
        if len(tiles) + len(branch.children) <= MAX_TILES or branch is root:
            for child in branch.children.values():
                shares = (getattr(child.total, x) / (getattr(root.total, x) or 1) for x in measures)
                heapq.heappush(waiting, (-max(shares), len(tiles), child))
                tiles.append(child)
    return tiles


def _look(found: Measurements, tiles: Sequence[Branch], measure: str) -> dict[str, list[Any]]:
    """Plotly adds up the ends itself, and would refuse a sum of ours that is a bit too small."""
    parents = {x.parent for x in tiles}
    return {
        "values": [0 if x in parents else getattr(x.total, measure) for x in tiles],
        "text": [wording.cost_text(found, x.total, measure) for x in tiles],
    }


def _hover(found: Measurements, branch: Branch) -> str:
    title = f"<b>{label(branch.name, 120)}</b> {label(branch.kind)}"
    count = [counted(branch.count, "call")] * (branch.count > 1)
    return "<br>".join([title, *count, *map(label, wording.facts(found, branch.total))])


def _curve(points: Sequence[tuple[int, Level]], is_backward: bool, scale: int) -> go.Scatter:
    shown = [(position, x) for position, x in points if x.is_backward == is_backward]
    if is_backward and shown:  # it starts where the forward ends
        shown.insert(0, points[-len(shown) - 1])
    return go.Scatter(
        x=[position for position, _ in shown],
        y=[x.peak_bytes / scale for _, x in shown],
        hovertext=[paragraph(wording.level_text(x)) for _, x in shown],
        hovertemplate="%{hovertext}<extra></extra>",
        name="backward" if is_backward else "forward",
        mode="lines" if len(shown) > 1 else "markers",
        fill="tozeroy",
        line={"color": _KIND_COLOURS["gradient" if is_backward else "saved"], "shape": "hvh"},
        line_width=1.5,
    )


def _blocks(found: Measurements, scale: int) -> list[go.Bar]:
    """The largest, and then the rest of each kind."""
    rows = [(wording.block_text(x), x.kind, x.bytes) for x in found.alive[:_MAX_BLOCKS]]
    for kind in wording.KINDS:
        if rest := [x.bytes for x in found.alive[_MAX_BLOCKS:] if x.kind == kind]:
            rows.append((counted(len(rest), "smaller block"), kind, sum(rest)))  # type: ignore[arg-type]
    longest = max((size for *_, size in rows), default=0)
    bar = go.Bar(
        x=[size / scale for *_, size in rows],
        y=list(range(len(rows))),
        text=[
            label(f"{bytes_text(size)} · " + f"{kind} · " * (not name.startswith(kind)) + name, 100)
            for name, kind, size in rows
        ],
        marker={"color": [_KIND_COLOURS[kind] for _, kind, _ in rows]},
        textposition=["inside" if size > longest / 2 else "outside" for *_, size in rows],
        insidetextfont={"color": "white"},
        insidetextanchor="start",
        textangle=0,
        constraintext="none",
        hovertemplate="%{text}<extra></extra>",
        orientation="h",
        xaxis="x2",
        yaxis="y2",
    )
    return [bar] * bool(rows)


def _unit(size: int) -> tuple[str, int]:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return ("bytes", "KiB", "MiB", "GiB")[power], 1024**power
