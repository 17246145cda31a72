"""Builds DataFrames whose columns have the same dtypes with any rows, or none."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

Columns = dict[str, Any]  # each column's dtype


def table(rows: Iterable[Sequence[Any]], columns: Columns, index: str | None) -> pd.DataFrame:
    cells = list(zip(*rows, strict=True)) or [()] * len(columns)
    series = {
        name: pd.Series(list(column), dtype=dtype)
        for (name, dtype), column in zip(columns.items(), cells, strict=True)
    }
    return pd.DataFrame(series).rename_axis(index)
