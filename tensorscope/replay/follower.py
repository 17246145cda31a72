"""Keeps a replay in step with the original run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorscope.errors import Refused
from tensorscope.hooks.edits import Edits
from tensorscope.record.op_traits import ALIASES, FUSED, INDEXED_COPIES
from tensorscope.record.steps import Record, Step, Value
from tensorscope.replay.tape import Segment
from tensorscope.replay.verifier import (
    NOT_DETERMINISTIC,
    difference,
    statistics_difference,
)
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.observer import PointObserver, Stopped
from tensorscope.tracing.ops import identify
from tensorscope.tracing.outside_data import has_other_data
from tensorscope.tracing.tracer import Tracer


class Follower(PointObserver):
    """Pairs each replayed step with its original, repeats the user's edits, and takes the
    outputs that later segments need and those of the goal."""

    def __init__(
        self,
        original: Record,
        edits: Edits,
        segments: Sequence[Segment],
        goal: Step | None,
        grad: bool,
    ) -> None:
        """With `grad`, gradients are on, so a layer that ran fused may now show its ops."""
        self._original, self._edits, self._goal = original, edits, goal
        self._last_use = {value: segment for segment in segments for value in segment.needs}
        self._taken: dict[Value, torch.Tensor] = {}
        self._steps = range(0)  # the original steps that are being repeated
        self._clock = 0  # the original number of the next step
        self._numbers: list[int] = []  # the original number of each replayed step
        self._over = False
        self.strict = not (grad and any(step.op in FUSED for step in original.steps))
        self.other_kernels = grad and not all(x.snapshot.modes.grad for x in segments)
        self._verified = _steps_to_verify(original, segments, goal) if self.strict else set()
        self.goal_tensors: list[torch.Tensor] = []

    @property
    def compares_statistics(self) -> bool:
        return bool(self._verified)

    @property
    def position(self) -> int:
        """The original number of the step that is running, or else of the next."""
        return self._clock

    def begin(self, segment: Segment) -> dict[Value, torch.Tensor]:
        """Start on a segment, and hand over the tensors that it needs from earlier ones."""
        self._steps, self._clock = segment.steps, segment.start
        if any(value not in self._taken for value in segment.needs):
            self._diverge("a tensor that the next call needs was not made")
        tensors = {value: self._taken[value] for value in segment.needs}
        for value in tensors:
            if self._last_use[value] is segment:
                del self._taken[value]
        return tensors

    def end(self) -> None:
        if self.strict and self._clock < self._steps.stop:
            self._diverge(f"it ended before step {self._clock}")

    def original(self, step: Step) -> Step:
        """A replayed step's counterpart. Inside a fused layer, that is the fused step."""
        counterpart = self._original.steps[self._numbers[step.index]]
        if counterpart.op == step.op:
            return counterpart
        return replace(step, index=counterpart.index, site=counterpart.site)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        original = self._match(step)
        if original is None:
            return result
        if original is self._goal or any(value in self._last_use for value in original.outputs):
            self._take(original, main_tensors(result) or identify(step.func).written(*arguments))
        return super().after_op(tracer, step, arguments, result) if self._edits.made else result

    def op_failed(self, tracer: Tracer, step: Step, arguments: Arguments, error: Exception) -> None:
        self._match(step)

    def at(self, tracer: Tracer, kind: str, name: str, side: str, payload: Any) -> Any:
        return self._edits.repeat(tracer, self._clock, name, side, payload)

    def looks_inside(self, path: str, module: torch.nn.Module) -> bool:
        return ran_unfused(self._original, self._clock, path)

    def _match(self, step: Step) -> Step | None:
        if self._over:  # the model is unwinding, perhaps through a `finally`
            return None
        if not self.strict:
            return self._match_loosely(step)
        if self._clock >= self._steps.stop:
            self._diverge(f"it went on past step {self._clock - 1} with {step.op}")
        original = self._original.steps[self._clock]
        if how := difference(original, step):
            self._diverge(how)
        if original.index in self._verified:
            if type(step) is Step and not self.other_kernels and has_other_data(original, step):
                self._diverge(f"step {original.index} ({original.op}) was handed other data")
            for before, now in zip(original.outputs, step.outputs, strict=True):
                what = f"step {original.index} ({original.op})"
                if how := statistics_difference(what, before, now.stats, self.other_kernels):
                    self._diverge(how)
        self._numbers.append(self._clock)
        self._clock += 1
        return original

    def _match_loosely(self, step: Step) -> Step | None:
        """Take the next original step with this op and module, or else the fused layer round it."""
        steps = self._original.steps
        for original in steps[self._clock : min(self._clock + 64, self._steps.stop)]:
            if (original.op, original.module) == (step.op, step.module):
                self._numbers.append(original.index)
                self._clock = original.index + 1
                return original
            if original.op in FUSED and step.module.startswith(original.module):
                self._clock = original.index
                break
        self._numbers.append(min(self._clock, self._steps.stop - 1))
        return None

    def _take(self, original: Step, tensors: Sequence[torch.Tensor]) -> None:
        for value, tensor in zip(original.outputs, tensors, strict=True):
            if value in self._last_use:
                self._taken[value] = tensor
        if original is self._goal:
            self.goal_tensors = [tensor.detach().clone() for tensor in tensors]
            # Without statistics to compare, only the model's output can vouch for the value.
            has_no_end = self._original.suspended or not self._original.complete
            if has_no_end or all(value.stats is not None for value in original.outputs):
                self._over = True
                raise Stopped

    def _diverge(self, how: str) -> None:
        self._over = True
        raise Refused(f"{NOT_DETERMINISTIC}: on replay {how}. Keep the value with a hook instead.")


def _steps_to_verify(original: Record, segments: Sequence[Segment], goal: Step | None) -> set[int]:
    """The steps with statistics that the result depends on. One alone would not do: behind a mask
    or an `argmax`, very different values have the same statistics."""
    steps = original.steps
    if goal is not None:
        pending = [goal.index]
    else:
        ends = (min(x.steps.stop, len(steps)) - 1 for x in segments if x.start < len(steps))
        pending = [*ends, *(x.step for x in original.results if x.step is not None)]
    found = {index for index in pending if index >= 0}
    pending = list(found)
    while pending:
        new = set(steps[pending.pop()].sources) - found
        found |= new
        pending += new
    # The rest of a cache that is written to need not be the same, nor a weight before it is masked.
    kept = (steps[index] for index in found)
    return {
        x.index for x in kept if any(y.stats for y in x.outputs) and (x is goal or _computes(x))
    }


def _computes(step: Step) -> bool:
    return not (step.op in ALIASES or step.op in INDEXED_COPIES or step.op == "copy_")


def ran_unfused(original: Record, clock: int, path: str) -> bool:
    """Whether the encoder layer at `path`, about to run at this step, showed its submodules."""
    following = original.steps[clock : clock + 8]
    return not any(step.op in FUSED and step.module == path for step in following)
