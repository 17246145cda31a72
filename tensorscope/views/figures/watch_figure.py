"""A watch's history in Plotly: the loss and the rate above, layers against iterations below."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tensorscope.errors import UsageError
from tensorscope.record.notation import listed
from tensorscope.record.steps import Statistics
from tensorscope.views.figures.style import INK, ROLE_COLOURS, RULE, label, layout
from tensorscope.views.reports.watch import WatchSummary, watch_verdict
from tensorscope.views.tables.watch_tables import loss_columns

Cells = np.ndarray[Any, Any]

_MAX_CELLS = 100_000  # keeps a saved notebook small
_CURVES, _RATE, _GAP, _ROW, _MAX_HEIGHT = 130, 44, 24, 18, 720  # pixels
_MAGNITUDES = ("grad_norm", "std", "update_ratio")  # they span decades
_BY_OPTIMIZER = ("loss", "lr")
_SERIES = ("#2f7ed8", "#1aa179", "#b460c9", "#d9822b")


def watch_figure(watch: WatchSummary, statistic: str | None) -> go.Figure:
    history = watch.history
    offered = dict.fromkeys(name.rpartition("/")[2] for name in history.columns if "/" in name)
    offered = {name: None for name in offered if name not in _BY_OPTIMIZER}
    if statistic is None:
        statistic = "std" if "std" in offered else "grad_norm"
    elif statistic not in offered:
        choice = f"Choose {listed(map(repr, offered), 'or', most=8)}." if offered else ""
        advice = "" if "std" in offered else " Hook modules to get statistics of their outputs."
        raise UsageError(f"The history has no {statistic!r} by layer. {choice}{advice}")
    layers = _by_layer(history, statistic)
    rates = [x for x in history.columns if x.endswith("/lr")] or ["lr"]
    rates = rates if any(history[x].nunique() > 1 for x in rates) else []
    body = min(max(_ROW * layers.shape[1], 90), _MAX_HEIGHT)
    strip = (_RATE + _GAP) * bool(rates)
    height = body + strip + _GAP + _CURVES
    split, losses = body / height, loss_columns(history)
    norms = ["grad_norm", "unclipped_grad_norm"]
    norms = norms[: 1 + bool((history[norms[1]] > history[norms[0]]).any())]
    if len(losses) > 1:  # the optimizers take turns, and each has its own layers in the heat map
        norms = []
    figure = go.Figure(
        [
            *(_curve(history, x, "y2", _SERIES[n % len(_SERIES)]) for n, x in enumerate(losses)),
            *(_curve(history, x, "y3", INK, dotted=n > 0) for n, x in enumerate(norms)),
            *_heat(history, layers, statistic, split),
            *(_curve(history, x, "y4", _SERIES[n % len(_SERIES)]) for n, x in enumerate(rates)),
        ]
    )
    axis = {"gridcolor": RULE, "zeroline": False, "automargin": True}
    curves = axis | {"nticks": 6, "tickformat": "~g"}
    upper = curves | {"domain": [1 - _CURVES / height, 1]}
    figure.update_layout(
        layout(f"{watch.name}: {statistic} by layer", height + 110, watch_verdict(watch)),
        margin={"l": 10, "r": 10, "t": 60, "b": 50},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        xaxis=axis | {"title": "iteration", "showgrid": False, "tickformat": ",d"},
        yaxis=axis | {"domain": [0, split], "type": "category", "autorange": "reversed"},
        yaxis2=upper | {"title": "loss", "type": _scale(history[losses])},
        yaxis3=upper | {"overlaying": "y2", "side": "right", "type": _scale(history[norms])},
    )
    figure.update_layout(yaxis_showgrid=False, yaxis3={"showgrid": False, "tickmode": "auto"})
    if rates:
        domain = [(body + _GAP) / height, (body + strip) / height]
        figure.update_layout(yaxis4=curves | {"domain": domain, "title": "lr", "nticks": 3})
    for name, (iteration, severity) in _marks(watch).items():
        line = {"color": ROLE_COLOURS[severity], "width": 1, "dash": "dot"}
        at = {"x0": iteration, "x1": iteration, "y0": split, "y1": 1}
        figure.add_shape(type="line", yref="paper", line=line, name=name, showlegend=True, **at)
    return figure


def _marks(watch: WatchSummary) -> dict[str, tuple[int, str]]:
    """Where each kind of fault began, and where the loop failed."""
    marks = {
        x.check: (x.iteration, x.severity)
        for x in reversed(watch.findings)
        if x.iteration is not None and x.iteration != watch.failed_at
    }
    return marks | ({} if watch.failed_at is None else {"failure": (watch.failed_at, "error")})


def _by_layer(history: pd.DataFrame, statistic: str) -> pd.DataFrame:
    names = [name for name in history.columns if name.endswith(f"/{statistic}")]
    return history[names].rename(columns=lambda name: name.rpartition("/")[0])


def _scale(columns: pd.DataFrame) -> str:
    numbers = columns.to_numpy()
    finite = numbers[np.isfinite(numbers)]
    return "log" if len(finite) and 0 < 100 * finite.min() < finite.max() else "linear"


def _curve(
    history: pd.DataFrame, name: str, axis: str, colour: str, dotted: bool = False
) -> go.Scatter:
    values = history[name].dropna() if "/" in name else history[name]  # optimizers take turns
    return go.Scatter(
        x=values.index,
        y=values.where(np.isfinite(values)),
        name=label(name),
        yaxis=axis,
        showlegend=axis != "y4",
        mode="lines" if len(values) > 1 else "markers",
        line={
            "color": colour,
            "width": 1 if axis == "y3" else 1.5,
            "dash": "dot" if dotted else None,
        },
        hovertemplate="iteration %{x}<br>%{fullData.name} %{y:.4g}<extra></extra>",
    )


def _heat(
    history: pd.DataFrame, layers: pd.DataFrame, statistic: str, split: float
) -> list[go.Heatmap]:
    """The statistic, and over it in red wherever there was a NaN or inf."""
    if layers.empty:
        return []
    if statistic == "grad_norm":  # a layer that is NaN while the total is finite had no gradient
        bad = ~np.isfinite(layers.to_numpy()) & ~np.isfinite(history[["grad_norm"]].to_numpy())
    elif statistic in Statistics._fields:
        bad = (_by_layer(history, "nan") + _by_layer(history, "inf") > 0).to_numpy()
    else:  # these are measured in some iterations only, and each stands until the next
        layers = layers.ffill()
        bad = np.zeros(layers.shape, dtype=bool)
    if len(loss_columns(history)) > 1:
        layers = layers.ffill()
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
    if statistic not in ("nan", "inf", "dead_share") and not np.isnan(shades).all():
        # One iteration that blows up would otherwise leave all the others a single colour.
        low, high = np.nanpercentile(shades, [2, 98])
        if reach := (high - low) / 2:
            shades = shades.clip(low - reach, high + reach)
    if not is_log:
        return shades, {}
    ticks = np.linspace(np.nanmin(shades), np.nanmax(shades), 4)
    texts = [f"{sign}{10**x:.2g}" for sign, x in zip(("≤ ", "", "", "≥ "), ticks, strict=True)]
    return shades, {"tickvals": ticks, "ticktext": texts}
