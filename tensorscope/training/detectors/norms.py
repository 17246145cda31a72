"""Finds running statistics that never move, or that do not fit the data of a validation."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent.norm_statistics import (
    FAR,
    NORM_STATISTICS,
    SLOW,
    NormReader,
    NormReading,
    mismatch_finding,
    norm_findings,
)
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted, listed, number_text
from tensorscope.tracing.observer import Observer
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.single_calls import from_audit
from tensorscope.training.events import Audit

_SETTLED = 3.0  # statistics within this many deviations of the training data have caught up
_MIN_UPDATES = 20  # before which any statistics may lag
_MIN_SAMPLES = 4  # fewer may be an example, to check a shape
_MOMENTUM = "In torch, `momentum` is the weight of the new batch. The default is 0.1."


class Norms(Detector):
    """A norm that the loop trains is held against its own training data. Any other is checked as
    in a trace."""

    checks = (NORM_STATISTICS,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._reader = NormReader(updates=True)
        self._trained: dict[str, NormReading] = {}  # the latest update of each, by its module
        self._stuck: set[str] = set()
        self._untracked: set[str] = set()  # they were given no running statistics to update
        self._differentiated: set[str] = set()  # in eval mode, so training has what eval has

    def observers(self, audit: Audit) -> Iterable[Observer]:
        self._reader = NormReader(updates=True)
        return [self._reader]

    def audited(self, audit: Audit) -> None:
        readings, self._reader.readings = self._reader.readings, []
        for step in (x for x in audit.record.steps if x.op == "batch_norm"):
            if step.kwargs.get("training") and step.argument(1, "running_mean") is None:
                self._untracked.add(step.module)
            elif step.first_node < step.stop_node and audit.passes:
                self._differentiated.add(step.module)
        if not readings:
            return
        self.loop.checked.add(NORM_STATISTICS.code)
        if updates := {x.step.module: x for x in readings if x.momentum is not None}:
            self._trained |= updates
            self._check_movement(list(updates.values()), audit)
        uses = [x for x in readings if x.momentum is None]
        untrained = [x for x in uses if x.step.module not in self._trained]
        for found in norm_findings(untrained, audit.record):
            self.loop.findings.add(from_audit(found, audit), found.module)
        for reading in (x for x in uses if x.step.module in self._trained and not x.is_initial):
            self._check_validation(reading, self._trained[reading.step.module], audit)
        for reading in (x for x in untrained if x.is_initial):
            self._check_unmoved(reading, audit)

    def _check_unmoved(self, reading: NormReading, audit: Audit) -> None:
        """A new layer may be run in eval mode. One whose weights have been trained is not new."""
        module, weight = reading.step.module, reading.moments[4]
        twins = [x for x in self._trained.values() if x.moments.shape == reading.moments.shape]
        if module in self._untracked:
            why = "It was trained with `track_running_stats` off, yet has them for eval mode."
            hint = "Pass `track_running_stats=False` when the layer is made, or leave it on."
        elif twins and module not in self._differentiated and bool((weight != 1).any()):
            why = f"Its weights have moved, and so have the statistics of `{twins[0].step.module}`."
            hint = "If it is a copy or an average of that, copy the `buffers()` too."
        else:
            return
        if reading.is_off and self.loop.iterations.updates > 2:
            details = f"The running mean and variance of `{module}` are still 0 and 1. {why}"
            found = at_step(finding(NORM_STATISTICS(details, hint=hint)), reading.step)
            self.loop.findings.add(from_audit(found, audit), "unmoved")

    def _check_movement(self, updates: list[NormReading], audit: Audit) -> None:
        """A momentum of 0 also freezes statistics on purpose, but not those of a new layer."""
        stuck = [x for x in updates if x.is_initial]
        again = [x for x in stuck if x.step.module in self._stuck and x.momentum == 0]
        if self._stuck.intersection(x.step.module for x in updates if not x.is_initial):
            self.loop.findings.withdraw(NORM_STATISTICS.code, "stuck")
        self._stuck = {x.step.module for x in stuck}
        if again:
            layers = listed((f"`{x.step.module}`" for x in again), most=3)
            details = (
                f"With a momentum of 0, the running mean and variance of {layers} stay at 0 and 1. "
                "Training uses each batch's own statistics, but eval mode will use these."
            )
            found = at_step(finding(NORM_STATISTICS(details, hint=_MOMENTUM)), again[0].step)
            found = replace(from_audit(found, audit), iteration=max(audit.iteration - 1, 0))
            self.loop.findings.add(found, "stuck")

    def _check_validation(self, reading: NormReading, trained: NormReading, audit: Audit) -> None:
        module, momentum = reading.step.module, trained.momentum or 0
        if self._lags(reading, momentum):
            self.loop.findings.add(from_audit(self._lag_finding(reading, momentum), audit), "lag")
            return
        own = replace(reading, moments=torch.cat([trained.moments[:2], reading.moments[2:]]))
        if not (own.distance < _SETTLED and own.narrowing < _SETTLED):
            return
        self.loop.findings.withdraw(NORM_STATISTICS.code, "lag")
        stats = reading.statistics_of(reading.entry)
        is_data = shape_of(reading.entry)[0] >= _MIN_SAMPLES and stats and stats.min < stats.max
        is_far = reading.distance > FAR or reading.narrowing > _SETTLED * FAR
        if is_data and is_far:
            found = mismatch_finding(reading, audit.record)
            details = f"{found.details} The training batches fit these statistics."
            self.loop.findings.add(from_audit(replace(found, details=details), audit), module)

    def _lags(self, reading: NormReading, momentum: float) -> bool:
        """Whether so many updates have left the statistics near their start, and off the data."""
        updates = self.loop.iterations.updates
        left = (1 - momentum) ** updates
        if updates < _MIN_UPDATES or not momentum or left < 1 / _SETTLED:
            return False
        return reading.distance > FAR or (momentum < SLOW and left > 0.9 and reading.is_off)

    def _lag_finding(self, reading: NormReading, momentum: float) -> Finding:
        updates = self.loop.iterations.updates
        details = (
            f"With a momentum of {number_text(momentum)}, {counted(updates, 'update')} have moved "
            f"the running statistics only {1 - (1 - momentum) ** updates:.1%} of the way to the "
            "data's. Eval mode normalises with them, and they do not fit what it is given."
        )
        return at_step(finding(NORM_STATISTICS(details, hint=_MOMENTUM)), reading.step)
