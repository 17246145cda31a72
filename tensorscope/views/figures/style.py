"""What the Plotly figures share. They have no background, so they read in light and dark."""

import html
import textwrap
from typing import Any

from tensorscope.record.notation import shortened
from tensorscope.views.verdict import Verdict

ROLE_COLOURS = {"error": "#e5383b", "cause": "#e8790c", "warning": "#c99700"}
_COLOURS = ROLE_COLOURS | {"incomplete": "#8b5cf6"}
INK, RULE, CLEAR = "#7b8088", "rgba(128,128,128,0.22)", "rgba(0,0,0,0)"


def label(text: str, most: int = 80) -> str:
    """Plotly reads tags in its text, and TeX between dollars."""
    return html.escape(shortened(text, most), quote=False).replace("$", "&#36;")


def paragraph(text: str) -> str:
    """For a hover box, which does not wrap."""
    return "<br>".join(map(label, textwrap.wrap(shortened(text.replace("`", ""), 400), 60)))


def layout(title: str, height: int, verdict: Verdict | None = None) -> dict[str, Any]:
    """The title names any fault or gap, since a plot without marks looks like an all-clear."""
    badges = [x for x in verdict.badges if x.level != "good"] if verdict else []
    claims = (
        f'<span style="color:{_COLOURS[x.level]}">{label(x.text, 200)}</span>' for x in badges
    )
    text = " · ".join([label(title), *claims])
    return {
        "template": "none",
        "title": {"text": text, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 10}},
        "height": height,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "hoverlabel": {"align": "left"},
        "modebar": {"bgcolor": CLEAR, "color": INK, "activecolor": INK},
    }
