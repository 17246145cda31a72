"""A row of numbers per iteration, in bounded memory however long the run."""

import math
from array import array
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

COLUMNS = ("loss", "grad_norm", "skipped", "lr", "unclipped_grad_norm")
RECENT = 1000  # iterations that are all kept; as many again stand for those before


class _HistoryRow(NamedTuple):
    """One iteration's numbers, in the order of the history's columns."""

    iteration: int
    cells: "array[float]"  # it ends early if columns have been added since


class MetricsHistory:
    """Holds the rows of `watch.history`.

    Older iterations fall into spans that double in length. Each span keeps the one with the
    largest gradient, so a spike is never thinned away.
    """

    def __init__(self) -> None:
        self.columns = {name: place for place, name in enumerate(COLUMNS)}
        self._recent: deque[_HistoryRow] = deque()
        self._older: list[_HistoryRow] = []
        self._span = 1

    def put(self, iteration: int, numbers: Mapping[str, float]) -> None:
        """Add a row, or add to the latest."""
        if not self._recent or self._recent[-1].iteration != iteration:
            self._recent.append(_HistoryRow(iteration, array("d")))
        self._fill(self._recent[-1], numbers)
        if len(self._recent) > RECENT:
            self._age(self._recent.popleft())

    def amend(self, iteration: int, numbers: Mapping[str, float]) -> None:
        """Add numbers that have come late to a row, if that is still among the recent ones."""
        for row in reversed(self._recent):
            if row.iteration <= iteration:
                self._fill(row, numbers if row.iteration == iteration else {})
                return

    def retract(self, iteration: int) -> None:
        """Drop the rows from this one on."""
        while self._recent and self._recent[-1].iteration >= iteration:
            self._recent.pop()

    def table(self) -> tuple[list[int], np.ndarray[tuple[int, int], np.dtype[np.float64]]]:
        """The iterations that are kept, and a row of `columns` for each."""
        rows = [*self._older, *self._recent]
        cells = np.full((len(rows), len(self.columns)), np.nan)
        for line, row in zip(cells, rows, strict=True):
            line[: len(row.cells)] = row.cells
        return [row.iteration for row in rows], cells

    def _fill(self, row: _HistoryRow, numbers: Mapping[str, float]) -> None:
        cells, columns = row.cells, self.columns
        if not numbers.keys() <= columns.keys():
            for name in numbers:
                columns.setdefault(name, len(columns))
        cells.extend([math.nan] * (len(columns) - len(cells)))
        for name, number in numbers.items():
            cells[columns[name]] = number

    def _age(self, row: _HistoryRow) -> None:
        self._merge(row)
        if len(self._older) > RECENT:
            rows, self._older, self._span = self._older, [], self._span * 2
            for older in rows:
                self._merge(older)

    def _merge(self, row: _HistoryRow) -> None:
        older = self._older
        if older and older[-1].iteration // self._span == row.iteration // self._span:
            older[-1] = max(older[-1], row, key=_spike_size)
        else:
            older.append(row)


def _spike_size(row: _HistoryRow) -> float:
    size = row.cells[COLUMNS.index("unclipped_grad_norm")]
    size = row.cells[1] if math.isnan(size) else size
    return math.inf if math.isnan(size) else size
