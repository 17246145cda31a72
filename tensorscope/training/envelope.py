"""A whole run's numbers in a few hundred spans of iterations, each with its extremes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

Cells = npt.NDArray[np.float64]

MAX_SPANS = 200
# For what was not measured: a NaN with a payload that no arithmetic gives, since a NaN that was
# measured has to stand out.
_MISSING_BITS = 0x7FF8_0000_0000_0001
MISSING: float = struct.unpack("=d", struct.pack("=q", _MISSING_BITS))[0]
FINITE, INF, NAN = 0, 1, 2


def _no_cells() -> Cells:
    return np.empty((0, 0))


@dataclass(frozen=True)
class Envelope:
    """The extremes and the sums of a history's columns, by span of iterations.

    Each array has a row for each span that has had an iteration, and the history's columns.

    Attributes:
        span: The iterations in each. It doubles whenever there would be more than `MAX_SPANS`.
        last: The latest iteration.
        starts: The first iteration of each span.
        low: The smallest finite value, or NaN if there is none.
        high: The largest.
        total: The sum of the finite values.
        count: How many those are.
        worst: `NAN` if a value was one, else `INF` if a value was, else `FINITE`.
        latest: For each column, the value that was measured last.
    """

    span: int = 1
    last: int = -1
    starts: npt.NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    low: Cells = field(default_factory=_no_cells)
    high: Cells = field(default_factory=_no_cells)
    total: Cells = field(default_factory=_no_cells)
    count: Cells = field(default_factory=_no_cells)
    worst: Cells = field(default_factory=_no_cells)
    latest: Cells = field(default_factory=lambda: np.empty(0))

    def extended(self, iterations: Sequence[int], cells: Cells) -> "Envelope":
        """With these later iterations, which may have further columns."""
        if not iterations:
            return self
        span, width = self.span, cells.shape[1]
        while iterations[-1] // span >= MAX_SPANS:
            span *= 2
        starts = np.concatenate([self.starts, iterations]) // span * span
        edges = np.flatnonzero(np.diff(starts, prepend=-1))

        def merged(how: np.ufunc, old: Cells, new: npt.ArrayLike, neutral: float) -> Cells:
            rows = np.full((len(starts), width), neutral)
            rows[: len(old), : old.shape[1]], rows[len(old) :] = old, new
            return how.reduceat(rows, edges)

        is_finite, is_measured = np.isfinite(cells), cells.view(np.int64) != _MISSING_BITS
        finite = np.where(is_finite, cells, np.nan)
        kinds = np.where(is_measured & ~is_finite, np.where(np.isnan(cells), NAN, INF), FINITE)
        latest = cells[-1 - is_measured[::-1].argmax(0), np.arange(width)]
        unchanged = np.flatnonzero(~is_measured.any(0)[: len(self.latest)])
        latest[unchanged] = self.latest[unchanged]
        with np.errstate(over="ignore", invalid="ignore"):
            total = merged(np.add, self.total, np.where(is_finite, cells, 0), 0.0)
        return Envelope(
            span,
            iterations[-1],
            starts[edges],
            merged(np.fmin, self.low, finite, np.nan),
            merged(np.fmax, self.high, finite, np.nan),
            total,
            merged(np.add, self.count, is_finite, 0.0),
            merged(np.maximum, self.worst, kinds, float(FINITE)),
            latest,
        )
