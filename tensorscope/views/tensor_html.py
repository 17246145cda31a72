"""One tensor as static HTML: statistics, a histogram and a heat map."""

import math

from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.record.steps import Statistics, Value
from tensorscope.views.markup import Html, grid, heading, page, tag, unstyled
from tensorscope.views.tensor_summary import HeatMap, Histogram
from tensorscope.views.trace_html import STATISTICS_HEADINGS, statistics_cells

MAX_CELLS = (24, 48)  # each is an element of the page


def tensor_html(name: str, value: Value, bars: Histogram | None, heat: HeatMap | None) -> str:
    facts = shape_text(value.shape), dtype_text(value.dtype), str(value.device)
    stats = value.stats
    if stats is None:
        return page(heading(name, *facts), tag("div.note", "Its elements cannot be read."))
    numbers = grid("rows", STATISTICS_HEADINGS, [tag("tr", statistics_cells(stats))])
    return page(
        heading(name, *facts, "magnitudes" if value.dtype.is_complex else ""),
        tag("div.scroll", numbers, style="max-width:max-content"),
        tag("div.figures", bars and _histogram(bars), heat and _heat_map(heat, stats)),
    )


def _histogram(histogram: Histogram) -> Html:
    counts, edges = histogram.counts, histogram.edges
    bars = (
        tag(
            "div",
            style=f"height:{max(count / max(counts), 0.015):.1%}" if count else None,
            title=f"{count:,} from {number_text(edge)}",
        )
        for count, edge in zip(counts, edges, strict=False)
    )
    caption = "histogram of a sample" if histogram.sampled else "histogram"
    return _figure(tag("div.bars", bars), number_text(edges[0]), caption, number_text(edges[-1]))


def _heat_map(heat: HeatMap, stats: Statistics) -> Html:
    scale, width = heat.scale, len(heat.cells[0])
    cells = (_cell(number, scale) for row in heat.cells for number in row)
    style = f"grid-template-columns:repeat({width},1fr);max-width:{width * 18}px"
    where = str(heat.plane) + (", extremes of blocks" if heat.block != (1, 1) else "")
    legend = f"blue to orange: ±{number_text(scale)}"
    legend += ", magenta: NaN" * bool(stats.nan) + ", solid: inf" * bool(stats.inf)
    return _figure(tag("div.heat", cells, style=style), where, legend)


def _cell(number: float, scale: float) -> Html:
    if not math.isfinite(number):
        return tag("i.nan" if math.isnan(number) else "i.inf", title=number_text(number))
    style = f"--a:{abs(number) / scale:.2f}"
    return tag("i.below" if number < 0 else "i", style=style, title=number_text(number))


def _figure(picture: Html, *captions: str) -> Html:
    ends = ((tag("span", x), unstyled(" ")) for x in captions)
    return tag("div.figure", picture, tag("div.ends", ends))
