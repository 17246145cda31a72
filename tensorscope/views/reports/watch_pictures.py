"""A watch's curves as SVG images, which need no script and suit a light or a dark page."""

import base64
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorscope.views.reports.parts import html_only, unstyled
from tensorscope.views.reports.tree import Element
from tensorscope.views.watch_curves import CurveChart, CurvePoint, LayerMap, WatchCurves

_WIDTH, _HEIGHT, _AXIS, _FOOT, _ROW, _LABELS = 290, 96, 50, 16, 13, 170  # pixels
_SERIES = ("#2f7fe8", "#1aa179", "#b460c9", "#d9822b")
_INK, _ERROR = "#858585", "#ec2f3b"
_VIRIDIS = "440154 482878 3e4989 31688e 26828e 1f9e89 35b779 6ece58 b5de2b fde725"
_SHADES = [f"#{x}" for x in _VIRIDIS.split()]
_MAX_LABEL = 27


def curve_pictures(curves: WatchCurves) -> Element:
    """Text leaves them out."""
    span, end = curves["span"], curves["last"] + 1
    charts = (_chart(x, span, end) for x in curves["charts"])
    maps = (_map(x, end) for x in curves["maps"][:1])
    return html_only(Element("div.figures", charts, maps) if curves["charts"] else None)


def _chart(chart: CurveChart, span: int, end: int) -> Element:
    points = [point for x in chart["series"] for point in x["points"]]
    low = min((x.low for x in points), default=0)
    high = max((x.high for x in points), default=0)

    def across(starts: Sequence[int]) -> list[int]:
        middles = (np.array(starts) + np.minimum(np.array(starts) + span, end)) / 2
        return list(map(round, (_AXIS + middles / end * (_WIDTH - _AXIS)).tolist()))

    def trace(own: Sequence[CurvePoint], column: str) -> list[str]:
        values = np.array([low, high, *(getattr(x, column) for x in own)])
        values = np.log(values) if chart["isLog"] else values / 2  # so no difference overflows
        extent = values[1] - values[0]
        shares = (values[2:] - values[0]) / extent if extent else np.full(len(own), 0.5)
        heights = (_HEIGHT - 2 - shares * (_HEIGHT - 4)).tolist()
        return list(map("{},{:.1f}".format, across([x.start for x in own]), heights))

    shapes = [_label(f"{x:.3g}", _AXIS - 4, y) for x, y in ((high, 10), (low, _HEIGHT)) if points]
    caption: list[object] = [Element("b", chart["title"])]
    for series, colour in zip(chart["series"], _SERIES, strict=False):
        own = series["points"]
        band = trace(own, "high") + trace(own, "low")[::-1] if span > 1 else []
        line = " ".join(trace(own * (1 + (len(own) == 1)), "mean"))
        bad = "".join(f"M{x} 0v{_HEIGHT}" for x in across([x for x, _ in series["nonfinite"]]))
        paint = {"stroke": colour, "stroke-linecap": "round", "stroke-linejoin": "round"}
        if band:
            shapes.append(
                Element("polygon", points=" ".join(band), fill=colour, opacity=0.3, **paint)
            )
        shapes.append(Element("polyline", points=line, fill="none", **paint))
        shapes.append(Element("path", d=bad, stroke=_ERROR))
        latest = f"{series['name']} {series['latest']}".strip()
        caption += [" ", unstyled("· "), Element("span", latest, style=f"color:{colour}")]
    caption += [Element("span.muted", " (log scale)")] * chart["isLog"]
    return _figure(caption, chart["title"], shapes, _AXIS, _WIDTH, _HEIGHT, end)


def _map(layers: LayerMap, end: int) -> Element:
    width, height = _LABELS + 2 * _WIDTH - _AXIS, _ROW * len(layers["layers"])
    paths: dict[str, list[str]] = {}
    for row in range(len(layers["layers"])):
        for paint, start, stop in _runs(layers, row, end):
            left, right = (round(_LABELS + x / end * (width - _LABELS)) for x in (start, stop))
            paths.setdefault(paint, []).append(
                f"M{left} {(row + 0.5) * _ROW}H{max(right, left + 1)}"
            )
    shapes = [
        Element("path", d="".join(runs), stroke=paint, style=f"stroke-width:{_ROW - 1}")
        for paint, runs in paths.items()
    ]
    for row, name in enumerate(layers["layers"], 1):
        text = name if len(name) <= _MAX_LABEL else f"…{name[-_MAX_LABEL:]}"
        shapes.append(_label(text, _LABELS - 4, row * _ROW - 3))
    low, high = (f"{10 ** min(x / 100, 308):.2g}" for x in layers["limits"])
    title = f"{layers['title']} by layer"
    caption = [
        Element("b", title),
        Element("span.muted", f" from {low} (purple) to {high} (yellow)"),
    ]
    return _figure(caption, title, shapes, _LABELS, width, height, end)


def _runs(layers: LayerMap, row: int, end: int) -> Iterator[tuple[str, int, int]]:
    """The colour, the start and the end of each stretch of a row that has one colour."""
    (low, high), starts = layers["limits"], [*layers["starts"], end]

    def paint(column: int) -> str:
        if isinstance(cell := layers["cells"][row][column], int):
            share = 0 if cell < low else 1 if cell > high else (cell - low) / (high - low)
            return _SHADES[round(share * (len(_SHADES) - 1))]
        return "" if cell is None else f"{_INK}60" if cell == "0" else _ERROR

    for colour, group in itertools.groupby(range(len(starts) - 1), paint):
        if colour:
            columns = list(group)
            yield colour, starts[columns[0]], starts[columns[-1] + 1]


def _label(text: str, x: int, y: int, anchor: str = "end") -> Element:
    return Element("text", text, x=x, y=y, fill=_INK, **{"text-anchor": anchor})


def _figure(
    caption: object, title: str, shapes: list[Element], left: int, width: int, height: int, end: int
) -> Element:
    svg = Element(
        "svg",
        Element("rect", x=left, width=width - left, height=height, fill=f"{_INK}18"),
        shapes,
        _label("0", left, height + 12, "start"),
        _label(f"iteration {end - 1:,}", width, height + 12),
        xmlns="http://www.w3.org/2000/svg",
        style="font:10px sans-serif",
        width=width,
        height=height + _FOOT,
    )
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.html().encode()).decode()
    return Element("div.figure", Element("div", caption), Element("img", src=source, alt=title))
