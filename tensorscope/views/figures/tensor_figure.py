"""One tensor as a Matplotlib figure, for export. It is made without pyplot, so it is never shown
or kept open by accident."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tensorscope.errors import UsageError
from tensorscope.views.reports.token_labels import visible
from tensorscope.views.tensor_summary import HeatMap, Histogram, TensorSummary

_MAX_TICKS = 22
_MARKS = {"NaN": (np.isnan, "#d411d4"), "inf": (np.isinf, "#111111")}


def tensor_figure(title: str, summary: TensorSummary) -> Figure:
    bars, heat = summary.bars, summary.fine
    if heat is None:
        raise UsageError(f"Only a dense tensor of several elements can be drawn: {title}.")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize="medium", wrap=True)
    panes = iter(figure.subplots(1, 2 if bars else 1, squeeze=False)[0])
    if bars:
        _histogram(next(panes), bars)
    _heat_map(figure, next(panes), heat)
    return figure


def _histogram(axes: Axes, bars: Histogram) -> None:
    axes.stairs(bars.counts, bars.edges, fill=True, color="#2f7fe8")
    axes.set(xlabel="value", ylabel="elements of a sample" if bars.sampled else "elements")
    axes.spines[["top", "right"]].set_visible(False)


def _heat_map(figure: Figure, axes: Axes, heat: HeatMap) -> None:
    cells, (rows, columns) = np.array(heat.cells), heat.plane.axes
    height, width = (count * size for count, size in zip(cells.shape, heat.block, strict=True))
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    image = axes.imshow(
        cells, colormaps["RdBu_r"], vmin=-heat.scale, vmax=heat.scale, aspect="auto",
        interpolation="nearest", extent=extent,
    )  # fmt: skip
    figure.colorbar(image, ax=axes)
    legend = []
    for label, (test, colour) in _MARKS.items():
        if (found := test(cells)).any():
            marked = np.where(found, 1, np.nan)
            paint = ListedColormap([colour])
            axes.imshow(marked, paint, aspect="auto", interpolation="nearest", extent=extent)
            legend.append(Patch(color=colour, label=label))
    if legend:
        figure.legend(handles=legend, loc="outside lower right", ncols=2, frameon=False)
    blocks = ", extremes of blocks" if heat.block != (1, 1) else ""
    axes.set_title(f"{heat.plane}{blocks}", fontsize="medium")
    axes.set(xlabel=f"axis {columns}", ylabel="" if rows is None else f"axis {rows}")
    for axis, tokens, block in zip((axes.yaxis, axes.xaxis), heat.tokens, heat.block, strict=True):
        if every := math.ceil(len(tokens) / _MAX_TICKS):
            ticks, turn = range(0, len(tokens) * block, every * block), 90 * (axis is axes.xaxis)
            texts = list(map(visible, tokens[::every]))
            axis.set_ticks(ticks, texts, parse_math=False, fontsize="small", rotation=turn)
        else:
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
