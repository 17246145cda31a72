"""A row of numbers per iteration, in bounded memory however long the run."""

import math
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorscope.training.envelope import MISSING, Cells, Envelope

COLUMNS = ("loss", "grad_norm", "skipped", "lr", "unclipped_grad_norm")
RECENT = 1000  # iterations that are all kept; as many again stand for those before
_BATCH = 256  # rows that go into the envelope together
_MISSING_CELL = array("d", [MISSING])


class _HistoryRow(NamedTuple):
    """One iteration's numbers, in the order of the history's columns."""

    iteration: int
    cells: "array[float]"  # it ends early if columns have been added since


class MetricsHistory:
    """Holds the rows of `watch.history`.

    Older iterations fall into spans that double in length. Each span keeps the one with the
    largest gradient, so a spike is never thinned away. Pictures are drawn from the `envelope`,
    which has the extremes of every column.
    """

    def __init__(self) -> None:
        self.columns = {name: place for place, name in enumerate(COLUMNS)}
        self._recent: deque[_HistoryRow] = deque()
        self._older: list[_HistoryRow] = []
        self._span = 1
        self._envelope = Envelope()  # of the rows that can no longer change
        self._batch: list[_HistoryRow] = []  # those that are yet to go into it

    def put(self, iteration: int, numbers: Mapping[str, float]) -> None:
        """Add a row, or add to the latest."""
        if not self._recent or self._recent[-1].iteration != iteration:
            self._recent.append(_HistoryRow(iteration, array("d")))
        self._fill(self._recent[-1], numbers)
        if len(self._recent) > RECENT:
            self._batch.append(self._recent[0])
            self._age(self._recent.popleft())
        if len(self._batch) >= _BATCH:
            self._envelope = self._extended(self._envelope, self._batch)
            self._batch = []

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

    def table(self) -> tuple[list[int], Cells]:
        """The iterations that are kept, and a row of `columns` for each."""
        rows = [*self._older, *self._recent]
        return [row.iteration for row in rows], self._cells_of(rows)

    def envelope(self) -> Envelope:
        """Of every iteration so far, for work that does not grow with their number.

        Another thread may call it. A row is put in its next place before it leaves the last, and
        the places are read here in that order, so none is missed.
        """
        recent, batch, envelope = list(self._recent), list(self._batch), self._envelope
        return self._extended(envelope, batch + recent)

    def _extended(self, envelope: Envelope, rows: Sequence[_HistoryRow]) -> Envelope:
        new = {row.iteration: row for row in rows if row.iteration > envelope.last}
        iterations = sorted(new)
        return envelope.extended(iterations, self._cells_of([new[x] for x in iterations]))

    def _cells_of(self, rows: Sequence[_HistoryRow]) -> Cells:
        """Rows are copied, since one that lends its memory to NumPy cannot grow meanwhile."""
        copies = [row.cells.tobytes() for row in rows]
        width, blank = len(self.columns), _MISSING_CELL.tobytes()
        padding = blank * width
        joined = bytearray().join([x + padding[len(x) :] for x in copies])
        return np.frombuffer(joined).reshape(len(rows), width)

    def _fill(self, row: _HistoryRow, numbers: Mapping[str, float]) -> None:
        cells, columns = row.cells, self.columns
        if not numbers.keys() <= columns.keys():
            for name in numbers:
                columns.setdefault(name, len(columns))
        cells.extend(_MISSING_CELL * (len(columns) - len(cells)))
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
