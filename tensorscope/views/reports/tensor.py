"""The report of one tensor: statistics, pictures, and its largest and first non-finite elements."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.record.steps import Statistics
from tensorscope.views.largest_elements import Located
from tensorscope.views.pictures import ORANGE, shaded_png
from tensorscope.views.reports import parts
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.tensor_summary import HeatMap, Histogram, TensorSummary

TokensAt = Callable[[Sequence[int]], list[str]]

_WIDTH, _BAR_HEIGHT, _MOST_ZOOM = 384, 110, 18  # pixels
_MOST_RINGS = 8


def tensor_report(name: str, summary: TensorSummary, tokens_at: TokensAt | None = None) -> Report:
    value, stats = summary.value, summary.value.stats
    facts = shape_text(value.shape), dtype_text(value.dtype), f"on {value.device}"
    headline = " ".join([name, *facts])
    if stats is None:
        unread = Element("div.note", "Its elements cannot be read.", text="")
        return Report(parts.heading(headline, name, *facts), unread)
    numbers = parts.statistics_cells(stats)
    table = parts.Table(parts.STATISTICS_HEADINGS, [parts.row(numbers)], "snug")
    return Report(
        parts.heading(headline, name, *facts, "magnitudes" * value.dtype.is_complex),
        Element("", table, text=numbers.text()),
        Element("div.figures", _figures(summary, stats, tokens_at), text=""),
        separator=": ",
    )


def _figures(
    summary: TensorSummary, stats: Statistics, tokens_at: TokensAt | None
) -> Iterator[Element]:
    if picture := summary.picture:
        yield _figure(_image(picture.url, picture.width, picture.height), None, picture.caption)
    if summary.bars:
        yield _histogram(summary.bars)
    if summary.coarse:
        yield _heat_map(summary.coarse, stats)
    if summary.nonfinite or summary.largest:
        yield _elements(summary.nonfinite, summary.largest, tokens_at)


def _histogram(histogram: Histogram) -> Element:
    counts, edges = histogram.counts, histogram.edges
    heights = torch.tensor([max(x / max(counts), 0.015) * _BAR_HEIGHT if x else 0 for x in counts])
    bars = (torch.arange(_BAR_HEIGHT, 0, -1)[:, None] <= heights).float()
    bars = bars.repeat_interleave(wide := _WIDTH // len(counts), 1)
    bars[:, wide - 1 :: wide] = 0
    titles = [f"{x:,} from {number_text(edge)}" for x, edge in zip(counts, edges, strict=False)]
    return _figure(
        _image(shaded_png(bars), bars.shape[1], _BAR_HEIGHT),
        _hover([Element("i", title=x) for x in titles], len(counts)),
        number_text(edges[0]),
        "histogram of a sample" if histogram.sampled else "histogram",
        number_text(edges[-1]),
    )


def _heat_map(heat: HeatMap, stats: Statistics) -> Element:
    shares = torch.tensor(heat.cells, dtype=torch.float64) / heat.scale
    (rows, columns), numbers = shares.shape, [x for row in heat.cells for x in row]
    zoom = min(_WIDTH // columns, _MOST_ZOOM)
    ring = ".ring" if int((~shares.isfinite()).sum()) <= _MOST_RINGS else ""
    cells = [Element("i" + ring * (not math.isfinite(x)), title=number_text(x)) for x in numbers]
    where = str(heat.plane) + (", extremes of blocks" if heat.block != (1, 1) else "")
    legend = f"blue to orange: ±{number_text(heat.scale)}"
    legend += ", magenta: NaN" * bool(stats.nan) + ", grey: inf" * bool(stats.inf)
    image = _image(shaded_png(shares, ORANGE, zoom), columns * zoom, rows * zoom)
    return _figure(image, _hover(cells, columns), where, legend)


def _elements(
    nonfinite: Sequence[Located], largest: Sequence[Located], tokens_at: TokensAt | None
) -> Element:
    rows = []
    for element in (*nonfinite, *largest):
        is_finite = math.isfinite(element.number)
        number = "first " * (not is_finite) + number_text(element.number)
        cells = [str([*element.position])]
        if tokens_at is not None:
            cells.append(", ".join(map(repr, tokens_at(element.position))))
        rows.append(parts.row(parts.cell(number, "num" if is_finite else "num.error"), *cells))
    return parts.Table(["largest.num", "index", *["token"] * (tokens_at is not None)], rows, "snug")


def _image(url: str, width: int, height: int) -> Element:
    return Element("img", src=url, width=width, height=height, alt="")


def _hover(cells: Sequence[Element], columns: int) -> Element:
    """Empty cells over a picture, each with its number as a tooltip."""
    return Element("div.hover", cells, style=f"grid-template-columns:repeat({columns},1fr)")


def _figure(image: Element, hover: Element | None, *captions: str) -> Element:
    ends = ((Element("span", x), parts.unstyled(" ")) for x in captions)
    return Element("div.figure", Element("div.picture", image, hover), Element("div.ends", ends))
