"""A watch's numbers, thinned for drawing. Their size does not grow with the run."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from tensorscope.record.notation import number_text
from tensorscope.training.envelope import FINITE, INF, NAN, Cells
from tensorscope.training.history import MetricsHistory
from tensorscope.training.rows import OWN_NORM

_MAX_SERIES = 4  # in one chart
_MAX_ROWS, _MAX_COLUMNS = 64, 100  # of a map
_MAX_NAME = 80
_KINDS: dict[float, Literal["NaN", "inf"]] = {NAN: "NaN", INF: "inf"}


class CurvePoint(NamedTuple):
    """The finite values of the span of iterations that begins at `start`."""

    start: int
    low: float
    mean: float
    high: float


class CurveSeries(TypedDict):
    """One line of a chart. `nonfinite` has the start of each span that had such a value."""

    name: str
    latest: str
    points: list[CurvePoint]
    nonfinite: list[tuple[int, Literal["NaN", "inf"]]]


class CurveChart(TypedDict):
    """One quantity against the iterations."""

    title: str
    isLog: bool
    series: list[CurveSeries]


class LayerMap(TypedDict):
    """Layers against spans of iterations. A cell has the largest value that it covers, as 100
    times its power of ten, or null if none was measured. `limits` are the ends of the colours."""

    title: str
    span: int
    starts: list[int]
    layers: list[str]
    cells: list[list[int | Literal["0", "NaN", "inf"] | None]]
    limits: tuple[int, int]


class WatchCurves(TypedDict):
    """All that is drawn of a watch. Each point stands for `span` iterations."""

    span: int
    last: int
    charts: list[CurveChart]
    maps: list[LayerMap]


def curves_of(history: MetricsHistory) -> WatchCurves:
    drawn = _Columns(history)
    maps = [drawn.map("update ratio", "update_ratio"), drawn.map("gradient norm", "grad_norm")]
    return {
        "span": drawn.envelope.span,
        "last": drawn.envelope.last,
        "charts": [x for x in drawn.charts() if x["series"]],
        "maps": [x for x in maps if x is not None],
    }


class _Columns:
    """An envelope's columns by their names."""

    def __init__(self, history: MetricsHistory) -> None:
        self.envelope = envelope = history.envelope()
        is_measured = (envelope.count + envelope.worst).sum(0) > 0
        names = zip(list(history.columns), is_measured, strict=False)
        self._places = {name: place for place, (name, has_any) in enumerate(names) if has_any}

    def charts(self) -> list[CurveChart]:
        losses, rates = self._by_optimizer("loss"), self._by_optimizer("lr")
        norms = {"": "grad_norm"}
        if "" not in losses:
            norms = {name: f"{name}/{OWN_NORM}" for name in losses}
        elif self._differ("unclipped_grad_norm", "grad_norm"):
            norms = {"clipped": "grad_norm", "before": "unclipped_grad_norm"}
        return [
            self._chart("loss", losses),
            self._chart("gradient norm", norms),
            self._chart("learning rate", rates, can_be_log=False),
        ]

    def map(self, title: str, statistic: str) -> LayerMap | None:
        if not (layers := self._ending_in(statistic)):
            return None
        envelope, names = self.envelope, list(layers)
        span = envelope.span * math.ceil((envelope.last // envelope.span + 1) / _MAX_COLUMNS)
        starts = envelope.starts // span * span
        across = np.flatnonzero(np.diff(starts, prepend=-1))
        height = math.ceil(len(names) / _MAX_ROWS)
        down = np.arange(0, len(names), height)

        def largest(cells: Cells, ending: str) -> Cells:
            places = [self._places.get(f"{x}/{ending}", self._places[layers[x]]) for x in names]
            return np.fmax.reduceat(np.fmax.reduceat(cells[:, places], across), down, axis=1).T

        high, worst = largest(envelope.high, statistic), largest(envelope.worst, statistic)
        if statistic == "update_ratio":
            worst[worst == INF] = FINITE  # as it is for any step away from weights of zero
            # Only some updates are measured. Each stands until the next, while the layer trains.
            latest = np.maximum.accumulate(~np.isnan(high) * np.arange(len(across)), axis=1)
            trains = largest(envelope.count, "grad_norm") > 0
            high = np.where(trains, np.take_along_axis(high, latest, axis=1), high)
        powers = np.round(100 * np.log10(np.where(high > 0, high, 1))).astype(int)
        cells = powers.astype(object)
        cells[high == 0], cells[np.isnan(high)] = "0", None
        for kind, text in _KINDS.items():
            cells[worst == kind] = text
        # One iteration that blows up would otherwise leave all the others a single colour.
        least, most = np.percentile(powers[high > 0], [2, 98]) if (high > 0).any() else (0, 0)
        margin = max(100 - (most - least), 0) / 2  # nor should noise fill the whole scale
        return {
            "title": title,
            "span": span,
            "starts": starts[across].tolist(),
            "layers": [_label(names[x : x + height]) for x in down],
            "cells": cells.tolist(),
            "limits": (math.floor(least - margin), math.ceil(most + margin)),
        }

    def _ending_in(self, statistic: str) -> dict[str, str]:
        end = f"/{statistic}"
        return {x.removesuffix(end): x for x in self._places if x.endswith(end)}

    def _by_optimizer(self, common: str) -> dict[str, str]:
        """A column for each optimizer if they differ, and else the common one."""
        own = self._ending_in(common)
        first = next(iter(own.values()), common)
        return own if any(self._differ(x, first) for x in own.values()) else {"": common}

    def _differ(self, one: str, other: str) -> bool:
        if not (one in self._places and other in self._places):
            return False
        ours, theirs = (self.envelope.total[:, self._places[x]] for x in (one, other))
        return not np.allclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True)

    def _chart(self, title: str, columns: dict[str, str], can_be_log: bool = True) -> CurveChart:
        known = [(name, self._places[x]) for name, x in columns.items() if x in self._places]
        if len(known) > _MAX_SERIES:
            title = f"{title}, the last {_MAX_SERIES} of {len(known):,} optimizers"
        series = [self._series(name, place) for name, place in known[-_MAX_SERIES:]]
        points = [point for x in series for point in x["points"]]
        is_wide = bool(points) and 0 < 100 * min(x.low for x in points) < max(
            x.high for x in points
        )
        return {"title": title, "isLog": can_be_log and is_wide, "series": series}

    def _series(self, name: str, place: int) -> CurveSeries:
        envelope = self.envelope
        has_any, worst = envelope.count[:, place] > 0, envelope.worst[:, place]
        low, high, total, count = (
            x[has_any, place] for x in (envelope.low, envelope.high, envelope.total, envelope.count)
        )
        mean = np.nan_to_num(total / count).clip(low, high)  # a sum can overflow
        columns = ([float(f"{x:.5g}") for x in values.tolist()] for values in (low, mean, high))
        starts = envelope.starts
        return {
            "name": _label([name]),
            "latest": number_text(float(envelope.latest[place])),
            "points": list(map(CurvePoint, starts[has_any].tolist(), *columns)),
            "nonfinite": [(int(starts[x]), _KINDS[worst[x]]) for x in np.flatnonzero(worst)],
        }


def _label(names: Sequence[str]) -> str:
    """Of a layer, or of several that follow each other. A path's end tells it from the others."""
    ends = dict.fromkeys([names[0], names[-1]])
    return " to ".join(x if len(x) <= _MAX_NAME else f"…{x[-_MAX_NAME:]}" for x in ends)
