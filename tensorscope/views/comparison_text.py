"""A comparison in words. Backticks mark the user's own names."""

import math
from collections.abc import Iterable

from tensorscope.comparison.result import Result, Row
from tensorscope.record.notation import counted, listed
from tensorscope.tracing.source import line_text, place

_MAX_NAMED = 4
_WORTH_SAYING = ("no counterpart", "unreadable")


def comparison_text(result: Result) -> str:
    lines = [f"{result.reference} against {result.candidate}: {verdict(result)}."]
    if first := result.first:
        source = line_text(first.site)
        story = [where(first), source and f"| {source}", first.cause, size(first)]
        lines.append("\n   ".join(filter(None, story)))
    lines.append("\n".join(summary(result)))
    lines += [f"Note: {note}" for note in result.notes]
    return "\n\n".join(filter(None, lines))


def verdict(result: Result) -> str:
    if (first := result.first) is not None:
        if first.status == "raised":
            is_one = sum(row.status == "raised" for row in result.rows) == 1
            return "one side crashed" if is_one else "both sides crashed"
        return f"they part at {_name(first)}"
    if any(row.status != "ok" for row in result.outputs):
        return "only rounding differs"
    is_whole = result.outputs and not any(x.is_output for x in result.unpaired)
    return "they agree" if is_whole else "what could be paired agrees"


def where(row: Row) -> str:
    parts = [row.op or "the call", row.module and f"in {row.module}"]
    parts += [f"({place(row.site)})" if row.file else ""]
    return " ".join(filter(None, parts)) + ("" if row.step is None else f", step {row.step}")


def size(row: Row) -> str:
    if not math.isfinite(row.passing_rtol):
        return "No tolerance would pass." if row.status == "new" and not row.cause else ""
    return (
        f"The relative error is {error_text(row.rel_error)}, and elements differ by up to "
        f"{error_text(row.abs_error)}. That would pass with rtol={_up(row.passing_rtol)}; the "
        f"tolerance is {row.rtol:g}."
    )


def summary(result: Result) -> list[str]:
    """What holds for the comparison as a whole."""
    lines, first = [], result.first
    if result.outputs:
        worst = max(result.outputs, key=lambda row: row.passing_rtol)
        said = "The output" if len(result.outputs) == 1 else f"The worst output, `{worst.op}`,"
        passes = math.isfinite(worst.passing_rtol) and worst.status != "ok"
        lines.append(
            f"{said} has a relative error of {error_text(worst.rel_error)}"
            + (f", and would pass with rtol={_up(worst.passing_rtol)}." if passes else ".")
        )
        if first is None and worst.status != "ok":
            lines.append("No step adds more than the tolerance: rounding adds up along the way.")
    others = [x for x in result.rows if x is not first]
    elsewhere = (x for x in others if x.status == "new" and first and _name(x) != _name(first))
    if names := _named(map(_name, elsewhere)):
        lines.append(f"Error is also added in {names}.")
    lines += [f"Later, {where(x)} fails. {x.cause}" for x in others if x.status == "raised"]
    if names := _named(_name(x) for x in others if x.status == "absorbed"):
        lines.append(f"Differences in {names} do not last.")
    if names := _named(x.name for x in result.unpaired if x.reason in _WORTH_SAYING):
        lines.append(f"Not paired: {names}.")
    return lines


def extent(result: Result) -> str:
    return counted(sum(row.status != "raised" for row in result.rows), "row")


def error_text(number: float) -> str:
    if math.isnan(number):
        return ""
    return f"{number:.1e}" if 0 < number < 0.01 or 1e4 <= number < math.inf else f"{number:.3g}"


def _name(row: Row) -> str:
    return row.module or row.op


def _named(names: Iterable[str]) -> str:
    return listed((f"`{name}`" for name in dict.fromkeys(names)), most=_MAX_NAMED)


def _up(number: float) -> str:
    """Two digits, rounded up, so that it does pass when it is typed in."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 1) if number > 0 else 1.0
    return f"{math.ceil(number / unit) * unit:.2g}"
