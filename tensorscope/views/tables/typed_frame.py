"""Builds DataFrames whose columns have the same dtypes with any rows, or none."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

Columns = dict[str, Any]  # each column's dtype


def table(rows: Iterable[Sequence[Any]], columns: Columns, index: str | None) -> pd.DataFrame:
    if cells := list(zip(*rows, strict=True)):
        return _frame(cells, columns, index)
    return _empty(tuple(columns.items()), index).copy()


@functools.cache
def _empty(columns: tuple[tuple[str, Any], ...], index: str | None) -> pd.DataFrame:
    """Most findings tables are, and pandas takes milliseconds to build one."""
    return _frame([()] * len(columns), dict(columns), index)


def _frame(cells: Sequence[Sequence[Any]], columns: Columns, index: str | None) -> pd.DataFrame:
    series = {
        name: pd.Series(list(column), dtype=dtype)
        for (name, dtype), column in zip(columns.items(), cells, strict=True)
    }
    return pd.DataFrame(series).rename_axis(index)
