"""The three experiments: does the model repeat, keep samples apart and keep the future out?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.lineage.axes import RECURRENT, RESHAPES
from tensorscope.checks.lineage.clues import shape_of
from tensorscope.checks.lineage.wording import link
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.probing.fingerprints import Layout
from tensorscope.checks.probing.leaks import AxisProbe, Change, Leak, confining
from tensorscope.checks.probing.perturbing import data_inputs
from tensorscope.checks.probing.trials import Trial, first_spoilt
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.notation import number_text, shape_text
from tensorscope.record.steps import Record, Step, Value
from tensorscope.tracing.observer import Arguments
from tensorscope.tracing.ops import REARRANGING

NOT_REPEATABLE = define(
    "not-repeatable", "Two runs on the same input gave different outputs.", "warning"
)
BATCH_LEAK = define("batch-leak", "Changing one sample changed another sample's output.", "warning")
FUTURE_LEAK = define(
    "future-leak", "Changing a later position changed an earlier one's output.", "warning"
)


@dataclass(frozen=True)
class Bench:
    record: Record
    base: Trial
    arguments: Arguments
    rerun: Callable[[Arguments], Trial]  # from the same state and random numbers as `base`

    def repeatability(self, second: Trial) -> Finding | None:
        """`second` ran straight after `base`, as the user's own next call would."""
        for index, (ours, theirs) in enumerate(
            zip(self.base.outputs, second.outputs, strict=False)
        ):
            if ours.shape != theirs.shape:
                extent = f"was {shape_text(ours.shape)}, then {shape_text(theirs.shape)}"
            elif any(
                at == index and changed.any() for at, changed in self.base.changed_outputs(second)
            ):
                extent = f"moved by up to {_distance(ours, theirs)}"
            else:
                continue

            def differs(value: Value) -> bool:
                changes = self.base.changes(second, value)
                if changes is None:  # a first state of zeros is made in one run only
                    return bool((maker := self._maker(value)) and maker.operands)
                return any(changed.any() for changed in changes)

            path = first_spoilt(self.record.results[index], self.record, differs)
            hint = _in_training(self._maker(path[0]))
            return self._blame(
                NOT_REPEATABLE(f"The output {extent}.", hint=hint), path, "differ between the runs"
            )
        return None

    def batch(self, axis: int) -> Finding | None:
        size = self._length(axis, "samples")
        first = torch.arange(size, device="cpu") == 0
        leak = self._leak(axis, [first, ~first]) if size > 1 else None
        if leak is None:
            return None
        index, changes = leak.output, leak.changes
        path = first_spoilt(
            self.record.results[index], self.record, lambda x: not self._layouts(x, changes)
        )
        path = [*self._scrambling(path[0], changes, size), *path]
        step = self._maker(path[0])
        details = f"New values for some of the {size} samples changed the output of the others."
        if (
            step
            and step.operands
            and (layouts := self._layouts(step.operands[0], changes, whole=True))
        ):
            source = shape_text(step.operands[0].shape)
            where = f"axis {min(layouts)[0]} of {source}"
            details += f" Going into `{step.op}`, the samples are still separate, on {where}."
        return self._blame(BATCH_LEAK(details, hint=_batch_hint(step)), path, "mix the samples")

    def causality(self, axis: int) -> Finding | None:
        size = self._length(axis, "positions")
        for cut in dict.fromkeys((size // 2, size - 1, 1) if size > 1 else ()):
            leak = self._leak(axis, [torch.arange(size, device="cpu") >= cut])
            if leak is None:
                continue
            index, changes = leak.output, leak.changes

            def leaks(value: Value, changes: Sequence[Change] = changes) -> bool:
                # Attention scores pair every two positions, and may yet be masked.
                return shape_of(value).count(size) < 2 and not self._layouts(value, changes)

            path = first_spoilt(self.record.results[index], self.record, leaks)
            path = self._after_padding(path, size)
            details = f"New values from position {cut} on, of {size}, changed the output before it."
            return self._blame(FUTURE_LEAK(details), path, "see the future")
        return None

    def _length(self, axis: int, noun: str) -> int:
        inputs = data_inputs(self.arguments, axis)
        size = inputs[0].shape[axis] if inputs else 0
        if size < 2:
            self.record.note(f"The probe needs an input with two or more {noun} on axis {axis}.")
        return size

    def _leak(self, axis: int, selections: Sequence[torch.Tensor]) -> Leak | None:
        probe = AxisProbe(self.base, self.arguments, self.rerun, axis, len(selections[0]))
        try:
            return probe.leak(selections)
        except Exception as error:
            self.record.note(
                f"Axis {axis} was not probed: with other values, the model raised {error!r}."
            )
            return None

    def _layouts(self, value: Value, changes: Sequence[Change], whole: bool = False) -> set[Layout]:
        """Where the samples lie in this value; empty if they are mixed."""
        profiles = [self.base.changes(change.trial, value) for change in changes]
        if any(found is None for found in profiles):
            return set()
        known = [found for found in profiles if found is not None]
        if not any(changed.any() for found in known for changed in found):
            return set() if whole else {(0, 0)}  # it does not depend on the inputs at all
        size = len(changes[0].touched)
        return {x for x in confining(known, changes) if not whole or shape_of(value)[x[0]] == size}

    def _scrambling(self, value: Value, changes: Sequence[Change], size: int) -> list[Value]:
        """An earlier reshape that gave the batch's size to an axis that is not the batch."""
        path: list[Value] = []
        while (step := self._maker(value)) and not self._layouts(value, changes, whole=True):
            path.insert(0, value)
            if not step.operands:
                return []
            value = step.operands[0]
        for index, merged in enumerate(path):
            step = self._maker(merged)
            if step and step.op in RESHAPES and size in shape_of(merged)[:2]:
                return path[index:-1]
        return []

    def _after_padding(self, path: list[Value], size: int) -> list[Value]:
        """Padding hides where the positions lie, but what leaks is the window that reads it."""
        ops = [step.op if (step := self._maker(value)) else "" for value in path]
        if ops[0] not in ("pad", "cat") or size in shape_of(path[0]):
            return path
        return path[next((i for i, op in enumerate(ops) if i and op not in REARRANGING), 0) :]

    def _maker(self, value: Value) -> Step | None:
        return None if value.step is None else self.record.steps[value.step]

    def _blame(self, violation: Violation, path: Sequence[Value], verb: str) -> Finding:
        step = self._maker(path[0])
        if step is None:
            return finding(violation)
        chain = tuple(
            link(self._maker(x), x, "Passed on" if i else "The first") for i, x in enumerate(path)
        )
        cause = Cause(
            f"On the way to the output, this is the first step to {verb}.", step.index, "", chain
        )
        return at_step(finding(violation, cause=cause), step)


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    return number_text((ours.double() - theirs.double()).nan_to_num(0).abs().max().item())


def _in_training(step: Step | None) -> str:
    if step and step.call and step.call.training and step.call.builtin:
        return f"This {step.call.kind} is in train mode. For inference, call `.eval()`."
    return ""


def _batch_hint(step: Step | None) -> str:
    if step is None:
        return ""
    if step.op in RESHAPES:
        return "A reshape does not move axes. Use `transpose` or `permute` first."
    if step.op in RECURRENT or step.op == "multi_head_attention_forward":
        return "It takes the batch for the sequence. Check `batch_first`."
    return _in_training(step) if "norm" in step.op else ""
