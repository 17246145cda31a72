"""A bisection as a Plotly figure: the error as more parts are left as in the reference."""

import math

import plotly.graph_objects as go

from tensorscope.comparison.bisection.plan import Plan
from tensorscope.views.figures.style import INK, RULE, label, layout
from tensorscope.views.reports.comparison import error_text
from tensorscope.views.verdict import Badge, Verdict

_BLUE = "#2f7fe8"
_MAX_LABELLED = 12  # points that have room for their errors
_AXIS_WIDTH = 90  # characters


def bisection_figure(plan: Plan) -> go.Figure:
    counts, errors = zip(*plan.curve, strict=True)
    names = ["as it is", *(f"+ {label(x.name)}" for x in plan.parts)]
    top = 1.15 * (max(x for x in (*errors, plan.target) if x < math.inf) or 1.0)
    curve = go.Scatter(
        x=counts,
        y=[min(x, top) for x in errors],
        text=[error_text(x) for x in errors],
        hovertext=[names[x] for x in counts],
        hovertemplate="%{hovertext}<br>error %{text}<extra></extra>",
        mode="lines+markers" + "+text" * (len(counts) <= _MAX_LABELLED),
        textposition="top right",
        line={"color": _BLUE, "width": 2},
        cliponaxis=False,
    )
    verdict = Verdict((Badge(plan.verdict.level, plan.verdict.badge),))
    figure = go.Figure([curve], layout(f"{plan.reference} against {plan.candidate}", 360, verdict))
    figure.update_layout(margin={"l": 60, "r": 48, "t": 56, "b": 40}, modebar_orientation="v")
    figure.update_yaxes(title="relative error of the outputs", range=[0, top], gridcolor=RULE)
    figure.update_yaxes(exponentformat="e")
    title = f"{plan.noun}s left as in the reference"
    figure.update_xaxes(title=title, showgrid=False, zeroline=False, automargin=True)
    if len(names) * max(map(len, names)) <= _AXIS_WIDTH:
        figure.update_xaxes(tickvals=list(range(len(names))), ticktext=names)
    else:  # the numbers of the report's rows
        figure.update_xaxes(tick0=0, dtick=math.ceil(len(names) / 20))
    figure.add_hline(
        plan.target,
        line={"color": INK, "width": 1, "dash": "dash"},
        annotation={"text": f"target {plan.target:.3g}"},
        annotation_position="top left",
    )
    return figure
