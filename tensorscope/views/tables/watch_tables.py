"""The DataFrame of a watch. Its columns are public."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd


def history_table(
    columns: Sequence[str], iterations: Sequence[int], cells: np.ndarray[Any, Any]
) -> pd.DataFrame:
    index = pd.Index(list(iterations), dtype="int64", name="iteration")
    history = pd.DataFrame(cells, index, list(columns))
    history["skipped"] = history["skipped"] == 1
    # A column for each optimizer says something only if it differs from the common one.
    for common in ("loss", "lr"):
        own = [name for name in columns if name.endswith(f"/{common}")]
        if len(own) < 2 or all(history[name].equals(history[common]) for name in own):
            history = history.drop(columns=own)
    return history


def loss_columns(history: pd.DataFrame) -> list[str]:
    """One for each optimizer, if they have losses of their own."""
    return [name for name in history.columns if name.endswith("/loss")] or ["loss"]
