"""The losses that a loop has looked at, and not differentiated.

A loop that meets a NaN loss with `continue`, `break`, `assert` or `sys.exit` shows a watch nothing
else of it.
"""

import math
from collections import deque

import torch

from tensorscope.torch_compat.internals import (
    autograd_number,
    next_autograd_number,
    no_torch_function,
)
from tensorscope.training.call_log import CallLog
from tensorscope.training.detectors.detector import Loop
from tensorscope.training.events import Backward
from tensorscope.training.measurements import HostTransfer, loss_of
from tensorscope.training.metrics import MAX_BAD_LOSSES

TESTS = frozenset({"isnan", "isinf", "isfinite"})


class TestedLosses:
    """Keeps the latest few since a backward pass, each as the pass that it would have had."""

    def __init__(self, loop: Loop, log: CallLog) -> None:
        self._loop, self._log = loop, log
        self._latest: deque[Backward] = deque(maxlen=MAX_BAD_LOSSES)
        self._node = self._passed = -1  # of the latest loss, and the first after a backward pass
        self._has_skipped = False

    def add(self, loss: object) -> None:
        with no_torch_function():
            if type(loss) is not torch.Tensor or loss.grad_fn is None or loss.numel() != 1:
                return
            if (node := autograd_number(loss.grad_fn)) < self._passed or node == self._node:
                return
            self._node, seeds = node, [(loss, None)]
            self._latest.append(backward := Backward(self._loop.here(), loss_of(seeds), (), (), ()))
        self._log.hold(backward, seeds)

    def before_backward(self) -> None:
        """The loop goes on, so it has skipped any bad ones."""
        if self._latest and not self._has_skipped:
            readings = [x.reading for x in self._latest]

            def note(transfer: HostTransfer) -> None:
                self._has_skipped |= not math.isfinite(sum(map(transfer.number, readings)))

            self._loop.readings.request(readings, note)
        self.clear()

    def clear(self) -> None:
        self._latest.clear()
        self._passed = next_autograd_number()

    def bad(self, has_raised: bool) -> list[Backward]:
        """Those that the loop has ended on. It may have skipped its last batch like any other."""
        transfer = self._loop.readings.fetch([x.reading for x in self._latest])
        losses = {x: transfer.number(x.reading) for x in self._latest}
        if not has_raised:  # the loop may only have logged a masked score
            losses = {x: loss for x, loss in losses.items() if loss != -math.inf}
        bad = [x for x, loss in losses.items() if not math.isfinite(loss)]
        is_routine = self._has_skipped and len(bad) < MAX_BAD_LOSSES
        return [] if is_routine and not has_raised else bad[-1:]
