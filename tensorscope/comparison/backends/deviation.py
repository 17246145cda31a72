"""What a compiler did to one op's result.

Tensors inside a compiled graph cannot be overwritten, which a comparison needs. So the source runs
eagerly, and each op's result is moved by its deviation. Left alone, such a run has the compiled
values. Given the reference's inputs, an op still shows the error that the compiler adds there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tensorscope.comparison.metrics.distance import on_cpu
from tensorscope.comparison.outline import Operation


@dataclass(frozen=True)
class Deviation:
    """An op's `compiled` result, and its `eager` one from the same inputs.

    Attributes:
        is_rounding: The two are within the default tolerance.
        fused: The ops before it whose results could not be shown without undoing the fault.
        is_other_code: The graph has other ops here than the eager run.
    """

    eager: torch.Tensor
    compiled: torch.Tensor
    rel_error: float
    is_rounding: bool
    fused: Sequence[Operation]
    is_other_code: bool

    def apply(self, tensor: torch.Tensor) -> None:
        """Write to the op's result in an eager run."""
        given, eager, compiled = on_cpu(tensor), self.eager, self.compiled
        moved = given  # the rounding of other inputs says nothing of these
        if not self.is_rounding:
            moved = compiled
            if given.is_floating_point() or given.is_complex():
                moved = (given + (compiled - eager)).where(eager.isfinite(), compiled)
            moved = given.where(same_elements(eager, compiled), moved)
        tensor.copy_(compiled.where(same_elements(given, eager), moved))


def same_elements(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())
