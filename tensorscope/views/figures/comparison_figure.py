"""A comparison as a Plotly figure: the error along the rows, in all and new.

The heights are errors of the norm. A tolerance applies to single elements, so it has no line:
the rows that are outside it are marked.
"""

import math
from collections.abc import Callable, Sequence

import plotly.graph_objects as go

from tensorscope.comparison.result import Result, Row
from tensorscope.views.figures.style import ROLE_COLOURS, RULE, label, layout, paragraph
from tensorscope.views.reports.comparison import against_tolerance, error_text
from tensorscope.views.verdict import Badge, Verdict

_MAX_POINTS = 2000  # past this, each stretch of rows is drawn as its worst
_BLUE, _TEAL = "#2f7fe8", "#0d9f93"
_HOVER = "%{hovertext}<extra></extra>"

_Numbered = Sequence[tuple[int, Row]]


def comparison_figure(result: Result) -> go.Figure:
    rows = [(number, x) for number, x in enumerate(result.rows) if _is_drawn(x)]
    sizes = [y for _, x in rows for y in (x.rel_error, x.new_error) if 0 < y < math.inf]
    # A log axis has no place for 0 and inf, so each gets a labelled rail.
    low = math.floor(math.log10(max(min(sizes, default=1e-8), 1e-18))) - 1
    high = math.ceil(math.log10(max(sizes, default=1.0))) + 1

    def height(error: float) -> float:
        return 10.0**high if math.isnan(error) else min(max(error, 10.0**low), 10.0**high)

    def series(
        name: str, at: _Numbered, read: Callable[[Row], float], **look: object
    ) -> go.Scatter:
        width = math.ceil(len(at) / _MAX_POINTS) or 1
        at = [max(at[i : i + width], key=lambda x: read(x[1])) for i in range(0, len(at), width)]
        return go.Scatter(
            name=name, x=[x for x, _ in at], y=[height(read(x)) for _, x in at], cliponaxis=False,
            hovertext=[_hover(x) for _, x in at], hovertemplate=_HOVER, **look,
        )  # fmt: skip

    measured = [x for x in rows if not math.isnan(x[1].rel_error)]
    judged = [x for x in measured if not math.isnan(x[1].new_error)]
    inherited = [x for x in measured if x[1].status == "inherited"]
    flagged = [x for x in rows if x[1].status in ("new", "raised")]
    line = {"color": _BLUE, "width": 1.5}
    ring = {"symbol": "circle-open", "size": 7, "color": ROLE_COLOURS["warning"]}
    cross = {"symbol": "x", "size": 10, "color": ROLE_COLOURS["error"]}
    traces = [
        series("error", measured, lambda x: x.rel_error, mode="lines", line=line),
        series(
            "new error",
            judged,
            lambda x: x.new_error,
            mode="markers",
            marker={"size": 4, "color": _TEAL},
        ),
        series("over tolerance", inherited, lambda x: x.rel_error, mode="markers", marker=ring),
        series("adds error", flagged, lambda x: x.rel_error, mode="markers", marker=cross),
    ]
    powers = range(low + 1, high, math.ceil((high - low) / 9))
    ticks = {low: "0", **{x: f"1e{x}" if x else "1" for x in powers}, high: "inf"}
    verdict = Verdict((Badge(result.verdict.level, result.verdict.badge),))
    title = f"{result.reference} against {result.candidate}"
    figure = go.Figure([x for x in traces if x.x], layout(title, 380, verdict))
    figure.update_layout(
        xaxis={"title": {"text": "row", "standoff": 4}, "showgrid": False, "zeroline": False},
        yaxis={"title": "error / norm", "type": "log", "range": [low - 0.3, high + 0.3]},
        legend={"orientation": "h", "y": -0.18},
        margin={"l": 60, "r": 12, "t": 56, "b": 40},
        hovermode="closest",
    )
    figure.update_yaxes(
        tickvals=[10.0**x for x in ticks], ticktext=[*ticks.values()], gridcolor=RULE
    )
    for start in [number for number, x in rows if x.is_gradient][:1]:
        figure.add_vrect(
            start - 0.5, len(result.rows) - 0.5, fillcolor=RULE, opacity=0.35, line_width=0,
            layer="below", annotation_text="backward pass", annotation_position="top right",
        )  # fmt: skip
    for number, first in (x for x in flagged if x[1] is result.first):
        colour = ROLE_COLOURS["error"]
        figure.add_vline(number, line={"color": colour, "width": 1, "dash": "dot"})
        figure.add_annotation(
            text=label(first.name), x=number, y=1, yref="paper", yanchor="bottom",
            xanchor="left" if 2 * number < len(result.rows) else "right", showarrow=False,
            font={"color": colour},
        )  # fmt: skip
    return figure


def _is_drawn(row: Row) -> bool:
    """An empty tensor, as in a new cache, would only tear the curve down to zero."""
    return row.status != "absorbed" and not (row.status == "ok" and 0 in (row.shape or ()))


def _hover(row: Row) -> str:
    title = f"<b>{label(row.op)}</b>{f' in {label(row.module)}' if row.module else ''}"
    errors = ("error / norm", row.rel_error), ("new", row.new_error)
    facts = [row.status, *(f"{name} {error_text(x)}" for name, x in errors if not math.isnan(x))]
    verdict = against_tolerance(row) if 0 < row.passing_rtol < math.inf else ""
    why = paragraph(" ".join(filter(None, [row.hidden.text if row.hidden else "", verdict])))
    return "<br>".join(filter(None, [title, ", ".join(facts), why, paragraph(row.cause)]))
