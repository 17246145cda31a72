"""The report of a job: its ranks side by side, above the trace of the one at fault."""

from collections.abc import Iterator, Sequence

import pandas as pd

from tensorscope.record.notation import counted, number_text
from tensorscope.session.saved_job import SavedJob
from tensorscope.training.distributed.ranks import Difference
from tensorscope.views.reports.parts import Foldout, Heading, HtmlOnly, Paragraph, Report
from tensorscope.views.reports.table import Table, TableCell, TableRow
from tensorscope.views.reports.trace import trace_report
from tensorscope.views.tables.job_tables import ranks_table
from tensorscope.views.verdict import run_verdict

_TEXT_ROWS, _MAX_ROWS = 8, 200


def job_report(job: SavedJob) -> Report:
    trace = trace_report(job.run)
    if job.world_size == 1:
        return trace
    ranks, differences = ranks_table(job), job.differences
    rows = _limited(list(_rank_rows(ranks)), len(ranks), "ranks")
    verdict = run_verdict(job.run)
    caveats = [f"The job was {x.text}." for x in verdict.badges if x.level == "incomplete"]
    return Report(
        HtmlOnly(lambda: [Heading(f"Job of {counted(job.world_size, 'rank')}", verdict.badges)]),
        Paragraph(" ".join([job.summary, *caveats]), "strong"),
        Table(["rank", *ranks.columns], rows, text_rows=_TEXT_ROWS, text_headings=True),
        Foldout("Where the ranks differ", _differences(differences)) if differences else None,
        *trace.parts,
    )


def _rank_rows(ranks: pd.DataFrame) -> Iterator[TableRow]:
    """However many ranks there are, those where the fault began are among the rows."""
    origins_first = ranks.sort_values("fault", key=lambda x: x != "born", kind="stable")
    for rank, row in origins_first.head(_MAX_ROWS).sort_index().iterrows():
        has_no_loss = pd.isna(row["loss"]) and row["stage"] in ("", "exception")
        yield TableRow(
            str(rank),
            *row[["fault", "stage"]],
            "" if pd.isna(row["iteration"]) else str(row["iteration"]),
            "" if has_no_loss else number_text(row["loss"]),
            *row[["check", "op", "module"]],
            mark="flagged" if row["fault"] == "born" else "",
        )


def _differences(differences: Sequence[Difference]) -> Table:
    rows = [
        TableRow(_label(x), TableCell(x.kind, "muted"), x.details) for x in differences[:_MAX_ROWS]
    ]
    shown = _limited(rows, len(differences), "differences")
    return Table(["where", "kind", "details"], shown, text_rows=_TEXT_ROWS)


def _limited(rows: Sequence[TableRow], total: int, member: str) -> list[TableRow | str]:
    return [*rows, *[f"All {total:,} are in trace.{member}."] * (total > len(rows))]


def _label(difference: Difference) -> str:
    name = difference.name or "the model"
    if difference.call is None:
        return f"gradient of {name}"
    return f"{name} (call {difference.call})" if difference.call else name
