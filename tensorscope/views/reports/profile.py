"""The report of a profile: its totals, the modules and lines that cost most, and its peak."""

from collections.abc import Callable, Sequence

from tensorscope.profiling.result import Cost, Measurements
from tensorscope.profiling.totals import LineCosts, ModuleCosts, by_line, by_module, summed
from tensorscope.record.notation import (
    bytes_text,
    counted,
    flops_text,
    listed,
    seconds_text,
    shortened,
)
from tensorscope.tracing.source import line_label, line_text
from tensorscope.views import profile_text as wording
from tensorscope.views.reports import parts
from tensorscope.views.reports.parts import Table, cell, labelled
from tensorscope.views.reports.tree import Element, Report

_MAX_MODULES, _MAX_LINES, _MAX_BLOCKS = 16, 8, 8
_HEADINGS = {
    "seconds": "forward",
    "backward_seconds": "backward",
    "flops": "FLOPs",
    "saved_bytes": "saved",
    "bytes_at_peak": "at the peak",
}


def profile_report(found: Measurements) -> Report:
    title, verdict = f"Profile of {found.name}", wording.profile_verdict(found)
    facts = [counted(len(found.record.steps), "step"), found.device]
    badges = verdict.badges if verdict else ()
    text = f"{title}: {', '.join([*facts, *(x.text for x in badges)])}."
    total = summed(found.costs)
    totals = (labelled(*x, "total") for x in total_lines(found, total))
    modules, lines = by_module(found), by_line(found)
    return Report(
        parts.heading(text, title, *facts, *badges),
        Element("div", totals, separator="\n"),
        parts.gap_lines(found.record.gaps),
        _modules(found, modules, total) if len(modules) > 1 else None,
        _lines(found, lines, total) if len(lines) > (len(modules) > 1) else None,
        _alive(found) if found.alive else None,
        parts.note_lines(map(parts.prose, found.record.notes)),
    )


def total_lines(found: Measurements, total: Cost) -> list[tuple[str, str]]:
    """A label and a sentence each, for the forward pass, the backward pass and the memory."""
    forward = _pass_text(found, total, "")
    if len(found.samples) > 1:
        ends = " to ".join(seconds_text(end(found.samples)) for end in (min, max))
        forward += f" The median of {len(found.samples)} calls, which took {ends}."
    memory = []
    if found.peak_bytes is not None:
        sizes = {"weights": found.parameter_bytes, "buffers": found.buffer_bytes}
        rest = [*(f"{bytes_text(size)} of {x}" for x, size in sizes.items() if size), "the inputs"]
        memory.append(f"{bytes_text(found.peak_bytes)} at the peak, on top of {listed(rest)}.")
    if found.saved_bytes is not None:
        saved = bytes_text(found.saved_bytes) if found.saved_bytes else "Nothing"
        memory.append(f"{saved} is saved for backward.")
    backward = _pass_text(found, total, "backward_")
    lines = [("Forward", forward), ("Backward", backward), ("Memory", " ".join(memory))]
    return [line for line in lines if line[1]]


def peak_sentence(found: Measurements) -> str:
    if (level := wording.peak_level(found)) is None:
        return ""
    kinds = (f"{bytes_text(size)} {wording.KINDS[x]}" for x, size in wording.alive_by_kind(found))
    return f"The peak is in {wording.step_text(level.step, level.is_backward)}: {listed(kinds)}."


def _pass_text(found: Measurements, total: Cost, prefix: str) -> str:
    seconds, flops = getattr(found, f"{prefix}seconds"), getattr(found, f"{prefix}flops")
    time, work = (wording.cost_text(found, total, prefix + x) for x in ("seconds", "flops"))
    text = ", ".join(filter(None, (time, work)))
    if seconds and flops and not found.record.gaps:
        text += f" ({flops_text(flops / seconds, 'FLOP/s')})"
    return text and f"{text}."


def _weight(found: Measurements) -> Callable[[Cost], float]:
    """What the rows are chosen by: time, if there is any."""
    if found.seconds is None:
        return lambda cost: cost.flops
    return lambda cost: cost.seconds + cost.backward_seconds


def _modules(found: Measurements, modules: Sequence[ModuleCosts], total: Cost) -> Element:
    weight = _weight(found)
    ranked = sorted(modules[1:], key=lambda x: -weight(x.total))
    shown = set(ranked[:_MAX_MODULES])
    rows: list[Element | str] = [
        parts.row(
            cell(x.path, "path.wide", x.path),
            cell(x.kind + f" ×{x.calls}" * (x.calls > 1), "muted"),  # noqa: RUF001
            *_cost_cells(found, x.total, total),
        )
        for x in modules
        if x in shown
    ]
    if len(ranked) > len(shown):
        rows.append(f"{counted(len(ranked) - len(shown), 'cheaper module')}: see .modules")
    return _table("Modules", ["module", "type", *_headings(found, total)], rows)


def _lines(found: Measurements, lines: Sequence[LineCosts], total: Cost) -> Element:
    weight = _weight(found)
    rows: list[Element | str] = [
        parts.row(
            cell(x.site.node or line_label(x.site), "path", x.site.node or x.site.file),
            *_cost_cells(found, x.total, total),
            cell(shortened(line_text(x.site), 44), title=line_text(x.site)),
        )
        for x in sorted(lines, key=lambda x: -weight(x.total))[:_MAX_LINES]
    ]
    if len(lines) > _MAX_LINES:
        rows.append(f"{counted(len(lines) - _MAX_LINES, 'cheaper line')}: see .lines")
    return _table("Lines", ["line", *_headings(found, total), "code"], rows)


def _alive(found: Measurements) -> Element:
    rows: list[Element | str] = [
        parts.row(
            _bar(bytes_text(x.bytes), x.bytes, found.peak_bytes or 0),
            cell(x.kind, "muted"),
            cell(wording.block_text(x), "path.wide", wording.block_text(x)),
        )
        for x in found.alive[:_MAX_BLOCKS]
    ]
    if rest := found.alive[_MAX_BLOCKS:]:
        size = bytes_text(sum(x.bytes for x in rest))
        rows.append(f"{size} in {counted(len(rest), 'smaller block')}: see .alive")
    lead = parts.paragraph(peak_sentence(found))
    return _table("Alive at the peak", ["size.num", "kind", "block"], rows, lead)


def _table(
    title: str, headings: Sequence[str], rows: Sequence[Element | str], lead: Element | None = None
) -> Element:
    table = Table(headings, rows, "snug")
    body = Element("div", lead, Element("", table, text=table.text(True)), separator="\n")
    return parts.foldout(title, body, is_open=True)


def _measures(found: Measurements, total: Cost) -> list[str]:
    return [x for x in _HEADINGS if wording.cost_text(found, total, x)]


def _headings(found: Measurements, total: Cost) -> list[str]:
    return [f"{_HEADINGS[x]}.num" for x in _measures(found, total)]


def _cost_cells(found: Measurements, cost: Cost, total: Cost) -> list[Element]:
    return [
        _bar(wording.cost_text(found, cost, x, ""), getattr(cost, x), getattr(total, x))
        for x in _measures(found, total)
    ]


def _bar(text: str, part: float, whole: float) -> Element:
    style = f"--share:{100 * part / whole if whole else 0:.1f}%"
    return Element("td.num.share", text, style=style, title=wording.percent_text(part, whole))
