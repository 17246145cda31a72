"""Two tensors, one from each side, that should be equal."""

from dataclasses import dataclass

import torch

from tensorscope.comparison.matching.layouts import Adapter, best_layout
from tensorscope.comparison.metrics.distance import Distance, Tolerance, measure
from tensorscope.comparison.op_kinds import family
from tensorscope.comparison.outline import Activation, OutlineCall


@dataclass(eq=False)
class Pair:
    """A tensor of the reference, and the one that stands for it in the candidate."""

    reference: Activation
    candidate: Activation
    call: OutlineCall  # of the reference: where a difference that starts here was made
    is_guess: bool = True  # values may yet show that the two were never meant to be equal
    is_boundary: bool = False  # a module takes or returns it
    is_output: bool = False  # of the whole model
    in_same_code: bool = False
    adapter: Adapter | None = None
    layout_source: "Pair | None" = None  # both ops keep the shape of this pair, and so its layout

    def measure(self, ours: torch.Tensor, theirs: torch.Tensor, tolerance: Tolerance) -> Distance:
        return measure(ours, self.adapter(theirs) if self.adapter else theirs, tolerance)

    def find_layout(self, ours: torch.Tensor, theirs: torch.Tensor, tolerance: Tolerance) -> None:
        """Two authors' ops may lay a square tensor out differently. An exporter's never do."""
        if self.is_guess and self.adapter is None and self.layout_source:
            self.adapter = self.layout_source.adapter
        if self.is_guess and self.adapter is None:
            activations = self.reference, self.candidate
            kinds = {x.producer and family(x.producer.name) for x in activations}
            any_shape = len(kinds) > 1 and not any(x.name for x in activations)
            self.adapter = best_layout(ours, theirs, tolerance, any_shape)
