"""The DataFrames of a comparison and of a bisection."""

from collections.abc import Sequence

import pandas as pd

from tensorscope.comparison.bisection.plan import PlanRow
from tensorscope.comparison.result import COLUMNS, Row, Unpaired


def rows_table(rows: Sequence[Row]) -> pd.DataFrame:
    table = pd.DataFrame([[row[name] for name in COLUMNS] for row in rows], columns=COLUMNS)
    return table.astype({"step": "Int64", "line": "Int64"})


def unpaired_table(unpaired: Sequence[Unpaired]) -> pd.DataFrame:
    rows = [(x.side, x.name, x.reason) for x in unpaired]
    return pd.DataFrame(rows, columns=["side", "module", "reason"])


def plan_table(rows: Sequence[PlanRow]) -> pd.DataFrame:
    cells = [(x.part.name, x.part.module, x.part.op, x.in_plan, x.harm, x.error) for x in rows]
    table = pd.DataFrame(cells, columns=["name", "module", "op", "in_plan", "harm", "error"])
    return table.astype({"in_plan": bool, "harm": float, "error": float})
