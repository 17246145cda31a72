"""A watch's history in Plotly: the loss above, and layers against iterations below."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tensorscope.errors import UsageError
from tensorscope.record.notation import listed
from tensorscope.views.figures.style import INK, ROLE_COLOURS, RULE, label, layout
from tensorscope.views.reports.watch import WatchSummary, watch_verdict

Cells = np.ndarray[Any, Any]

_MAX_CELLS = 100_000  # keeps a saved notebook small
_CURVES, _ROW, _MAX_HEIGHT = 150, 18, 720  # pixels
_MAGNITUDES = ("grad_norm", "std")  # they span decades


def watch_figure(watch: WatchSummary, statistic: str | None) -> go.Figure:
    history = watch.history
    offered = dict.fromkeys(name.rpartition("/")[2] for name in history.columns if "/" in name)
    if statistic is None:
        statistic = "std" if "std" in offered else "grad_norm"
    elif statistic not in offered:
        choice = f"Choose {listed(map(repr, offered), 'or', most=8)}." if offered else ""
        advice = "" if "std" in offered else " Hook modules to get statistics of their outputs."
        raise UsageError(f"The history has no {statistic!r} by layer. {choice}{advice}")
    layers = _by_layer(history, statistic)
    body = min(max(_ROW * layers.shape[1], 90), _MAX_HEIGHT)
    split = body / (body + _CURVES)
    figure = go.Figure([*_curves(history), *_heat(history, layers, statistic, split)])
    axis = {"gridcolor": RULE, "zeroline": False, "automargin": True}
    upper = axis | {"domain": [split + 30 / (body + _CURVES), 1], "nticks": 6, "tickformat": "~g"}
    figure.update_layout(
        layout(f"{watch.name}: {statistic} by layer", body + _CURVES + 110, watch_verdict(watch)),
        margin={"l": 10, "r": 10, "t": 60, "b": 50},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        xaxis=axis | {"title": "iteration", "showgrid": False, "tickformat": ",d"},
        yaxis=axis | {"domain": [0, split], "type": "category", "autorange": "reversed"},
        yaxis2=upper | {"title": "loss", "type": _scale(history["loss"])},
        yaxis3=upper | {"overlaying": "y2", "side": "right", "type": _scale(history["grad_norm"])},
    )
    figure.update_layout(yaxis_showgrid=False, yaxis3={"showgrid": False, "tickmode": "auto"})
    if watch.failed_at is not None:
        line = {"color": ROLE_COLOURS["error"], "width": 1, "dash": "dot"}
        at = {"x0": watch.failed_at, "x1": watch.failed_at, "y0": split, "y1": 1}
        figure.add_shape(
            type="line", yref="paper", line=line, name="failure", showlegend=True, **at
        )
    return figure


def _by_layer(history: pd.DataFrame, statistic: str) -> pd.DataFrame:
    names = [name for name in history.columns if name.endswith(f"/{statistic}")]
    return history[names].rename(columns=lambda name: name.rpartition("/")[0])


def _scale(numbers: "pd.Series[float]") -> str:
    finite = numbers[np.isfinite(numbers)]
    return "log" if len(finite) and 0 < 100 * finite.min() < finite.max() else "linear"


def _curves(history: pd.DataFrame) -> list[go.Scatter]:
    curves = (("loss", "y2", "#2f7ed8"), ("grad_norm", "y3", INK))
    return [
        go.Scatter(
            x=history.index,
            y=history[name].where(np.isfinite(history[name])),
            name=name,
            yaxis=axis,
            mode="lines" if len(history) > 1 else "markers",
            line={"color": colour, "width": 1.5 if name == "loss" else 1},
            hovertemplate=f"iteration %{{x}}<br>{name} %{{y:.4g}}<extra></extra>",
        )
        for name, axis, colour in curves
    ]


def _heat(
    history: pd.DataFrame, layers: pd.DataFrame, statistic: str, split: float
) -> list[go.Heatmap]:
    """The statistic, and over it in red wherever there was a NaN or inf."""
    if layers.empty:
        return []
    if statistic == "grad_norm":  # a layer that is NaN while the total is finite had no gradient
        bad = ~np.isfinite(layers.to_numpy()) & ~np.isfinite(history[["grad_norm"]].to_numpy())
    else:
        bad = (_by_layer(history, "nan") + _by_layer(history, "inf") > 0).to_numpy()
    values = layers.where(np.isfinite(layers)).to_numpy()
    starts = np.arange(0, len(layers), -(-layers.size // _MAX_CELLS))
    extreme = np.fmin if statistic == "min" else np.fmax
    values, bad = extreme.reduceat(values, starts).T, np.logical_or.reduceat(bad, starts).T
    # Edges, not centres, because older iterations are thinned and so lie further apart.
    edges = [*(layers.index[starts] - 0.5), layers.index[-1] + 0.5]
    place = {"x": edges, "y": [label(name, 200) for name in layers.columns], "hoverongaps": False}
    shades, bar = _shades(values, statistic)
    where = "%{y}<br>iteration %{x:,.0f}<br>"
    red = ROLE_COLOURS["error"]
    return [
        go.Heatmap(
            z=shades.astype("float32"),
            customdata=values.astype("float32"),
            colorscale="Viridis",
            colorbar={"len": split, "y": 0, "yanchor": "bottom", "thickness": 12, "ypad": 0} | bar,
            hovertemplate=f"{where}{statistic} %{{customdata:.4g}}<extra></extra>",
            **place,
        ),
        go.Heatmap(
            z=np.where(bad, 1, np.nan).astype("float32"),
            colorscale=[[0, red], [1, red]],
            showscale=False,
            name="NaN or inf",
            showlegend=True,
            hovertemplate=f"{where}NaN or inf<extra></extra>",
            **place,
        ),
    ][: 1 + bool(bad.any())]


def _shades(values: Cells, statistic: str) -> tuple[Cells, dict[str, Any]]:
    """What the colours stand for, and the colour bar's ticks."""
    shades, positive = values, values[values > 0]
    if is_log := statistic in _MAGNITUDES and positive.size > 0:
        shades = np.log10(np.maximum(values, positive.min()))
    if statistic not in ("nan", "inf") and not np.isnan(shades).all():
        # One iteration that blows up would otherwise leave all the others a single colour.
        low, high = np.nanpercentile(shades, [2, 98])
        if reach := (high - low) / 2:
            shades = shades.clip(low - reach, high + reach)
    if not is_log:
        return shades, {}
    ticks = np.linspace(np.nanmin(shades), np.nanmax(shades), 4)
    texts = [f"{sign}{10**x:.2g}" for sign, x in zip(("≤ ", "", "", "≥ "), ticks, strict=True)]
    return shades, {"tickvals": ticks, "ticktext": texts}
