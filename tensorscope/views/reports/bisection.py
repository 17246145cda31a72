"""The report of a bisection: the plan, how to apply it, and what each part contributes."""

import json
import math

from tensorscope.comparison.bisection.plan import Plan, PlanRow
from tensorscope.record.notation import counted
from tensorscope.views.reports import parts
from tensorscope.views.reports.comparison import error_text
from tensorscope.views.reports.parts import Table, cell, paragraph
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.verdict import Badge

_MAX_OTHERS = 5  # rows after those of the plan
_MAX_ROWS = 200
_KEYWORDS = {"quantised file": "nodes_to_exclude", "half file": "node_block_list"}
_HOW = {
    "quantised file": "Quantise the reference again with:",
    "half file": "Convert the reference again with:",
    "compiled": "Wrap the `forward` of each of these in `torch.compiler.disable`:",
    "other": "Leave these out when you quantise or cast the model:",
}


def bisection_report(plan: Plan) -> Report:
    title = f"{plan.reference} against {plan.candidate}"
    claim = Badge(plan.verdict.level, plan.verdict.headline)
    how, code = remedy(plan)
    return Report(
        parts.heading(f"{title}: {claim.text}.", title, claim),
        paragraph(outcome(plan)),
        _rows(plan) if plan.rows else None,
        Element("div", paragraph(how), Element("pre.source.wrapped.names", code), separator="\n")
        if code
        else None,
        parts.note_lines(map(parts.prose, plan.notes)),
    )


def outcome(plan: Plan) -> str:
    """The errors before and after, and the target."""
    before, target = error_text(plan.original_error), f"The target is {plan.target:.3g}."
    if not plan.parts:
        return f"The outputs' relative error is {before}. {target}"
    closest = "the plan" if plan.is_reached else "the closest plan"
    return (
        f"In a run with {closest}, the outputs' relative error falls from {before} to "
        f"{error_text(plan.error)}. {target}"
    )


def remedy(plan: Plan) -> tuple[str, str]:
    """A sentence, and the Python to paste. That is empty if there is nothing to do."""
    keyword = _KEYWORDS.get(plan.change)
    names = plan.nodes if keyword else plan.modules
    code = f"{keyword}=" * bool(keyword) + json.dumps(names, ensure_ascii=False)
    return _HOW[plan.change], code if names else ""


def _rows(plan: Plan) -> Element:
    count = min(len(plan.parts) + _MAX_OTHERS, _MAX_ROWS)
    rows: list[Element | str] = [_row(*x) for x in enumerate(plan.rows[:count], 1)]
    if len(plan.rows) > count:
        rows.append(f"{counted(len(plan.rows) - count, 'more row')}: see .table")
    table = Table(["#.num", plan.noun, "op", "harm alone.num", "error after.num"], rows)
    return Element("", table, text=table.text(has_headings=True))


def _row(number: int, row: PlanRow) -> Element:
    quiet = "" if row.in_plan else ".muted"
    return parts.row(
        cell(number if row.in_plan else "", "num.muted"),
        cell(row.part.name, f"path.wide{quiet}", row.part.module or row.part.name),
        cell(row.part.op, f"op{quiet or '.strong'}"),
        cell(error_text(row.harm), f"num{quiet}"),
        cell("" if math.isnan(row.error) else error_text(row.error), "num"),
    )
