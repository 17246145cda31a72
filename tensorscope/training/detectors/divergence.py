"""Failures that the optimizer has brought about: slowly, or in one step."""

import itertools
import math
import re
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tensorscope.checks.catalog import define
from tensorscope.checks.located import finding
from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import counted, dtype_text, number_text
from tensorscope.record.steps import Gap, Site
from tensorscope.tracing.statistics import statistics
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import capitalised, owner_of, quoted, step_name
from tensorscope.training.events import Update
from tensorscope.training.incidents import Incident
from tensorscope.training.iterations import parameters_of
from tensorscope.training.measurements import HostTransfer, local_values, norms_of
from tensorscope.training.weight_samples import Movement

DIVERGING = define("diverging", "The loss and the weights grew step after step into a failure.")
NONFINITE_UPDATE = define(
    "nonfinite-update", "An update made a NaN or inf in the weights, from finite gradients."
)

_REMEMBERED = 200  # steps of each optimizer
_LOSS_GROWTH, _WEIGHT_GROWTH, _RISING = 1e3, 3, 0.6
_STILL = 0.01  # of the norm of the weights
_NAMES_A_NAN = re.compile(r"\b(nan|inf|finite|diverged)\b", re.IGNORECASE)


@dataclass(slots=True)
class _Point:
    """One step: the loss and the norm of the weights before it, and the norm of its change."""

    iteration: int
    loss: float
    rate: float
    weights: float = math.nan  # unless it was sampled
    change: float = math.nan

    @property
    def size(self) -> float:
        """About the norm of the weights after it."""
        return max(self.weights, self.change) if math.isfinite(self.change) else self.weights


class _Course(NamedTuple):
    points: deque[_Point]
    optimizer: weakref.ref[Optimizer] | None
    site: Site
    name: str
    groups: list[tuple[set[int], dict[str, Any]]]  # the ids and the settings of each


class Divergence(Detector):
    """Remembers the latest steps, and reads all the weights only once it has reason to."""

    checks = (DIVERGING, NONFINITE_UPDATE)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._courses: dict[tuple[int, int], _Course] = {}  # by the step's line and its size
        self._was_finite: dict[int, bool] = {}  # each weight before its first update
        self._spoiled: Finding | None = None

    def before_update(self, update: Update) -> None:
        if update.skipped or update.repeats:
            return
        if not self._was_finite.keys() >= update.norms.keys():
            self._note_weights(update)
        course = self._course_of(update)
        loss, rate = sum([x.loss for x in update.passes]), max(update.rates, default=math.nan)
        course.points.append(_Point(update.iteration, loss, rate))

    def moved(self, update: Update, movement: Movement) -> None:
        course = self._course_of(update)
        point = next((x for x in reversed(course.points) if x.iteration == update.iteration), None)
        if point is None:
            return
        point.weights = math.sqrt(sum(movement.weights))
        point.change = math.sqrt(sum(movement.changes))
        if math.isfinite(point.weights) and not (math.isfinite(point.change) or self._spoiled):
            self._check_weights(course, update.parameters, is_seen=True)

    def explain(self, incident: Incident) -> Iterator[Finding]:
        error = incident.error
        if self._spoiled is not None:
            yield self._spoiled
        elif incident.kind != "error" or (error and _NAMES_A_NAN.search(message_of(error))):
            yield from itertools.islice(filter(None, map(_diverging, self._courses.values())), 1)

    def finish(self) -> None:
        """A sample can miss the few elements that a step has spoiled."""
        for course in [x for x in self._courses.values() if x.points and self._spoiled is None]:
            optimizer = course.optimizer and course.optimizer()
            named = [x for _, x in self.loop.modules.names.parameters()]
            self._check_weights(course, parameters_of(optimizer) if optimizer else named, False)

    def _note_weights(self, update: Update) -> None:
        new = {id(x): x for x in update.parameters if id(x) not in self._was_finite}
        norms = norms_of({key: x for key, x in new.items() if key in update.norms})
        self._was_finite |= dict.fromkeys(norms, False)

        def note(transfer: HostTransfer) -> None:
            self._was_finite |= {k: math.isfinite(transfer.number(x)) for k, x in norms.items()}

        self.loop.when_read(list(norms.values()), note)

    def _course_of(self, update: Update) -> _Course:
        optimizer = update.optimizer
        key = update.site.line, len(parameters_of(optimizer)) if optimizer else 0
        course = self._courses.get(key)
        if course is None or (course.optimizer and course.optimizer()) is not optimizer:
            self.loop.checked.update(x.code for x in self.checks)
            site = self.loop.optimizers.site_of(optimizer, update.site)
            held = weakref.ref(optimizer) if optimizer else None
            course = _Course(deque(maxlen=_REMEMBERED), held, site, step_name(optimizer), [])
            for group in optimizer.param_groups if optimizer else ():
                settings = {name: x for name, x in group.items() if isinstance(x, int | float)}
                course.groups.append((set(map(id, group["params"])), settings))
            self._courses[key] = course
        return course

    def _check_weights(
        self, course: _Course, parameters: Sequence[torch.Tensor], is_seen: bool
    ) -> None:
        """`is_seen` if the latest step's own sample has shown it."""
        finite = {id(x): x for x in parameters if self._was_finite.get(id(x))}
        norms = norms_of(finite)
        transfer = HostTransfer(norms.values())
        suspects = (finite[k] for k, x in norms.items() if not math.isfinite(transfer.number(x)))
        if not (spoiled := [x for x in suspects if not _is_finite(x)]):
            return
        names = self.loop.modules.names_of(map(id, spoiled))
        subject = quoted(names) if names else counted(len(spoiled), "parameter")
        cause, hint = _why(course, spoiled[0])
        found = None if cause else _diverging(course)
        if found is None and not (cause or is_seen):
            text = f"Training has left NaN or inf in {subject}, and no step was seen to do it."
            self.loop.record.add_gap(Gap("skipped", text))
            return
        if found is None:
            details = f"{course.name} left NaN or inf in {subject}. The gradients were finite."
            found = finding(NONFINITE_UPDATE(capitalised(details), hint=hint), cause=Cause(cause))
            module, iteration = owner_of(names[0]) if names else "", course.points[-1].iteration
            found = replace(found, op="step", module=module, site=course.site, iteration=iteration)
        self._spoiled = found
        self.loop.findings.add(found, None)


def _diverging(course: _Course) -> Finding | None:
    if not (points := _ascent(list(course.points))):
        return None
    start, end = points[0], points[-1]
    loss = f"the loss went from {number_text(start.loss)} to {number_text(end.loss)}, and "
    details = (
        f"In {counted(len(points), 'step')} {loss * (start is not end)}the norm of the weights "
        f"{'went ' * (start is end)}from {number_text(start.weights)} to {number_text(end.size)}."
    )
    cause, hint = _what_drove(course, points)
    found = finding(DIVERGING(details, hint=hint), cause=Cause(cause))
    return replace(found, op="step", site=course.site, iteration=start.iteration)


def _ascent(points: list[_Point]) -> list[_Point]:
    """The last stretch of steps in which the loss and the weights have grown, if there is one."""
    while points and not math.isfinite(points[-1].loss + points[-1].weights):
        points.pop()
    if not points:
        return []
    end = points[-1]
    # Each rise counts for a stretch and each fall against it, so the noise before it is left out.
    first, score, best = None, 0.0, 0.0
    for index in reversed(range(len(points) - 1)):
        start = points[index]
        score += (abs(points[index + 1].loss) > abs(start.loss)) - _RISING
        has_grown = abs(end.loss) > _LOSS_GROWTH * abs(start.loss)
        if has_grown and score >= best:
            earlier = (x.weights for x in points[index::-1] if math.isfinite(x.weights))
            if end.size > _WEIGHT_GROWTH * (weights := next(earlier, math.inf)):
                first, best = (index, replace(start, weights=weights)), score
    if first is not None:
        return [first[1], *points[first[0] + 1 :]]
    return [end] if end.size > _LOSS_GROWTH * end.weights > 0 else []  # the next loss overflowed


def _what_drove(course: _Course, ascent: Sequence[_Point]) -> tuple[str, str]:
    """The cause and the hint."""
    end = ascent[-1]
    if len(ascent) > 1 and end.loss < 0:
        cause = "The loss has no lower bound, and the steps have followed it down."
        return cause, "Check the sign of each term of the loss."
    if any(settings.get("maximize") for _, settings in course.groups):
        cause = "The optimizer has `maximize=True`, so its steps climb the loss."
        return cause, "Leave that out, or change the sign of the loss."
    if jump := _jump(ascent):
        cause = (
            f"It began at iteration {jump[1].iteration}, where the loss jumped from "
            f"{number_text(jump[0].loss)} to {number_text(jump[1].loss)} on nearly the same "
            "weights. That batch's gradient threw them off."
        )
        return cause, "Look for outliers in that batch. Clipping the gradients limits the harm."
    hint = "Lower the learning rate tenfold, and check that inputs and targets are normalised."
    if course.optimizer is None:
        return "The steps lead uphill: the learning rate is too high, or their sign is wrong.", hint
    rate = "" if math.isnan(end.rate) else f" of {number_text(end.rate)}"
    cause = f"The steps overshoot: the learning rate{rate} is too high for this loss and data."
    lower = (x for x in reversed(course.points) if x.iteration < end.iteration)
    if before := next((x for x in lower if 2 * x.rate <= end.rate), None):
        cause += f" At iteration {before.iteration} it was {number_text(before.rate)}."
    return cause, hint


def _jump(ascent: Sequence[_Point]) -> tuple[_Point, _Point] | None:
    """The steps round a leap of the loss that no move of the weights accounts for."""
    start = ascent[0]
    for before, after in itertools.pairwise(ascent):
        if abs(after.loss) > _LOSS_GROWTH * abs(start.loss):
            is_leap = abs(after.loss) > _LOSS_GROWTH * abs(before.loss)
            is_still = abs(after.weights - start.weights) < _STILL * start.weights
            has_moved = before.change > _STILL * start.weights or after.rate > 2 * start.rate
            return (before, after) if is_leap and is_still and not has_moved else None
    return None


def _why(course: _Course, parameter: torch.Tensor) -> tuple[str, str]:
    """The cause and the hint, where the optimizer's settings or its state show them."""
    optimizer = course.optimizer and course.optimizer()
    group = next((x for ids, x in course.groups if id(parameter) in ids), {})
    if math.isnan(course.points[-1].rate) and "lr" in group:
        group = group | {"lr": math.nan}
    dtype, eps = dtype_text(parameter.dtype), group.get("eps")
    wider = "Keep the weights in float32, and use `torch.autocast` with a `GradScaler`."
    for name, setting in group.items():
        if math.isnan(setting) or (math.isinf(setting) and name in ("lr", "weight_decay")):
            return f"Its `{name}` is {number_text(setting)}.", "Look at the code that sets it."
    if isinstance(eps, int | float) and not torch.tensor(eps, dtype=parameter.dtype, device="cpu"):
        zero = (
            f"Its `eps` of {number_text(eps)} rounds to 0 in {dtype}" if eps else "Its `eps` is 0"
        )
        cause = f"{zero}, so a gradient that is 0, or whose square underflows, divides by zero."
        return cause, wider if eps else "Leave `eps` above 0."
    for name, state in optimizer.state.get(parameter, {}).items() if optimizer else ():
        if isinstance(state, torch.Tensor) and not _is_finite(state) and state.itemsize < 4:
            return f"Its `{name}` does not fit in {dtype_text(state.dtype)}.", wider
    return "", ""


def _is_finite(tensor: torch.Tensor) -> bool:
    stats = statistics(local_values(tensor))
    return stats is None or stats.finite
