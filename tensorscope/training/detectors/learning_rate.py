"""A learning rate that is zero, or next to it, while training goes on."""

import math
import weakref
from dataclasses import dataclass

from torch.optim import Optimizer

from tensorscope.checks.catalog import define
from tensorscope.record.notation import counted, number_text
from tensorscope.record.steps import Site
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.events import Update
from tensorscope.training.weight_samples import Movement

RATE_ZERO = define(
    "learning-rate-zero", "The learning rate is next to zero while training goes on.", "warning"
)

_REPEATS = 3
_MAX_FIRST_RATE = 100  # steps that a scheduler may hold at 0, as a warm-up by epochs does
_MAX_TAIL = 10  # steps at the end of a decay, or half as many as went before if that is more
_SPENT = 0.9e-4  # of the peak: less than four cuts by ten
_TINY_RATE, _TINY_RATIO = 1e-9, 1e-7  # a summed loss can need such a rate, and then moves weights


@dataclass
class _Schedule:
    """The course of one optimizer's rate. `idle` counts the latest steps that had next to none."""

    name: str
    site: Site
    has_scheduler: bool
    peak: float = 0.0
    rate: float = math.inf
    active: int = 0
    idle: int = 0
    idle_since: int = 0
    stands_still: bool = False


class LearningRate(Detector):
    """Goes by an optimizer's largest rate, since one group's 0 is a way to freeze it."""

    checks = (RATE_ZERO,)
    min_updates = _REPEATS

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._schedules: weakref.WeakKeyDictionary[Optimizer, _Schedule]
        self._schedules = weakref.WeakKeyDictionary()
        self._latest: _Schedule | None = None  # its optimizer may be gone when the loop ends

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer is None or update.repeats or math.isnan(sum(update.rates)):
            return
        if (schedule := self._schedules.get(optimizer)) is None:
            self.loop.checked.add(RATE_ZERO.code)
            known = self.loop.optimizers
            site = known.scheduled_at.get(optimizer) or known.site_of(optimizer, update.site)
            has_scheduler = "initial_lr" in optimizer.param_groups[0]
            schedule = _Schedule(type(optimizer).__name__, site, has_scheduler)
            self._schedules[optimizer] = schedule
        rate, self._latest = max(update.rates), schedule
        is_idle = rate <= _SPENT * schedule.peak or (rate < _TINY_RATE and schedule.stands_still)
        if is_idle and rate <= schedule.rate:
            schedule.idle_since = schedule.idle_since if schedule.idle else update.iteration
            schedule.idle += 1
        else:
            if schedule.idle and not _has_trained(schedule):  # it was the start of a warm-up
                self.loop.findings.withdraw(RATE_ZERO.code, schedule.site)
            schedule.active, schedule.idle = schedule.active + 1, 0
        schedule.rate, schedule.peak = rate, max(schedule.peak, rate)
        if schedule.idle == _patience(schedule):
            self._report(schedule)

    def moved(self, update: Update, movement: Movement) -> None:
        schedule = self._schedules.get(update.optimizer) if update.optimizer else None
        if schedule is not None and schedule.rate < _TINY_RATE:
            schedule.stands_still = sum(movement.changes) <= _TINY_RATIO**2 * sum(movement.weights)

    def finish(self) -> None:
        for schedule in filter(None, [*self._schedules.values(), self._latest]):
            if schedule.idle >= _REPEATS and not _has_trained(schedule):
                self._report(schedule)

    def _report(self, schedule: _Schedule) -> None:
        details = f"The rate of `{schedule.name}` is {number_text(schedule.rate)}"
        if _has_trained(schedule):
            details += (
                f", from a peak of {number_text(schedule.peak)}. It has been next to zero for "
                f"{counted(schedule.idle, 'step')}, after {schedule.active:,} that trained."
            )
            cause = "The schedule has run out before the loop."
            hint = (
                "Size the schedule for the whole run, and step it as often as it expects: "
                "once per batch or once per epoch."
            )
        else:
            details += f" in each of {counted(schedule.idle, 'step')}, so the weights stand still."
            cause, hint = "", "Look at the value of `lr`."
            if schedule.has_scheduler:
                cause = "A scheduler has set it, and has not raised it since."
                hint = "Call `scheduler.step()` after each optimizer step, and check its lengths."
        violation = RATE_ZERO(details, hint=hint)
        site = schedule.site
        self.loop.report(violation, site, schedule.idle_since, op="step", cause=cause, key=site)


def _has_trained(schedule: _Schedule) -> bool:
    return schedule.peak >= _TINY_RATE or schedule.active > _REPEATS


def _patience(schedule: _Schedule) -> int:
    if _has_trained(schedule):
        return max(_MAX_TAIL, schedule.active // 2 + 1)
    return _MAX_FIRST_RATE if schedule.has_scheduler else _REPEATS
