"""The DataFrames of a job's ranks. Their columns are public."""

import pandas as pd

from tensorscope.session.saved_job import SavedJob
from tensorscope.training.distributed.ranks import first_error
from tensorscope.views.tables.findings_table import findings_table
from tensorscope.views.tables.typed_frame import table
from tensorscope.views.verdict import run_verdict

_RANKS = {"fault": "str", "stage": "str", "iteration": "Int64", "loss": float}
_RANKS |= {"check": "str", "op": "str", "module": "str"}
_DIFFERENCES = {"name": "str", "call": "Int64", "kind": "str", "ranks": object, "details": "str"}


def job_findings_table(job: SavedJob) -> pd.DataFrame:
    findings = findings_table(job.run.findings(), run_verdict(job.run), iterations=True)
    findings["ranks"] = pd.Series([x.ranks for x in job.findings], findings.index, object)
    return findings


def ranks_table(job: SavedJob) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    for rank in range(job.world_size):
        if (contents := job.ranks.get(rank)) is None:
            rows.append((job.role(rank), "", None, None, "", "", ""))
            continue
        provenance, found = contents.provenance, first_error(contents)
        stage, loss = provenance.stage.removeprefix("received"), float(provenance.loss or "nan")
        what = (found.check, found.op, found.module) if found else ("", "", "")
        rows.append((job.role(rank), stage, provenance.iteration, loss, *what))
    return table(rows, _RANKS, "rank")


def differences_table(job: SavedJob) -> pd.DataFrame:
    rows = ((x.name, x.call, x.kind, x.ranks, x.details) for x in job.differences)
    return table(rows, _DIFFERENCES, None)
