"""Gradient clipping that does nothing, or that acts on scaled gradients."""

import math
from collections import Counter
from dataclasses import dataclass

from tensorscope.checks.catalog import define
from tensorscope.record.notation import number_text
from tensorscope.record.steps import Site
from tensorscope.tracing.source import place
from tensorscope.training.detectors.accumulation import DISCARDED
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import step_name
from tensorscope.training.events import Backward, Clip, Update

MISPLACED = define(
    "clipping-misplaced", "Clipping does not act on the gradients that are applied.", "warning"
)

_REPEATS = 2
_BETWEEN = "Clip between `backward` and the step."


@dataclass
class _Clipping:
    """What one line that clips has seen lately."""

    op: str
    site: Site
    limit: float
    ids: set[int]
    has_gradients: bool
    follows_update: bool
    is_latest: bool = True  # no backward pass has come since


class Clipping(Detector):
    """A line that has once clipped a step's gradients is in the right place."""

    checks = (MISPLACED,)
    min_updates = _REPEATS
    reads_gradients = True

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._clips: dict[object, _Clipping] = {}  # that no update has followed
        self._effective: set[object] = set()
        self._misses: Counter[object] = Counter()
        self._first: dict[object, int] = {}

    def before_clip(self, clip: Clip) -> None:
        if math.isinf(clip.limit):  # it only measures the norm
            return
        self.loop.checked.add(MISPLACED.code)
        key, ids = (clip.site, clip.site.own), set(map(id, clip.parameters))
        has_gradients = any(x.grad is not None for x in clip.parameters)
        if (earlier := self._clips.get(key)) and earlier.is_latest:  # as in a loop over layers
            ids, has_gradients = ids | earlier.ids, has_gradients or earlier.has_gradients
        follows_update = not self.loop.iterations.pending
        self._clips[key] = _Clipping(
            clip.op, clip.site, clip.limit, ids, has_gradients, follows_update
        )

    def after_backward(self, backward: Backward) -> None:
        for clip in self._clips.values():
            clip.is_latest &= clip.ids.isdisjoint(backward.parameter_ids)

    def before_update(self, update: Update) -> None:
        if not self._clips:
            return
        ids = update.norms.keys() & map(id, update.parameters)
        for key, clip in list(self._clips.items()) if ids else ():
            if clip.ids and clip.ids.isdisjoint(ids):
                continue
            del self._clips[key]
            if clip.is_latest and clip.has_gradients:
                self._effective.add(key)
                self._check_limit(clip, update)
            elif key not in self._effective or not clip.ids:
                self._misses[key] += 1
                self._first.setdefault(key, update.iteration)
                if self._misses[key] == _REPEATS:
                    self._report_miss(clip, update, self._first[key])

    def _check_limit(self, clip: _Clipping, update: Update) -> None:
        # A limit that has been multiplied by the scale is one way to clip scaled gradients.
        is_scaled_too = not clip.limit < max(update.scale / 10, 100)
        if clip.limit == 0:
            violation = DISCARDED(
                f"`{clip.op}` with a limit of 0 sets every gradient to 0.",
                hint="To switch clipping off, leave out the call.",
            )
            self.loop.report(violation, clip.site, update.iteration, op=clip.op, key=clip.site)
        elif update.scale > 1 and not is_scaled_too:
            violation = MISPLACED(
                f"`{clip.op}` sees gradients that the GradScaler has multiplied by "
                f"{update.scale:,.0f}. Its limit of {number_text(clip.limit)} acts as "
                f"{number_text(clip.limit / update.scale)}.",
                hint="Call `scaler.unscale_(optimizer)` before clipping.",
            )
            self.loop.report(violation, clip.site, update.iteration, op=clip.op, key=clip.site)

    def _report_miss(self, clip: _Clipping, update: Update, first: int) -> None:
        backward = (
            f"`backward` ({place(update.passes[-1].site)})" if update.passes else "`backward`"
        )
        saw, cause, hint = "no gradients", f"It runs before {backward}.", _BETWEEN
        if not clip.ids:
            saw, cause = (
                "no parameters",
                "A generator such as `parameters()` can be used only once.",
            )
            hint = "Call `model.parameters()` anew for each use."
        elif clip.has_gradients and clip.follows_update:
            saw, cause = "only old gradients", f"It runs after the step, or before {backward}."
        elif clip.has_gradients:
            saw = "only part of the gradients"
        violation = MISPLACED(
            f"`{clip.op}` sees {saw}, so {step_name(update.optimizer)} applies them unclipped.",
            hint=hint,
        )
        self.loop.report(violation, clip.site, first, op=clip.op, cause=cause, key=clip.site)
