"""The DataFrame of findings. Its columns are public."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import pandas as pd

from tensorscope.errors import UsageError
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.parts import badge, gap_lines
from tensorscope.views.reports.tree import Element, Report
from tensorscope.views.tables.trace_tables import USER_PLACE, place_cells
from tensorscope.views.tables.typed_frame import Columns, table
from tensorscope.views.verdict import Badge, Verdict, severity_counts

_MAX_IN_FULL = 50  # findings in plain text
_COLUMNS: Columns = {"severity": "str", "check": "str", "step": "Int64", "op": "str"}
_COLUMNS |= {"module": "str", "file": "str", "line": "Int64", "description": "str"}
_COLUMNS |= {"details": "str", "cause": "str", "cause_step": "Int64", "origin": "str"}
_COLUMNS |= {"hint": "str", "node": "str", **USER_PLACE}
_WATCH_COLUMNS = _COLUMNS | {"iteration": "Int64"}


class FindingsTable(pd.DataFrame):
    """A DataFrame that shows its rows in full, with their diagrams, while it has its columns."""

    _metadata = ["_findings", "_verdict"]  # noqa: RUF012  pandas gives these to filtered tables
    _findings: Sequence[Finding] = ()
    _verdict: Verdict | None = None  # None once pandas has mixed tables, as `concat` does

    @classmethod
    def of(cls, findings: Sequence[Finding], verdict: Verdict, iterations: bool) -> Self:
        rows = (
            (
                *(f.severity, f.check, f.step, f.op, f.module, *place_cells(f.site)),
                *(f.description, f.details, f.cause.text, f.cause.step, f.cause.origin, f.hint),
                *(f.site.node, *place_cells(f.site.own)),
                *[f.iteration] * iterations,
            )
            for f in findings
        )
        frame = cls(table(rows, _WATCH_COLUMNS if iterations else _COLUMNS, "finding"))
        frame._findings, frame._verdict = findings, verdict
        return frame

    @property
    def _constructor(self) -> type["FindingsTable"]:
        return FindingsTable

    def __repr__(self) -> str:
        if (findings := self._shown()) is not None and len(findings) <= _MAX_IN_FULL:
            return self._report(findings).text()
        return "\n\n".join(filter(None, [self._report(None).text(), super().__repr__()]))

    def _repr_html_(self) -> str | None:
        if (findings := self._shown()) is not None:
            return self._report(findings).html()
        plain: str | None = pd.DataFrame(self)._repr_html_()  # type: ignore[operator]
        caveats = self._report(None)
        return plain and (caveats.html() + plain if caveats.children else plain)

    def _report(self, findings: Sequence[Finding] | None) -> Report:
        """The rows, under whatever the run's verdict says that they do not."""
        verdict = self._verdict or Verdict(())
        counts = severity_counts(self._findings)
        badges = [x for x in verdict.badges if x.level != "good" and x not in counts]
        if findings is not None and not (findings or badges):
            # A filter that leaves no row does not make the run a good one.
            badges = [
                Badge("warning", "no rows") if self._findings else Badge("good", "no findings")
            ]
        claims = ", ".join(x.text for x in badges)
        sentence = f"{claims[:1].upper()}{claims[1:]}."
        return Report(
            Element("div", ((badge(x), " ") for x in badges), text=sentence) if badges else None,
            gap_lines(verdict.gaps),
            FindingList(findings, self.index) if findings else None,
        )

    def _shown(self) -> list[Finding] | None:
        """The finding in each row; None if the table has become something else."""
        columns = [x for x in self.columns if x != "ranks"]  # a job's, which its details repeat
        if self._verdict is None or columns not in (list(_COLUMNS), list(_WATCH_COLUMNS)):
            return None
        by_row: dict[tuple[object, ...], Finding] = {
            (f.check, f.module, f.details, f.step, *place_cells(f.site.own)): f
            for f in self._findings
        }
        keys = self[["check", "module", "details", "step", "user_file", "user_line"]].to_numpy()
        rows = [tuple(None if pd.isna(x) is True else x for x in row) for row in keys]
        return [by_row[row] for row in rows] if all(row in by_row for row in rows) else None


def findings_table(
    findings: Sequence[Finding], verdict: Verdict | None = None, iterations: bool = False
) -> pd.DataFrame:
    """`verdict` is that of their run, if there was one. `iterations` adds a watch's column."""
    return FindingsTable.of(findings, verdict or Verdict(()), iterations)


def finding_at(findings: Sequence[Finding], row: int | pd.Series) -> Finding:
    """The finding that a row of the table, or a row's number, stands for."""
    number: Any = row.name if isinstance(row, pd.Series) else getattr(row, "Index", row)
    try:
        return findings[operator.index(number)]
    except (TypeError, IndexError):
        count = counted(len(findings), "finding")
        raise UsageError(f"There is no finding {number!r}: this trace has {count}.") from None
