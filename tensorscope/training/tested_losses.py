"""The losses that a loop has looked at since its last backward pass.

A loop that skips a NaN before `backward` shows a watch nothing else, even if it skips every batch.
"""

import math
from collections import deque

import torch

from tensorscope.torch_compat.internals import autograd_number, no_torch_function
from tensorscope.training.measurements import HostTransfer, Reading
from tensorscope.training.metrics import MAX_BAD_LOSSES

TESTS = frozenset({"isnan", "isinf", "isfinite"})


class TestedLosses:
    """Keeps the latest few, which are read only when the loop has ended."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, Reading]] = deque(maxlen=MAX_BAD_LOSSES)  # by autograd node

    def add(self, loss: object, number: float | None = None) -> None:
        """`number` is its value, if the loop has read that."""
        with no_torch_function():
            if type(loss) is torch.Tensor and loss.grad_fn is not None and loss.numel() == 1:
                node = autograd_number(loss.grad_fn)
                if not self._latest or self._latest[-1][0] != node:
                    self._latest.append((node, loss.detach() if number is None else number))

    def clear(self) -> None:
        self._latest.clear()

    def are_all_bad(self) -> bool:
        if len(readings := [x for _, x in self._latest]) < MAX_BAD_LOSSES:
            return False
        transfer = HostTransfer(readings)
        return not any(math.isfinite(transfer.number(x)) for x in readings)
