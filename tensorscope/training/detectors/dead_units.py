"""The share of each ReLU layer's units that are 0 for a whole batch.

No share is a fault by itself, so this is a column of the history and never a finding.
"""

import statistics
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from tensorscope.record.steps import Step
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.detectors.detector import Detector
from tensorscope.training.events import Audit
from tensorscope.training.measurements import HostTransfer

_RELUS = ("relu", "relu_", "relu6")


class _ShareMeter(Observer):
    def __init__(self) -> None:
        self.shares: dict[str, list[torch.Tensor]] = {}

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if step.op not in _RELUS or step.call is None or type(result) is not torch.Tensor:
            return result
        maker = tracer.record.producer(step.operands[0])
        # A function has no name of its own, and the units are those of the layer before it.
        name = step.module if step.call.builtin or maker is None else maker.module
        has_channels = maker is not None and maker.op.startswith(("conv", "batch_norm"))
        with no_torch_function(), unobserved(), suppress(RuntimeError):  # as under vmap
            if result.requires_grad and result.ndim > 1 and result.numel() and not result.is_meta:
                axis = 1 if has_channels or result.ndim > 3 else result.ndim - 1
                largest = result.detach().amax([n for n in range(result.ndim) if n != axis])
                largest.data_ptr()  # which raises for a tensor that cannot leave its transform
                self.shares.setdefault(name or step.op, []).append((largest == 0).float().mean())
        return result


class DeadUnits(Detector):
    """Measures in the audited iterations."""

    def observers(self, audit: Audit) -> Iterable[Observer]:
        self._meter = _ShareMeter()
        return [self._meter]

    def audited(self, audit: Audit) -> None:
        shares, iteration = self._meter.shares, audit.update and audit.update.iteration

        def write(transfer: HostTransfer) -> None:
            row = {
                f"{name}/dead_share": statistics.fmean(map(transfer.number, own))
                for name, own in shares.items()
            }
            self.loop.history.amend(iteration or 0, row)

        if shares and audit.update is not None:
            self.loop.when_read([x for own in shares.values() for x in own], write)
