"""A comparison's DataFrames."""

from collections.abc import Sequence

import pandas as pd

from tensorscope.comparison.result import COLUMNS, Row, Unpaired


def rows_table(rows: Sequence[Row]) -> pd.DataFrame:
    table = pd.DataFrame([[row[name] for name in COLUMNS] for row in rows], columns=COLUMNS)
    return table.astype({"step": "Int64", "line": "Int64"})


def unpaired_table(unpaired: Sequence[Unpaired]) -> pd.DataFrame:
    rows = [(x.side, x.name, x.reason) for x in unpaired]
    return pd.DataFrame(rows, columns=["side", "module", "reason"])
