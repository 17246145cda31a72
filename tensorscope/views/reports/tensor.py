"""The report of one tensor: statistics, a histogram and a heat map."""

import math
from collections.abc import Iterator

from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.record.steps import Statistics
from tensorscope.views.reports.markup import Html, tag, unstyled
from tensorscope.views.reports.parts import Heading, HtmlOnly, Paragraph, Report, ReportPart
from tensorscope.views.reports.table import STATISTICS_HEADINGS, StatisticsCells, Table, TableRow
from tensorscope.views.tensor_summary import HeatMap, Histogram, TensorSummary


def tensor_report(name: str, summary: TensorSummary) -> Report:
    value, bars, heat = summary.value, summary.bars, summary.coarse
    facts = [shape_text(value.shape), dtype_text(value.dtype), f"on {value.device}"]
    numbers = StatisticsCells(stats := value.stats)

    def pictures() -> Iterator[ReportPart | Html]:
        if stats is None:
            yield Paragraph("Its elements cannot be read.", "note")
        else:
            yield tag("div.figures", bars and _histogram(bars), heat and _heat_map(heat, stats))

    asides = ["magnitudes"] * (value.dtype.is_complex and stats is not None)
    return Report(
        Heading(name, facts, "{} {}", " ", asides),
        Table(STATISTICS_HEADINGS, [TableRow(numbers)], "snug", indent="") if stats else None,
        HtmlOnly(pictures),
        separator=": ",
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
