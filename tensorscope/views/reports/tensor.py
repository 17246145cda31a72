"""The report of one tensor: statistics, pictures, and its largest and first non-finite elements."""

import math
from collections.abc import Iterator, Sequence

import torch

from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.record.steps import Statistics, Step
from tensorscope.views.largest_elements import Located
from tensorscope.views.pictures import ORANGE, shaded_png
from tensorscope.views.reports import parts
from tensorscope.views.reports.token_labels import with_tokens
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.tensor_summary import HeatMap, Histogram, TensorSummary

_WIDTH, _BAR_HEIGHT, _MAX_ZOOM, _LABEL = 384, 110, 18, 13  # pixels
_MAX_RINGS = 8


def step_title(step: Step) -> str:
    """A step that failed has only its inputs to show."""
    title = f"{step.op} in {step.module}" if step.module else step.op
    return f"Inputs of {title}" if step.failed else title


def tensor_report(name: str, summary: TensorSummary) -> Report:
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
        Element("div.figures", _figures(summary, stats), text=""),
        separator=": ",
    )


def _figures(summary: TensorSummary, stats: Statistics) -> Iterator[Element]:
    if picture := summary.picture:
        yield _figure(_picture(picture.url, picture.width, picture.height), picture.caption)
    if summary.bars:
        yield _histogram(summary.bars)
    if summary.coarse:
        yield _heat_map(summary.coarse, stats)
    if summary.nonfinite or summary.largest:
        yield _elements([*summary.nonfinite, *summary.largest])


def _histogram(histogram: Histogram) -> Element:
    counts, edges = histogram.counts, histogram.edges
    heights = torch.tensor([max(x / max(counts), 0.015) * _BAR_HEIGHT if x else 0 for x in counts])
    bars = (torch.arange(_BAR_HEIGHT, 0, -1)[:, None] <= heights).float()
    bars = bars.repeat_interleave(wide := _WIDTH // len(counts), 1)
    bars[:, wide - 1 :: wide] = 0
    titles = [f"{x:,} from {number_text(edge)}" for x, edge in zip(counts, edges, strict=False)]
    hover = _hover([Element("i", title=x) for x in titles], len(counts))
    return _figure(
        _picture(shaded_png(bars), bars.shape[1], _BAR_HEIGHT, hover),
        number_text(edges[0]),
        "histogram of a sample" if histogram.sampled else "histogram",
        number_text(edges[-1]),
    )


def _heat_map(heat: HeatMap, stats: Statistics) -> Element:
    shares = torch.tensor(heat.cells, dtype=torch.float64) / heat.scale
    (rows, columns), numbers = shares.shape, [x for row in heat.cells for x in row]
    high, wide = (max(min(_WIDTH // columns, _MAX_ZOOM), _LABEL * bool(x)) for x in heat.tokens)
    ring = ".ring" if int((~shares.isfinite()).sum()) <= _MAX_RINGS else ""
    cells = [Element("i" + ring * (not math.isfinite(x)), title=number_text(x)) for x in numbers]
    where = str(heat.plane) + (", extremes of blocks" if heat.block != (1, 1) else "")
    legend = f"blue to orange: ±{number_text(heat.scale)}"
    legend += ", magenta: NaN" * bool(stats.nan) + ", yellow: inf" * bool(stats.inf)
    url = shaded_png(shares, ORANGE, (high, wide))
    picture = _picture(url, columns * wide, rows * high, _hover(cells, columns))
    return _figure(
        with_tokens(picture, heat.tokens, heat.block) if any(heat.tokens) else picture,
        where,
        legend,
    )


def _elements(elements: Sequence[Located]) -> Element:
    rows, has_tokens = [], any(x.tokens for x in elements)
    for element in elements:
        is_finite = math.isfinite(element.number)
        number = "first " * (not is_finite) + number_text(element.number)
        cells = [str([*element.position]), *[", ".join(map(repr, element.tokens))] * has_tokens]
        rows.append(parts.row(parts.cell(number, "num" if is_finite else "num.error"), *cells))
    return parts.Table(["largest.num", "index", *["token"] * has_tokens], rows, "snug")


def _picture(url: str, width: int, height: int, hover: Element | None = None) -> Element:
    return Element(
        "div.picture", Element("img", src=url, width=width, height=height, alt=""), hover
    )


def _hover(cells: Sequence[Element], columns: int) -> Element:
    """Empty cells over a picture, each with its number as a tooltip."""
    return Element("div.hover", cells, style=f"grid-template-columns:repeat({columns},1fr)")


def _figure(picture: Element, *captions: str) -> Element:
    ends = ((Element("span", x), parts.unstyled(" ")) for x in captions)
    return Element("div.figure", picture, Element("div.ends", ends))
