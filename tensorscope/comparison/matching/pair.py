"""Two tensors, one from each side, that should be equal."""

from dataclasses import dataclass

import torch

from tensorscope.comparison.matching.layouts import Adapter, best_layout, overwrite
from tensorscope.comparison.metrics.distance import Distance, Tolerance, measure
from tensorscope.comparison.op_kinds import family
from tensorscope.comparison.outline import Activation, OutlineCall


@dataclass(frozen=True)
class Window:
    """The part of each tensor that the other has too, as without padding."""

    reference: tuple[slice | torch.Tensor, ...]
    candidate: tuple[slice | torch.Tensor, ...]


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
    window: Window | None = None
    layout_source: "Pair | None" = None  # both ops keep the shape of this pair, and so its layout

    @property
    def is_comparable(self) -> bool:
        """Whether it is known which element of one stands for which of the other."""
        return self.reference.shape == self.candidate.shape or bool(self.adapter or self.window)

    def measure(self, ours: torch.Tensor, theirs: torch.Tensor, tolerance: Tolerance) -> Distance:
        if self.window is not None:
            ours, theirs = ours[self.window.reference], theirs[self.window.candidate]
        return measure(ours, self.adapter(theirs) if self.adapter else theirs, tolerance)

    def overwrite(self, theirs: torch.Tensor, ours: torch.Tensor) -> bool:
        """Write the reference's values into the candidate's tensor. False if they have no place."""
        if self.window is None:
            return overwrite(theirs, ours, self.adapter)
        part = theirs[self.window.candidate].clone()
        is_written = overwrite(part, ours[self.window.reference], self.adapter)
        theirs[self.window.candidate] = part
        # Samples that share a table of positions may each want another value in one place.
        return is_written and bool(theirs[self.window.candidate].isclose(part, 0, 0, True).all())

    def find_layout(self, ours: torch.Tensor, theirs: torch.Tensor, tolerance: Tolerance) -> None:
        """Two authors' ops may lay a square tensor out differently. An exporter's never do."""
        if self.window is not None:
            return
        if self.is_guess and self.adapter is None and self.layout_source:
            self.adapter = self.layout_source.adapter
        if self.is_guess and self.adapter is None:
            activations = self.reference, self.candidate
            kinds = {x.producer and family(x.producer.name) for x in activations}
            any_shape = len(kinds) > 1 and not any(x.name for x in activations)
            self.adapter = best_layout(ours, theirs, tolerance, any_shape)
