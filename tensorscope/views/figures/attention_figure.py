"""One head's attention as a Plotly heat map, with the two tokens and the weight on hover."""

import math

import plotly.graph_objects as go

from tensorscope.inspection.attention import AttentionMaps
from tensorscope.views.figures.style import label, layout
from tensorscope.views.reports.attention import full_shade, reduced
from tensorscope.views.reports.token_labels import visible

_MAX_CELLS, _MAX_TICKS = 256, 32  # along one side


def attention_figure(maps: AttentionMaps, sample: int, head: int) -> go.Figure:
    cells, block = reduced(maps.weights[sample, head, None], _MAX_CELLS)
    queries, keys = (
        [_label(tokens[n], n) for n in range(0, len(tokens), size)]
        for tokens, size in zip((maps.queries[sample], maps.keys[sample]), block, strict=True)
    )
    is_pooled = block != (1, 1)
    hover = "the block from %{y} and %{x}" if is_pooled else "%{y} attends to %{x}"
    heat = go.Heatmap(
        z=cells[0].float().cpu().numpy(),
        x=keys,
        y=queries,
        zmin=0,
        zmax=full_shade(cells[0])[0],
        colorscale=[[0, "rgba(47,127,232,0)"], [0.25, "rgba(47,127,232,0.5)"], [1, "#2f7fe8"]],
        hovertemplate=hover + ": %{z:.3g}<extra></extra>",
    )
    title = f"{maps.name} head {head}".strip()
    title += f", the largest of each {block[0]} by {block[1]}" * is_pooled
    figure = go.Figure(heat, layout(title, 680) | {"margin": {"t": 44, "b": 20}})
    shared = {"type": "category", "automargin": True, "showgrid": False, "title_standoff": 12}
    figure.update_xaxes(title_text="keys", dtick=math.ceil(len(keys) / _MAX_TICKS), **shared)
    figure.update_yaxes(title_text="queries", dtick=math.ceil(len(queries) / _MAX_TICKS), **shared)
    return figure.update_yaxes(autorange="reversed")


def _label(token: str, position: int) -> str:
    """Plotly would merge two rows with the same label."""
    return token if token == str(position) else f"{label(visible(token))} · {position}"
