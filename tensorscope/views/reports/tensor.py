"""The report of one tensor: statistics, a histogram and a heat map."""

import math

from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.record.steps import Statistics
from tensorscope.views.reports import parts
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.tensor_summary import HeatMap, Histogram, TensorSummary


def tensor_report(name: str, summary: TensorSummary) -> Report:
    value, stats = summary.value, summary.value.stats
    facts = shape_text(value.shape), dtype_text(value.dtype), f"on {value.device}"
    headline = " ".join([name, *facts])
    if stats is None:
        unread = Element("div.note", "Its elements cannot be read.", text="")
        return Report(parts.heading(headline, name, *facts), unread)
    numbers = parts.statistics_cells(stats)
    table = parts.Table(parts.STATISTICS_HEADINGS, [parts.row(numbers)], "snug")
    bars, heat = summary.bars, summary.coarse
    return Report(
        parts.heading(headline, name, *facts, "magnitudes" * value.dtype.is_complex),
        Element("", table, text=numbers.text()),
        Element("div.figures", bars and _histogram(bars), heat and _heat_map(heat, stats), text=""),
        separator=": ",
    )


def _histogram(histogram: Histogram) -> Element:
    counts, edges = histogram.counts, histogram.edges
    bars = (
        Element(
            "div",
            style=f"height:{max(count / max(counts), 0.015):.1%}" if count else None,
            title=f"{count:,} from {number_text(edge)}",
        )
        for count, edge in zip(counts, edges, strict=False)
    )
    caption = "histogram of a sample" if histogram.sampled else "histogram"
    return _figure(
        Element("div.bars", bars), number_text(edges[0]), caption, number_text(edges[-1])
    )


def _heat_map(heat: HeatMap, stats: Statistics) -> Element:
    scale, width = heat.scale, len(heat.cells[0])
    cells = (_cell(number, scale) for row in heat.cells for number in row)
    style = f"grid-template-columns:repeat({width},1fr);max-width:{width * 18}px"
    where = str(heat.plane) + (", extremes of blocks" if heat.block != (1, 1) else "")
    legend = f"blue to orange: ±{number_text(scale)}"
    legend += ", magenta: NaN" * bool(stats.nan) + ", solid: inf" * bool(stats.inf)
    return _figure(Element("div.heat", cells, style=style), where, legend)


def _cell(number: float, scale: float) -> Element:
    if not math.isfinite(number):
        return Element("i.nan" if math.isnan(number) else "i.inf", title=number_text(number))
    style = f"--a:{abs(number) / scale:.2f}"
    return Element("i.below" if number < 0 else "i", style=style, title=number_text(number))


def _figure(picture: Element, *captions: str) -> Element:
    ends = ((Element("span", x), parts.unstyled(" ")) for x in captions)
    return Element("div.figure", picture, Element("div.ends", ends))
