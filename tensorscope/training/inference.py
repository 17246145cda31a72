"""Looks for a NaN or inf in what a module returns without gradients, which no loss would show."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tensorscope.checks.located import finding
from tensorscope.checks.numerics.wording import NONFINITE
from tensorscope.record.notation import nonfinite_text
from tensorscope.torch_compat.internals import is_wrapper_tensor, no_torch_function, unobserved
from tensorscope.torch_compat.nesting import first_tensor
from tensorscope.tracing.statistics import statistics
from tensorscope.training.call_log import CallLog
from tensorscope.training.detectors.detector import Loop
from tensorscope.training.events import Call
from tensorscope.training.incidents import Incident
from tensorscope.training.measurements import is_at_hand


class InferenceCheck:
    """Has the first such call at each line replayed, which tells a fault from a mask.

    On an accelerator it checks the audited calls only, since each check is a wait.
    """

    def __init__(self, loop: Loop, log: CallLog, report: Callable[[Incident], None]) -> None:
        self._loop, self._log, self._report = loop, log, report
        self._seen: set[object] = set()

    def check(self, call: Call, output: Any) -> None:
        with no_torch_function(), unobserved():
            tensor = first_tensor(output) if self._log.is_on else None
            if tensor is None or not _is_plain(tensor):
                return
            if not (is_at_hand(tensor) or self._loop.audit):
                return
            self._loop.checked.add(NONFINITE.code)
            try:
                if math.isfinite(tensor.detach().sum(dtype=torch.float32)):
                    return
            except RuntimeError:  # under vmap, or in a dtype that has no sum
                return
            stats = statistics(tensor)
        if stats is None or stats.finite or (key := (call.site, stats.nan > 0)) in self._seen:
            return
        self._seen.add(key)
        name = self._loop.modules.names.of(call.module).path or type(call.module).__name__
        text = f"`{name}` returned {nonfinite_text(stats)} without gradients."
        found = replace(finding(NONFINITE(text)), site=call.site) if stats.nan else None
        suspects = self._log.after_the_fact(call, tensor)
        self._report(Incident(self._loop.iterations.number, "inference", suspects, text, found))


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and tensor.is_floating_point() and not is_wrapper_tensor(tensor)
