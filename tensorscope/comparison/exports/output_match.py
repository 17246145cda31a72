"""Tells from their outputs alone whether a model and its export agree on an input."""

import math
from collections.abc import Mapping

import torch

from tensorscope.comparison.metrics.distance import Tolerance, measure
from tensorscope.comparison.result import Result

_EXACT = 1e-3  # a tolerance up to this leaves no room for rounding that depends on the input
_MARGIN = 4  # times the error on the given inputs

Outputs = Mapping[str, torch.Tensor]


class OutputMatch:
    """Judges as the comparison on the given inputs did, and allows for the error that they had.

    Attributes:
        is_exact: Both sides compute in float32 or better.
    """

    def __init__(self, result: Result, atol: float | None) -> None:
        rtol = max((x.rtol for x in result.rows if not math.isnan(x.rtol)), default=0.0)
        usual = [x.rel_error for x in result.outputs if math.isfinite(x.rel_error)]
        error = max(usual, default=0.0) if result.first is None else 0.0
        self._tolerance, self._least = Tolerance(rtol, atol), max(rtol, _MARGIN * error)
        self.is_exact = self._least <= _EXACT
        self._links: dict[str, str] = {}
        self._surplus = 0  # how many more outputs the source has

    def link(self, ours: Outputs, theirs: Outputs) -> bool:
        """Learn which outputs are the same from two that agree. False if none is."""
        self._links = {
            x: y
            for x, y in self._nearest(ours, theirs).items()
            if self._is_near(ours[x], theirs[y])
        }
        self._surplus = len(ours) - len(theirs)
        return bool(self._links)

    def agree(self, ours: Outputs, theirs: Outputs) -> bool:
        if self._links and len(ours) - len(theirs) != self._surplus:
            return False
        links = self._links or self._nearest(ours, theirs)
        if not self._links and len(links) < min(len(ours), len(theirs)):
            return False
        pairs = [(ours.get(x), theirs.get(y)) for x, y in links.items()]
        both = [(x, y) for x, y in pairs if x is not None or y is not None]
        return bool(both) and all(
            x is not None and y is not None and self._is_near(x, y) for x, y in both
        )

    def _nearest(self, ours: Outputs, theirs: Outputs) -> dict[str, str]:
        """In order where that agrees, so that a long cache needs no search."""
        links: dict[str, str] = {}
        for label, own in ours.items():
            free = [
                x for x, y in theirs.items() if y.shape == own.shape and x not in links.values()
            ]
            if free:
                links[label] = next((x for x in free if self._is_near(own, theirs[x])), free[0])
        return links

    def _is_near(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        distance = measure(ours, theirs, self._tolerance)
        return not distance.fails or (
            ours.is_floating_point() and distance.rel_error <= self._least
        )
