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
    return history
