"""Measures each iteration's loss and gradients, and makes an `Incident` of a bad one."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from tensorscope.checks.gradients import NONFINITE_GRADIENT
from tensorscope.checks.numerics.wording import NONFINITE
from tensorscope.record.steps import NOWHERE, Statistics
from tensorscope.training.call_log import CallLog
from tensorscope.training.detectors.detector import Loop
from tensorscope.training.envelope import MISSING
from tensorscope.training.events import Backward, ShardedStep, Update
from tensorscope.training.incidents import Incident, bad_gradient_norm, bad_gradients, bad_loss
from tensorscope.training.loop_hooks import LoopHooks
from tensorscope.training.loop_mode import Scaling
from tensorscope.training.measurements import (
    HostTransfer,
    Reading,
    exact_norm,
    gradient_norms,
    norms_of,
)
from tensorscope.training.rows import RowWriter

FAILURE_CODES = (NONFINITE.code, NONFINITE_GRADIENT.code)
# A GradScaler cures an overflow by skipping and scaling down. These show that it cannot.
MAX_BAD_LOSSES = 3  # iterations in a row with a non-finite loss
MIN_SCALE = 2.0**-10


class LoopMetrics:
    """Fetches an iteration's numbers with one wait for the device, and checks them.

    Attributes:
        skipped: How many iterations have been skipped for a NaN or inf, by `skipped_by`.
        discarded: How many the loop has, by clearing their gradients.
        bad_losses: How many of the latest in a row had a loss that was not finite.
    """

    def __init__(self, loop: Loop, hooks: LoopHooks, log: CallLog) -> None:
        self.rows = RowWriter(loop.modules, loop.history)
        self.history = loop.history
        self.skipped = self.discarded = self.bad_losses = 0
        self._modules, self._hooks, self._log, self._readings = (
            loop.modules,
            hooks,
            log,
            loop.readings,
        )
        self._checked = loop.checked
        self._broken_expectations: set[object] = set()
        self._unclipped: dict[int, Reading] = {}
        self._norms: dict[int, float] = {}  # since the last backward pass
        self._returned: dict[int, Reading] = {}
        self.skipped_by = "the GradScaler"
        self._last_skipped, self._skips = -1, 0  # the latter in a row

    def before_clip(self, parameters: Iterable[torch.Tensor]) -> None:
        unread = [x for x in parameters if id(x) not in self._unclipped]
        self._unclipped |= gradient_norms(unread)
        self.gradients_change(set(map(id, unread)))

    def gradients_change(self, ids: set[int]) -> None:
        """Another optimizer's check may have measured these already."""
        is_all = ids >= self._norms.keys()
        self._norms = {} if is_all else {k: x for k, x in self._norms.items() if k not in ids}

    def after_backward(self) -> None:
        self._unclipped, self._norms, self._returned = {}, {}, {}

    def after_functional(self, inputs: Sequence[torch.Tensor], gradients: Sequence[Any]) -> None:
        """These gradients were returned, and may never be put in `.grad`."""
        self.after_backward()
        given = zip(map(id, inputs), gradients, strict=False)
        self._returned = norms_of({key: x for key, x in given if x is not None})

    def check_update(self, update: Update, scaling: Scaling | ShardedStep | None) -> list[Incident]:
        """Check the gradients that an update is about to use, and write the iteration's row."""
        if isinstance(scaling, ShardedStep):
            return self._check_sharded(update, scaling)
        if not (update.shares or update.unchecked):
            self._norms = {}
        # Another optimizer's gradients are checked now, while the weights allow a replay. Under a
        # scaler they would still be scaled.
        checked = {id(x): x for x in update.parameters}
        for backward in () if scaling else update.unchecked:
            checked |= {id(x): x for x in backward.leaves if id(x) in backward.parameter_ids}
        unread = {key: x for key, x in checked.items() if key not in self._norms}
        points, incidents, unclipped = self._read_update(update, unread.values(), scaling)
        norms = update.norms = self._norms
        bad = []
        if not math.isfinite(sum(norms.values())):
            for key, parameter in () if scaling else unread.items():
                if norms.get(key) == math.inf and parameter.grad is not None:
                    norms[key] = exact_norm(parameter.grad)
            bad = [x for key, x in unread.items() if not math.isfinite(norms.get(key, 0))]
        self._checked.update(FAILURE_CODES if norms else ())
        update.skipped = bool(scaling and (bad or scaling.skips))
        if not update.repeats:
            self._modules.note_gradients(norms)
            self.rows.write_update(update, unclipped, points)
        if update.skipped and self._last_skipped != update.iteration:
            self.skipped, self._last_skipped = self.skipped + 1, update.iteration
        # A loop that clears a bad batch's gradients, and steps all the same, has skipped it.
        passes = [x for x in update.unchecked if x.cleared_at is None or bad]
        self._count_losses(update.unchecked)
        if scaling is None or (bad and self._skipping_has_failed(scaling.scaler)):
            incidents += self._failure(update.iteration, passes, bad, points, scaling is not None)
        return incidents

    def check_remaining(self, iteration: int, passes: Sequence[Backward]) -> list[Incident]:
        """Check the losses that no update has followed."""
        _, points, incidents = self._read(iteration, passes, ())
        if passes:
            self._checked.add(NONFINITE.code)
            self.rows.write_losses(iteration, [x.loss for x in passes], points)
        # A loop that has skipped such batches before has had no chance to clear its last one.
        if not (any(x.is_scaled for x in passes) or self.discarded):
            incidents += self._failure(iteration, passes, [], points, scaled=False)
        return incidents

    def check_abandoned(self, iteration: int, passes: Sequence[Backward]) -> Incident | None:
        """Check the losses and gradients of an iteration that the loop has left unfinished."""
        leaves = {id(x): x for one in passes if not one.is_scaled for x in one.leaves}
        norms = gradient_norms(leaves.values())
        transfer, points, _ = self._read(iteration, passes, norms.values())
        bad = [leaves[key] for key, x in norms.items() if not math.isfinite(transfer.number(x))]
        found = self._failure(iteration, passes, bad, points, scaled=False)
        return replace(found[0], is_abandoned=True) if found else None

    def discard(self, iteration: int, passes: Sequence[Backward]) -> None:
        """Write the row of an iteration that the loop has skipped by itself."""

        def write(transfer: HostTransfer) -> None:
            for backward in passes:
                backward.loss = transfer.number(backward.reading)
            self._count_losses(passes)
            self.history.amend(iteration, {"loss": sum(x.loss for x in passes)})

        self.discarded += 1
        self.history.put(iteration, {"skipped": True})
        self._readings.request([x.reading for x in passes], write)

    def _check_sharded(self, update: Update, step: ShardedStep) -> list[Incident]:
        number, passes = update.iteration, update.unchecked
        rates = list(map(_rate_of, step.groups))
        transfer, points, incidents = self._read(number, passes, [step.norm, *rates])
        update.rates, update.skipped = list(map(transfer.number, rates)), step.skipped
        norm = math.nan if step.skipped else MISSING
        if step.norm is not None and not step.skipped:
            norm = transfer.number(step.norm)
        norm = math.inf if norm < 0 else norm  # its mark for one that is not finite
        self.rows.write_update(update, {}, points)
        applied = min(norm, step.limit or math.inf)
        self.history.amend(number, {"grad_norm": applied, "unclipped_grad_norm": norm})
        self._count_losses(passes)
        self._skips = self._skips + 1 if step.skipped else 0
        self._checked.update([NONFINITE.code] if step.norm is None else FAILURE_CODES)
        self.skipped, self.skipped_by = self.skipped + step.skipped, "DeepSpeed"
        is_beyond_scaling = self._skips >= MAX_BAD_LOSSES and step.scale <= 1
        if step.skipped and self.bad_losses < MAX_BAD_LOSSES and not is_beyond_scaling:
            return incidents
        failure = self._failure(number, passes, [], points, scaled=False)
        if not failure and (step.skipped or not (step.norm is None or math.isfinite(norm))):
            text, found = bad_gradient_norm(passes[-1].site if passes else NOWHERE)
            incident = self._incident(number, "gradient", passes, passes, text)
            failure = [replace(incident, finding=found)]
        tried = f" DeepSpeed has skipped {self._skips:,} steps in a row." * step.skipped
        return incidents + [replace(x, text=x.text + tried) for x in failure]

    def _read_update(
        self, update: Update, parameters: Iterable[torch.Tensor], scaling: Scaling | None
    ) -> tuple[dict[str, Statistics], list[Incident], dict[int, float]]:
        optimizer, norms = update.optimizer, gradient_norms(parameters)
        if optimizer is None:
            norms |= self._returned
        rates = [_rate_of(x) for x in optimizer.param_groups] if optimizer else []
        scale = scaling.scale if scaling else None
        # A fused optimizer is handed the scale, and divides by it itself.
        fused = getattr(optimizer, "grad_scale", None) if scaling else None
        wanted = [*norms.values(), *self._unclipped.values(), *rates, scale, fused]
        transfer, points, incidents = self._read(update.iteration, update.unchecked, wanted)
        divisor = 1.0 if fused is None else transfer.number(fused)
        for key, reading in norms.items():
            self._norms[key] = transfer.number(reading) / divisor if divisor else math.nan
        update.rates = list(map(transfer.number, rates))
        update.scale = 1.0 if scale is None else transfer.number(scale)
        unscale = 1 / update.scale if update.scale else math.nan
        unclipped = {key: transfer.number(x) * unscale for key, x in self._unclipped.items()}
        return points, incidents, unclipped

    def _read(
        self, iteration: int, passes: Sequence[Backward], wanted: Iterable[object]
    ) -> tuple[HostTransfer, dict[str, Statistics], list[Incident]]:
        losses = [x.reading for x in passes]
        transfer = self._readings.fetch([*wanted, *losses, *self._hooks.readings()])
        for backward in passes:
            backward.loss = transfer.number(backward.reading)
        points, broken = self._hooks.take(transfer)
        incidents = [
            self._incident(iteration, "expectation", passes, passes, text)
            for key, text in broken.items()
            if key not in self._broken_expectations
        ]
        self._broken_expectations.update(broken)
        return transfer, points, incidents

    def _count_losses(self, passes: Sequence[Backward]) -> None:
        if passes:
            is_finite = all(math.isfinite(x.loss) for x in passes)
            self.bad_losses = 0 if is_finite else self.bad_losses + 1

    def _skipping_has_failed(self, scaler: GradScaler) -> bool:
        return self.bad_losses >= MAX_BAD_LOSSES or scaler.get_scale() < MIN_SCALE

    def _failure(
        self,
        iteration: int,
        passes: Sequence[Backward],
        bad: Sequence[torch.Tensor],
        points: Mapping[str, Statistics],
        scaled: bool,
    ) -> list[Incident]:
        if first := next((x for x in passes if not math.isfinite(x.loss)), None):
            point = next((name for name, stats in points.items() if stats.nan), "")
            text, found = bad_loss(first.loss, first.site, point)
            kind, suspects = "loss", [first]
        elif bad:
            names = self._modules.parameter_names()
            known = [names.get(id(x), f"a tensor of shape {tuple(x.shape)}") for x in bad]
            text, found = bad_gradients(known, passes[-1].site if passes else NOWHERE)
            kind, suspects = "gradient", list(passes)
        else:
            return []
        text += " Skipping steps and lowering the scale has not cured it." * scaled
        return [replace(self._incident(iteration, kind, passes, suspects, text), finding=found)]

    def _incident(
        self,
        iteration: int,
        kind: str,
        passes: Sequence[Backward],
        suspects: Sequence[Backward],
        text: str,
    ) -> Incident:
        count, places = len(passes), {x: n for n, x in enumerate(passes, 1)}
        labels = [f"backward pass {places[x]} of {count}" for x in suspects] if count > 1 else []
        entries = [self._log.suspect(x) for x in suspects]
        return Incident(iteration, kind, entries, text, labels=labels)


def _rate_of(group: Mapping[str, object]) -> Reading:
    rate = group.get("lr")
    if isinstance(rate, torch.Tensor):
        return rate.detach().clone()
    return float(rate) if isinstance(rate, numbers.Real) else math.nan
