"""The report of a job: its ranks side by side, above the trace of the one at fault."""

import pandas as pd

from tensorscope.record.notation import counted, number_text
from tensorscope.session.saved_job import SavedJob
from tensorscope.training.distributed.ranks import Difference
from tensorscope.views.reports.parts import Table, cell, foldout, heading, paragraph, row
from tensorscope.views.reports.trace import trace_report
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.tables.job_tables import ranks_table
from tensorscope.views.verdict import run_verdict

_TEXT_ROWS, _HTML_ROWS = 8, 200


def job_report(job: SavedJob) -> Report:
    if job.world_size == 1 or not job.has_failed:
        return trace_report(job.run)
    ranks, verdict = ranks_table(job), run_verdict(job.run)
    caveats = [f"The job was {x.text}." for x in verdict.badges if x.level == "incomplete"]
    overview = _ranks(ranks, _TEXT_ROWS).text(has_headings=True)
    differences = Element(
        "", _differences(job, _HTML_ROWS), text=_differences(job, _TEXT_ROWS).text()
    )
    return Report(
        heading("", f"Job of {counted(job.world_size, 'rank')}", *verdict.badges),
        paragraph(" ".join([job.summary, *caveats]), "strong"),
        Element("", _ranks(ranks, _HTML_ROWS), text=overview),
        foldout("Where the ranks differ", differences) if job.differences else None,
        trace_report(job.run).children,
    )


def _ranks(ranks: pd.DataFrame, most: int) -> Table:
    """However many ranks there are, those where the fault began are among the rows."""
    origins_first = ranks.sort_values("fault", key=lambda x: x != "born", kind="stable")
    rows = []
    for rank, x in origins_first.head(most).sort_index().iterrows():
        iteration = "" if pd.isna(x["iteration"]) else str(x["iteration"])
        has_no_loss = pd.isna(x["loss"]) and x["stage"] in ("", "exception")
        loss = "" if has_no_loss else number_text(x["loss"])
        cells = str(rank), *x[["fault", "stage"]], iteration, loss, *x[["check", "op", "module"]]
        rows.append(row(*cells, mark="flagged" if x["fault"] == "born" else ""))
    return Table(["rank", *ranks.columns], [*rows, *_rest(len(ranks) - most)])


def _differences(job: SavedJob, most: int) -> Table:
    rows = [row(_label(x), cell(x.kind, "muted"), x.details) for x in job.differences[:most]]
    return Table(["where", "kind", "details"], [*rows, *_rest(len(job.differences) - most)])


def _rest(count: int) -> list[str]:
    return [f"and {count:,} more"] * (count > 0)


def _label(difference: Difference) -> str:
    name = difference.name or "the model"
    if difference.call is None:
        return f"gradient of {name}"
    return f"{name} (call {difference.call})" if difference.call else name
