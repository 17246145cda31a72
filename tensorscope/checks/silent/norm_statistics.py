"""Holds a norm's running statistics against the data that it normalises with them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.wording import link, outside_phrase, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent.host_copies import host_copy, is_ordinary
from tensorscope.checks.silent.producers import has_weights
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import number_text
from tensorscope.record.steps import Record, Statistics, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.statistics import PendingStatistics, combine, summarise
from tensorscope.tracing.tracer import Tracer

NORM_STATISTICS = define(
    "norm-statistics",
    "A norm's running statistics are far from what it is given, or never move.",
    "warning",
)

# In standard deviations. By Chebyshev, at most 1% of the data behind the statistics lay this far.
FAR = 10.0
SLOW = 0.005  # a momentum at which 20 updates leave nine tenths of the first statistics

_USES_BATCH = {"batch_norm": "training", "instance_norm": "use_input_stats"}
_MAX_READINGS = 8  # of one norm in one run
_UNIT_SCALE = 2.0  # the root mean square of `rand`, `randn` and `ones` is below this


@dataclass(frozen=True)
class NormReading:
    """One call of a norm that has running statistics.

    Attributes:
        momentum: By which the call has updated them; None if it normalised with them.
        moments: For each channel, the data's mean and variance, then the running ones, then
            the weight.
        entry: What the first layer on the way was given.
        source: Where that came from, with its statistics in `pending` if no step made it.
    """

    step: Step
    moments: torch.Tensor
    eps: float
    momentum: float | None
    entry: Value
    source: Value
    pending: PendingStatistics | None

    @property
    def is_initial(self) -> bool:
        """Whether the running statistics are the 0 and 1 of a new layer."""
        return bool((self.moments[2] == 0).all() and (self.moments[3] == 1).all())

    @property
    def distance(self) -> float:
        """How far the data lie from the running mean, in its deviations, in the median channel."""
        mean, variance, running_mean, running_variance, _ = self.moments
        squares = (variance + (mean - running_mean).square()) / (running_variance + self.eps)
        return float(squares.median().sqrt())

    @property
    def narrowing(self) -> float:
        """The running standard deviation over the data's, in the median channel."""
        return float((self.moments[3] / (self.moments[1] + self.eps)).median().sqrt())

    @property
    def is_off(self) -> bool:
        """Whether the running statistics are plainly not those of the data, if not far."""
        mean, _, running_mean, running_variance, _ = self.moments
        shift = ((mean - running_mean).abs() / (running_variance + self.eps).sqrt()).median()
        return bool(shift > 0.5) or not 0.5 < self.narrowing < 2

    def statistics_of(self, value: Value) -> Statistics | None:
        """Those of the entry or the source."""
        return combine(self.pending) if value is self.source and self.pending else value.stats


class NormReader(Observer):
    """Measures what reaches the first norm on each way into the model.

    A later norm gets what an earlier one has scaled, so it would tell nothing more of the input.
    With `updates`, it also measures the calls that update the statistics: of the first norms, and
    of any whose momentum is below `SLOW`.
    """

    def __init__(self, updates: bool = False) -> None:
        self._updates = updates
        self.readings: list[NormReading] = []
        self._counts: Counter[str] = Counter()

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if step.op in _USES_BATCH and tracer.meter and self._counts[step.module] < _MAX_READINGS:
            with guarded(tracer.record, "The check of norms"), no_torch_function(), unobserved():
                self._read(tracer, step, arguments)
        return result

    def _read(self, tracer: Tracer, step: Step, arguments: Arguments) -> None:
        args, kwargs = arguments
        if len(args) > 7:  # aten's order
            (data, weight, _, *running, uses_batch, momentum, eps) = args[:8]
        else:
            data, *running = args[:3]
            running += [kwargs.get(x) for x in ("running_mean", "running_var")][len(running) :]
            uses_batch, eps = kwargs.get(_USES_BATCH[step.op]), kwargs.get("eps", 1e-5)
            momentum, weight = kwargs.get("momentum", 0.1), kwargs.get("weight")
        if uses_batch and not self._updates:
            return
        way = _way_in(step, tracer.record)
        if uses_batch and momentum < SLOW:
            way = way or (step.operands[0], step.operands[0])
        if not way or not all(map(is_ordinary, (data, *running))) or not data.numel():
            return
        self._counts[step.module] += 1
        measured = torch.batch_norm_update_stats(data.detach().float(), None, None, 0.0)
        weight = weight if is_ordinary(weight) else torch.ones_like(running[0])
        moments = torch.stack([*measured, *(x.detach().float() for x in (*running, weight))])
        source = way[1]
        live = (x for x, value in tracer.flow.live() if value is source and source.step is None)
        pending = next(map(summarise, live), None)
        if pending is not None:
            parts = [host_copy(x) if isinstance(x, torch.Tensor) else x for x in pending.parts]
            pending = pending._replace(parts=parts)
        rate = float(momentum) if uses_batch else None
        self.readings.append(NormReading(step, host_copy(moments), eps, rate, *way, pending))


def norm_findings(readings: list[NormReading], record: Record) -> Iterator[Finding]:
    """What one run can tell: a trained norm was given data that are no mere example.

    A file's statistics count as trained, whatever they are.
    """
    far: dict[Value, NormReading] = {}
    for reading in readings:
        is_trained = not reading.is_initial or reading.step.site.node
        is_new = all(x.step.module != reading.step.module for x in far.values())
        is_far = is_trained and is_new and FAR < reading.distance < math.inf
        if is_far and not _may_be_example(reading):
            far.setdefault(reading.source, reading)
    return (mismatch_finding(reading, record) for reading in far.values())


def mismatch_finding(reading: NormReading, record: Record) -> Finding:
    """For a reading whose data are far from the running statistics, or far narrower."""
    step, entry = reading.step, reading.entry
    how = f"lies {reading.distance:,.0f} standard deviations from its running mean"
    if not reading.distance > FAR:
        how = f"varies {reading.narrowing:,.0f} times less than its running variance says"
    stats, maker = reading.statistics_of(entry), record.producer(entry)
    hint = "Scale and normalise the input as was done for training."
    cause = Cause()
    if stats is not None:
        if _is_like_pixels(stats):
            hint = f"It looks like raw pixels, not yet divided by 255. {hint}"
        subject = f"The result of {step_phrase(maker)}" if maker else outside_phrase(entry)
        span = f"{number_text(stats.min)} to {number_text(stats.max)}"
        text = f"{subject[0].upper()}{subject[1:]} ranges from {span}."
        chain = (link(maker, entry, f"From {span}"), link(step, step.operands[0], "Normalised"))
        cause = Cause(text, entry.step, entry.origin, chain)
    violation = NORM_STATISTICS(
        f"What `{step.op}` is given {how}, in the median channel.", hint=hint
    )
    return at_step(finding(violation, cause=cause), step)


def _way_in(step: Step, record: Record) -> tuple[Value, Value] | None:
    """What the first layer before this norm was given, and its source. None after another norm."""
    entry = value = step.operands[0]
    while (maker := record.producer(value)) is not None and maker.operands:
        if maker.op.endswith("_norm"):
            return None
        value = next((x for x in maker.operands if x.origin != "parameter"), maker.operands[0])
        if has_weights(maker) or maker.op.startswith(("conv", "linear")):
            entry = value
    return entry, value


def _may_be_example(reading: NormReading) -> bool:
    """Random numbers stand in for any input, so nothing follows from where they land."""
    entry, source = map(reading.statistics_of, (reading.entry, reading.source))
    if entry is None or source is None or _is_unit_scale(entry):
        return True
    return _is_unit_scale(source) and not _is_like_pixels(entry)


def _is_unit_scale(stats: Statistics) -> bool:
    return not math.hypot(stats.mean, stats.std) > _UNIT_SCALE


def _is_like_pixels(stats: Statistics) -> bool:
    return stats.min >= 0 and 127 < stats.max <= 255
