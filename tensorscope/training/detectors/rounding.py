"""Updates that are too small for the dtype of their weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tensorscope.checks.catalog import define
from tensorscope.record.notation import counted, dtype_text, number_text
from tensorscope.record.steps import NOWHERE, Site
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import owner_of, quoted
from tensorscope.training.events import Update
from tensorscope.training.measurements import HostTransfer, local_values
from tensorscope.training.weight_samples import Movement

UPDATE_LOST = define("update-lost", "Updates are lost in the rounding of the weights.", "warning")

_FEWEST_STEPS, _STEPS = 3, 10  # momentum has built up by then
_STEPS_IF_UNKNOWN = 200  # such an optimizer may carry what rounding has lost, as Kahan's sum does
_MOST = 0.75  # of the parameters
_MAX_MOVED = 0.1  # of a parameter's elements that get gradients


@dataclass
class _Weight:
    """A parameter of which next to nothing has moved so far."""

    has_moved: npt.NDArray[np.bool_]  # for each sampled element
    dtype: torch.dtype
    first: int
    spacing: float  # of the dtype, at the median weight
    rate: float = math.inf
    steps: int = 0  # since the rate last rose
    step_size: float = math.nan
    is_adaptive: bool = False
    with_gradient: float = 0.0  # the share of its elements


class LostUpdates(Detector):
    """Follows each parameter from its first update until more than a little of it has moved."""

    checks = (UPDATE_LOST,)
    min_updates = _FEWEST_STEPS + 1
    reads_gradients = True

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._moving: set[int] = set()
        self._still: dict[int, _Weight] = {}
        self._site, self._at_the_end = NOWHERE, _FEWEST_STEPS

    def before_update(self, update: Update) -> None:
        for parameter in update.parameters if self._still else ():
            weight = self._still.get(id(parameter))
            if weight and weight.with_gradient < 0.5 and parameter.grad is not None:
                self._count_gradients(weight, parameter.grad)

    def moved(self, update: Update, movement: Movement) -> None:
        if update.skipped or self._moving.issuperset(movement.ids):
            return
        self.loop.checked.add(UPDATE_LOST.code)
        self._site = self.loop.optimizers.site_of(update.optimizer, update.site)
        groups = update.optimizer.param_groups if update.optimizer else []
        rated = zip(groups, update.rates, strict=False)
        settings = {id(x): (y, z) for y, z in rated for x in y["params"]}
        parameters = {id(x): x for x in update.parameters}
        samples = (np.split(x, movement.starts[1:]) for x in (movement.before, movement.after))
        for key, before, after in zip(movement.ids, *samples, strict=True):
            group, rate = settings.get(key, ({}, math.nan))
            if key in parameters and key not in self._moving and rate != 0 and update.norms[key]:
                self._follow(parameters[key], before, after, update, group, rate)
        is_known = type(update.optimizer).__module__.startswith(("torch.", "builtins"))
        self._judge(_STEPS if is_known else _STEPS_IF_UNKNOWN)
        self.loop.wants_samples = bool(self._still)
        self._at_the_end = _FEWEST_STEPS if is_known else _STEPS_IF_UNKNOWN

    def model_changes(self) -> None:
        self._moving = set()  # new weights may get the ids of dead ones

    def finish(self) -> None:
        if self._still:
            self._judge(self._at_the_end)

    def _count_gradients(self, weight: _Weight, gradient: torch.Tensor) -> None:
        count, size = local_values(gradient).count_nonzero(), gradient.numel()

        def note(transfer: HostTransfer) -> None:
            weight.with_gradient = transfer.number(count) / size

        self.loop.when_read([count], note)

    def _follow(
        self,
        parameter: torch.Tensor,
        before: npt.NDArray[Any],
        after: npt.NDArray[Any],
        update: Update,
        group: dict[str, Any],
        rate: float,
    ) -> None:
        key, has_moved = id(parameter), before != after
        weight = self._still.get(key)
        if weight is not None and len(weight.has_moved) == len(has_moved):
            has_moved |= weight.has_moved
        if has_moved.mean() > _MAX_MOVED or not np.isfinite(before).all():
            self._moving.add(key)
            self._still.pop(key, None)
            return
        if weight is None:
            exponent = math.frexp(np.median(np.abs(before)) or math.ulp(0))[1] - 1
            spacing = math.ldexp(torch.finfo(parameter.dtype).eps, exponent)
            weight = _Weight(has_moved, parameter.dtype, update.iteration, spacing)
        self._still[key] = weight
        weight.steps = 0 if rate > weight.rate else weight.steps + 1
        weight.has_moved, weight.rate = has_moved, rate
        typical, eps = update.norms[key] / math.sqrt(parameter.numel()), group.get("eps")
        weight.is_adaptive = isinstance(eps, float) and typical > 100 * eps
        weight.step_size = rate if weight.is_adaptive else rate * typical

    def _judge(self, steps: int) -> None:
        due = {key: x for key, x in self._still.items() if x.steps >= steps}
        if not due:
            return
        # In float32 a plain step vanishes with its gradient, which one layer's may well do.
        is_all = len(due) >= _MOST * (len(due) + len(self._moving))
        lost = {
            key: x
            for key, x in due.items()
            if (x.dtype.itemsize < 4 or x.is_adaptive or is_all)
            and x.has_moved.mean() < _MAX_MOVED * x.with_gradient
            and (x.step_size < x.spacing or (math.isnan(x.step_size) and x.dtype.itemsize < 4))
        }
        self._moving.update(due)
        self._still = {key: x for key, x in self._still.items() if key not in due}
        names = self.loop.modules.parameter_names()
        # A bias before a norm or inside a softmax gets only rounding noise for a gradient.
        if weights := [key for key in lost if not names.get(key, "").endswith("bias")]:
            self._report(lost[weights[0]], [names[x] for x in weights if x in names], self._site)

    def _report(self, weight: _Weight, names: list[str], site: Site) -> None:
        dtype, unmoved = dtype_text(weight.dtype), 1 - weight.has_moved.mean()
        subject = f"`{names[0]}`" if names else "a parameter"
        others = f" The same holds for {quoted(names[1:])}." if names[1:] else ""
        details = (
            f"{unmoved:.0%} of {subject} has not changed in {counted(weight.steps, 'step')}, "
            f"though it gets gradients.{others}"
        )
        cause = f"At its size, {dtype} numbers are {number_text(weight.spacing)} apart"
        if not math.isnan(weight.step_size):
            cause += f", and a step at the rate {number_text(weight.rate)} is about "
            cause += number_text(weight.step_size)
        hint = "Keep the weights in float32, and get the speed from `torch.autocast`."
        if weight.dtype.itemsize >= 4:
            hint = "Look at the learning rate, and at the scale of the loss and of these weights."
        violation, module = UPDATE_LOST(details, hint=hint), owner_of(names[0]) if names else ""
        self.loop.report(violation, site, weight.first, op="step", module=module, cause=f"{cause}.")
