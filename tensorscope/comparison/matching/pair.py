"""Two tensors, one from each side, that should be equal."""

from dataclasses import dataclass

import torch

from tensorscope.comparison.matching.layouts import Adapter, best_layout
from tensorscope.comparison.metrics.distance import Gap, Tolerance, measure
from tensorscope.comparison.op_kinds import family
from tensorscope.comparison.outline import Call, Point


@dataclass(eq=False)
class Pair:
    reference: Point
    candidate: Point
    call: Call  # of the reference: where a difference that starts here was made
    is_guess: bool = True  # values may yet show that the two were never meant to be equal
    is_boundary: bool = False  # a module takes or returns it
    is_output: bool = False  # of the whole model
    in_same_code: bool = False
    adapter: Adapter | None = None
    follows: "Pair | None" = None  # both ops keep the shape of this pair, and so its layout

    def measure(self, ours: torch.Tensor, theirs: torch.Tensor, tolerance: Tolerance) -> Gap:
        return measure(ours, self.adapter(theirs) if self.adapter else theirs, tolerance)

    def find_layout(self, ours: torch.Tensor, theirs: torch.Tensor, tolerance: Tolerance) -> None:
        """Two authors' ops may lay a square tensor out differently. An exporter's never do."""
        if self.is_guess and self.adapter is None and self.follows:
            self.adapter = self.follows.adapter
        if self.is_guess and self.adapter is None:
            points = self.reference, self.candidate
            kinds = {x.maker and family(x.maker.name) for x in points}
            any_shape = len(kinds) > 1 and not any(x.name for x in points)
            self.adapter = best_layout(ours, theirs, tolerance, any_shape)
