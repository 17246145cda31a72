"""The one number that a bisection brings down."""

import math
from collections.abc import Collection, Mapping

import torch

from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.metrics.distance import Tolerance, measure
from tensorscope.comparison.outline import Crash
from tensorscope.errors import UsageError
from tensorscope.record.exceptions import add_note
from tensorscope.record.notation import listed, shape_text

Outputs = Mapping[str, torch.Tensor]


class OutputError:
    """The largest `rel_error` among the outputs that both sides have.

    Attributes:
        notes: On the outputs that do not count.
    """

    def __init__(self, reference: Outputs, candidate: Collection[str]) -> None:
        """`candidate` has that side's labels. If none is the reference's too, they go in order."""
        names = {x: x for x in reference if x in candidate}
        names = names or dict(zip(reference, candidate, strict=False))
        if not names:
            raise UsageError("Both models have to return a tensor, whose error can be measured.")
        self._expected = {theirs: reference[ours] for ours, theirs in names.items()}
        alone = [*(x for x in reference if x not in names)]
        alone += [x for x in candidate if x not in self._expected]
        unpaired = listed((f"`output{x}`" for x in alone), most=4)
        self.notes = [f"The error leaves out what only one side has: {unpaired}."] if alone else []

    def require_shapes(self, outputs: Outputs) -> None:
        """An error that no part can explain is for `compare` to look into."""
        for label, ours in self._expected.items():
            if label in outputs and ours.shape != (shape := outputs[label].shape):
                raise UsageError(
                    f"`output{label}` has the shape {shape_text(ours.shape)} in the reference and "
                    f"{shape_text(shape)} in the candidate. `ts.compare` finds where they diverge."
                )

    def of(self, *outcomes: UntracedOutputs | Crash) -> float:
        """The worst. Infinite for a crash, and for a NaN or inf that the reference has not."""
        return max(map(self._of_one, outcomes))

    def _of_one(self, outcome: UntracedOutputs | Crash) -> float:
        if isinstance(outcome, Crash) or not self._expected.keys() <= outcome.tensors.keys():
            return math.inf
        pairs = ((x, outcome.tensors[label]) for label, x in self._expected.items())
        return max(measure(*pair, Tolerance(0.0)).rel_error for pair in pairs)


def returned(outcome: UntracedOutputs | Crash, side: str) -> Outputs:
    """Raises the side's own exception if it crashed."""
    if isinstance(outcome, Crash):
        add_note(outcome.error, f"The {side} of the bisection raised this.")
        raise outcome.error
    return outcome.tensors
