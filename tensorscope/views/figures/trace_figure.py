"""A run as a Plotly figure. Along the steps lie the findings, the largest magnitude, and the range.

A long run is cut into stretches. Each is drawn as its extremes, so no spike is lost.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import plotly.graph_objects as go
import torch

from tensorscope.record.findings import Finding
from tensorscope.record.notation import (
    dtype_text,
    nonfinite_text,
    number_text,
    shape_text,
    statistics_text,
)
from tensorscope.record.steps import Record, Statistics, Step, Value
from tensorscope.session.run import Run
from tensorscope.views.figures.style import INK, ROLE_COLOURS, RULE, label, layout, paragraph
from tensorscope.views.verdict import run_verdict

MAX_POINTS = 1000
_MAX_FINDINGS = 50
_NEAR = 1e6  # a limit further than this factor above the values would flatten them
_BLUE, _TEAL, _MAGENTA = "#2f7fe8", "#0d9f93", "#d411d4"
_WASH = "rgba(13,159,147,0.22)"
_SYMBOLS = {"cause": "diamond", "warning": "triangle-up", "error": "x"}
_HOVER = "%{hovertext}<extra></extra>"


class _Point(NamedTuple):
    """One measured output of a step, which the plot draws."""

    step: Step
    value: Value
    stats: Statistics

    @property
    def magnitude(self) -> float:
        return max(self.stats.max, -self.stats.min)


def trace_figure(run: Run) -> go.Figure:
    record, findings = run.record, run.findings()
    measured = [_Point(step, x, x.stats) for step in record.steps for x in step.outputs if x.stats]
    # Token ids and positions would dwarf the activations.
    points = [x for x in measured if x.value.dtype.is_floating_point] or measured
    width = math.ceil(len(record.steps) / MAX_POINTS)
    stretches = _stretches((x for x in points if not math.isnan(x.stats.max)), width)
    peaks = [max(stretch, key=lambda x: x.magnitude) for stretch in stretches]
    limits = {dtype: _limit(dtype) for dtype in {x.value.dtype for x in points}}
    # So would a mask that is filled with the dtype's least value.
    sizes = [x.magnitude for x in peaks if 0 < x.magnitude < limits[x.value.dtype]] or [1.0]
    top = max([*sizes, *(x for x in limits.values() if x < max(sizes) * _NEAR)])
    marked = list(_marked_steps(findings[:_MAX_FINDINGS]))

    traces = [
        _line("largest magnitude", peaks, [x.magnitude or None for x in peaks], _BLUE, "y"),
        *_limit_lines(limits, top, len(record.steps)),
        *_band(stretches, peaks),
        *_nonfinite(_stretches((x for x in points if not x.stats.finite), width)),
        *_markers(marked),
    ]
    frame = layout(f"Values of {run.name}", 520, run_verdict(run))
    figure = go.Figure(traces, frame | _axes(sizes, top, record))
    for step, role in {step: role for step, role, _ in reversed(marked)}.items():
        line = {"color": ROLE_COLOURS[role], "width": 1, "dash": "dot"}
        figure.add_shape(type="line", x0=step, x1=step, y0=0, y1=0.92, yref="paper", line=line)
    if not measured:
        text = "No step has statistics: none finished, or the model was loaded with stats=False."
        figure.add_annotation(text=text, x=0.5, y=0.65, xref="paper", yref="paper", showarrow=False)
    return figure


def _stretches(points: Iterable[_Point], width: int) -> list[list[_Point]]:
    return [list(x) for _, x in itertools.groupby(points, lambda x: x.step.index // width)]


def _limit(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).max) if dtype.is_floating_point else math.inf


def _title(step: Step) -> str:
    where = f" in {label(step.module)}" if step.module else ""
    return f"<b>{label(step.op)}</b>{where}, step {step.index}"


def _line(name: str, at: Sequence[_Point], y: Sequence[Any], colour: str, axis: str) -> go.Scatter:
    hover = [
        f"{_title(step)}<br>{shape_text(value.shape)} {dtype_text(value.dtype)}"
        f"<br>{statistics_text(stats)}"
        for step, value, stats in at
    ]
    return go.Scatter(
        name=name, x=[x.step.index for x in at], y=y, yaxis=axis, connectgaps=True,
        mode="lines+markers" if len(at) < 100 else "lines", marker={"size": 5},
        line={"color": colour, "width": 1.3}, hovertext=hover, hovertemplate=_HOVER,
    )  # fmt: skip


def _limit_lines(limits: dict[torch.dtype, float], top: float, steps: int) -> Iterator[go.Scatter]:
    for limit, name in sorted((x, dtype_text(dtype)) for dtype, x in limits.items()):
        if limit < math.inf:
            text = f"{name} limit, {number_text(limit)}{' (far above)' if limit > top else ''}"
            line = {"color": INK, "width": 1.3, "dash": "dash"}
            ends = {"x": [-1, steps], "y": [limit, limit]}
            yield go.Scatter(name=text, mode="lines", line=line, hoverinfo="skip", **ends)


def _band(stretches: Sequence[Sequence[_Point]], peaks: Sequence[_Point]) -> list[go.Scatter]:
    def squeezed(numbers: Iterable[float]) -> list[float]:
        return [round(math.asinh(x), 4) for x in numbers]

    edge: dict[str, Any] = {"x": [x.step.index for x in peaks], "yaxis": "y2"}
    edge |= {"mode": "lines", "hoverinfo": "skip"}
    edge |= {"line": {"color": "rgba(13,159,147,0.55)", "width": 0.8}, "legendgroup": "range"}
    least = squeezed(min(x.stats.min for x in stretch) for stretch in stretches)
    most = squeezed(max(x.stats.max for x in stretch) for stretch in stretches)
    return [
        go.Scatter(name="min", y=least, showlegend=False, **edge),
        go.Scatter(name="min to max", y=most, fill="tonexty", fillcolor=_WASH, **edge),
        _line("mean", peaks, squeezed(x.stats.mean for x in peaks), _TEAL, "y2"),
    ]


def _nonfinite(stretches: Sequence[Sequence[_Point]]) -> Iterator[go.Scatter]:
    firsts = [next((x for x in stretch if x.stats.nan), stretch[0]) for stretch in stretches]
    for name, colour in (("inf", INK), ("NaN", _MAGENTA)):
        if own := [x for x in firsts if bool(x.stats.nan) == (name == "NaN")]:
            hover = {x.step.index: f"{_title(x.step)}<br>{nonfinite_text(x.stats)}" for x in own}
            tick = {"symbol": "line-ns", "size": 8, "line": {"color": colour, "width": 2}}
            yield _strip(name, hover, 0, tick)


def _marked_steps(findings: Sequence[Finding]) -> Iterator[tuple[int, str, str]]:
    for found in findings:
        if found.step is not None:
            yield found.step, found.severity, f"{found.description} {found.details}"
        if found.cause.step is not None:
            yield found.cause.step, "cause", found.cause.text


def _markers(marked: Sequence[tuple[int, str, str]]) -> Iterator[go.Scatter]:
    for role, symbol in _SYMBOLS.items():
        hover = {step: paragraph(text) for step, own, text in reversed(marked) if own == role}
        if hover:
            marker = {"symbol": symbol, "size": 11, "color": ROLE_COLOURS[role]}
            yield _strip(role, hover, 1, marker)


def _strip(name: str, hover: dict[int, str], row: int, marker: dict[str, Any]) -> go.Scatter:
    return go.Scatter(
        name=name, x=list(hover), y=[row] * len(hover), yaxis="y3", mode="markers", marker=marker,
        hovertext=list(hover.values()), hovertemplate=_HOVER, cliponaxis=False,
    )  # fmt: skip


def _axes(sizes: Sequence[float], top: float, record: Record) -> dict[str, Any]:
    ruled = {"gridcolor": RULE, "zerolinecolor": RULE, "automargin": True}
    decades = [math.log10(min(sizes)), math.log10(top)]
    span = decades[1] - decades[0]
    room = 0.15 + 0.04 * span
    reach, last = 1.1 * math.asinh(max(sizes)), max(len(record.steps) - 1, 1)
    stride = max(math.ceil(math.log10(max(sizes)) / 3), 1)
    powers = range(stride if stride > 1 else 0, 309, stride)
    ticks = [0, *(sign * 10.0**power for power in powers for sign in (1, -1))]
    ticks = [x for x in ticks if abs(x) <= max(sizes) * 10]
    steps = {
        "title": {"text": "step", "standoff": 4},
        "anchor": "y2",
        "range": [-0.02 * last, 1.02 * last],
    }
    magnitude = {"title": "largest magnitude", "type": "log", "exponentformat": "e"}
    magnitude_ticks = {"dtick": math.ceil(span / 6)} if span > 1 else {"tickformat": ".3~g"}
    magnitude_place = {"domain": [0.44, 0.89], "range": [decades[0] - room, decades[1] + room]}
    values = {"title": "range", "domain": [0, 0.39], "range": [-reach, reach]}
    value_ticks = {"tickvals": [*map(math.asinh, ticks)], "ticktext": [f"{x:g}" for x in ticks]}
    return {
        "xaxis": ruled
        | steps
        | {"showgrid": False, "zeroline": False, "tickformat": ",d"}
        | ({"dtick": 1} if last < 12 else {}),
        "yaxis": ruled | magnitude | magnitude_place | magnitude_ticks,
        "yaxis2": ruled | values | (value_ticks if reach > 1 else {}),
        "yaxis3": {"domain": [0.9, 1], "range": [-0.5, 1.5], "visible": False, "fixedrange": True},
        "legend": {"orientation": "h", "y": -0.14, "traceorder": "normal"},
        "margin": {"l": 60, "r": 12, "t": 36, "b": 40},
        "hovermode": "closest",
    }
