"""The DataFrame of a watch. Its columns are public."""

import pandas as pd

from tensorscope.session.watching import WatchSession
from tensorscope.training.rows import OWN_NORM


def history_of(session: WatchSession) -> pd.DataFrame:
    rows = session.watcher.metrics.history
    iterations, cells = rows.table()
    columns = list(rows.columns)[: cells.shape[1]]  # a loop in another thread may have added some
    history = pd.DataFrame(cells, pd.Index(iterations, dtype="int64", name="iteration"), columns)
    history["skipped"] = history["skipped"] == 1
    history = history.drop(columns=[x for x in columns if x.endswith(f"/{OWN_NORM}")])
    # A column for each optimizer says something only if it differs from the common one.
    for common in ("loss", "lr"):
        own = [name for name in columns if name.endswith(f"/{common}")]
        if len(own) < 2 or all(history[name].equals(history[common]) for name in own):
            history = history.drop(columns=own)
    return history


def loss_columns(history: pd.DataFrame) -> list[str]:
    """One for each optimizer, if they have losses of their own."""
    return [name for name in history.columns if name.endswith("/loss")] or ["loss"]
