"""One head's attention as a Plotly heat map, with the two tokens and the weight on hover."""

import math

import plotly.graph_objects as go

from tensorscope.inspection.attention import AttentionMaps
from tensorscope.views.figures.style import label, layout
from tensorscope.views.reports.attention import reduced, visible

_MOST_CELLS, _MOST_TICKS = 256, 48  # along one side


def attention_figure(maps: AttentionMaps, sample: int, head: int) -> go.Figure:
    cells, block = reduced(maps.weights[sample, head, None], _MOST_CELLS)
    queries, keys = (
        [f"{label(visible(x))} · {n}" for n, x in enumerate(tokens)][::size]
        for tokens, size in zip((maps.queries[sample], maps.keys[sample]), block, strict=True)
    )
    heat = go.Heatmap(
        z=cells[0].float().cpu().numpy(),
        x=keys,
        y=queries,
        zmin=0,
        colorscale=[[0, "rgba(47,127,232,0)"], [0.25, "rgba(47,127,232,0.5)"], [1, "#2f7fe8"]],
        hovertemplate="%{y} attends to %{x}: %{z:.3g}<extra></extra>",
    )
    title = f"{maps.name} head {head}".strip()
    title += f", the largest of each {block[0]} by {block[1]}" * (block != (1, 1))
    figure = go.Figure(heat, layout(title, 620))
    figure.update_xaxes(
        title="keys",
        type="category",
        automargin=True,
        showgrid=False,
        dtick=math.ceil(len(keys) / _MOST_TICKS),
    )
    figure.update_yaxes(
        title="queries", type="category", automargin=True, showgrid=False, autorange="reversed"
    )
    figure.update_yaxes(dtick=math.ceil(len(queries) / _MOST_TICKS))
    return figure
