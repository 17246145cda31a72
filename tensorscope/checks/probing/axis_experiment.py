"""The experiments of changing some samples, or the later positions, and watching the rest."""

from collections.abc import Sequence

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.operands import widened
from tensorscope.checks.probing.blame import affected_path, blamed
from tensorscope.checks.probing.determinism import train_mode_hint
from tensorscope.checks.probing.fingerprints import SampleLayout, has_changes
from tensorscope.checks.probing.input_choice import chosen_inputs
from tensorscope.checks.probing.leaks import AxisProbe, Leak, confining
from tensorscope.checks.probing.trials import TrialError, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.notation import listed, shape_text
from tensorscope.record.op_traits import CONCATENATIONS, REARRANGING, RECURRENT, RESHAPES
from tensorscope.record.steps import Gap, Step, Value

BATCH_LEAK = define("batch-leak", "Changing one sample changed another sample's output.", "warning")
FUTURE_LEAK = define(
    "future-leak", "Changing a later position changed an earlier one's output.", "warning"
)

BATCH, CAUSALITY = "batch leaks", "causality"  # they complete "the probe for"


class AxisExperiment:
    """Looks for a leak along one axis of the inputs, and locates it."""

    def __init__(
        self, runner: TrialRunner, subject: str, axis: int, unseeded: Sequence[int]
    ) -> None:
        self._runner, self._record, self._subject = runner, runner.record, subject
        inputs, undecided = chosen_inputs(runner, axis)
        self._inputs = inputs
        self._axis, self._size = axis, inputs[0].shape[axis] if inputs else 0
        if self._size < 2:
            noun = "samples" if subject == BATCH else "positions"
            raise TrialError(f"it needs an input with two or more {noun} on axis {axis}")
        if not any(widened(x).isfinite().any() for x in inputs):
            raise TrialError("the input has no finite value to change")
        count = len(runner.base.outputs)
        along = [index for index in range(count) if self._size in runner.base.shape(index)]
        if not along:
            raise TrialError(f"no output has an axis of length {self._size}, as axis {axis} has")
        outputs = runner.base.outputs
        along = [index for index in along if 0 not in runner.base.shape(index)]
        if not along:
            raise TrialError("the output is empty")
        blank = [i for i in along if (x := outputs[i]) is not None and not x.isfinite().any()]
        self._outputs = [index for index in along if index not in (*unseeded, *blank)]
        self._skip(blank, "has no finite value")
        self._skip([x for x in along if x in unseeded], "differs between runs even from one seed")
        for tensor in undecided:
            text = (
                f"The probe for {subject} did not change the input of shape "
                f"{shape_text(tuple(tensor.shape))}: its axis {axis} may have length {self._size} "
                "by chance. Use a length that no other axis has."
            )
            self._record.add_gap(Gap("skipped", text))

    def batch_leak(self) -> Finding | None:
        first = torch.arange(self._size, device="cpu") == 0
        if (leak := self._leak([first, ~first])) is None:
            return None
        record = self._record
        path = affected_path(
            record.results[leak.output], record, lambda x: not self._layouts(x, leak)
        )
        path = [*self._wrong_reshape(path[0], leak), *path]
        step = record.producer(path[0])
        details = (
            f"New values for some of the {self._size} samples changed the output of the others."
        )
        if step and step.operands and (layouts := self._layouts(step.operands[0], leak, True)):
            where = f"axis {min(layouts)[0]} of {shape_text(step.operands[0].shape)}"
            details += f" Going into `{step.op}`, the samples are still separate, on {where}."
        violation = BATCH_LEAK(details, hint=_batch_hint(step))
        return blamed(violation, path, record, "mix the samples", leak.rounding_from)

    def future_leak(self) -> Finding | None:
        size = self._size
        for cut in dict.fromkeys((size // 2, size - 1, 1)):
            if leak := self._leak([torch.arange(size, device="cpu") >= cut]):
                return self._future_finding(leak, cut)
        return None

    def _future_finding(self, leak: Leak, cut: int) -> Finding:
        record, size = self._record, self._size

        def leaks(value: Value) -> bool:
            # Attention scores pair every two positions, and may yet be masked.
            return shape_of(value).count(size) < 2 and not self._layouts(value, leak)

        path = self._after_padding(affected_path(record.results[leak.output], record, leaks))
        details = f"New values from position {cut} on, of {size}, changed the output before it."
        return blamed(FUTURE_LEAK(details), path, record, "see the future", leak.rounding_from)

    def _leak(self, selections: Sequence[torch.Tensor]) -> Leak | None:
        if not self._outputs:
            return None
        probe = AxisProbe(self._runner, self._inputs, self._axis, selections)
        try:
            leak = probe.leak(self._outputs)
        except TrialError as reason:
            raise TrialError(f"with other values on axis {self._axis}, {reason}") from None
        reshaped = [index for index in self._outputs if index not in probe.compared]
        self._skip(reshaped, "has another shape for other values")
        self._skip(
            probe.undecided,
            f"or an input may have an axis of length {self._size} by chance, and the model takes "
            "no other length",
        )
        return leak

    def _skip(self, outputs: Sequence[int], reason: str) -> None:
        if outputs:
            which = outputs_text(outputs) if len(self._runner.base.outputs) > 1 else "the output"
            text = f"The probe for {self._subject} skipped {which}: it {reason}."
            self._record.add_gap(Gap("skipped", text))

    def _layouts(self, value: Value, leak: Leak, whole: bool = False) -> set[SampleLayout]:
        """Where the samples lie in this value; empty if they are mixed.

        With `whole`, only where they have an axis to themselves.
        """
        key = self._runner.base.prints.key_of(value)
        profiles = [x.before.prints.changes(x.after.prints, key) for x in leak.changes]
        known = [found for found in profiles if found is not None]
        is_cached = key in self._runner.base.prints.sums and (
            key not in leak.changes[0].before.prints.sums
        )
        if len(known) < len(profiles) and not is_cached:
            return set()
        if not any(map(has_changes, known)):
            return set() if whole else {(0, 0)}  # it does not depend on the inputs at all
        layouts = confining(known, leak.changes)
        return {x for x in layouts if not whole or shape_of(value)[x[0]] == self._size}

    def _wrong_reshape(self, value: Value, leak: Leak) -> list[Value]:
        """The path from an earlier reshape that gave the batch's size to some other axis."""
        path: list[Value] = []
        while (step := self._record.producer(value)) and not self._layouts(value, leak, True):
            path.append(value)
            if not step.operands:
                return []
            value = step.operands[0]
        path.reverse()
        for index, merged in enumerate(path):
            step = self._record.producer(merged)
            if step and step.op in RESHAPES and self._size in shape_of(merged)[:2]:
                return path[index:-1]
        return []

    def _after_padding(self, path: list[Value]) -> list[Value]:
        """Padding hides where the positions lie, but what leaks is the window that reads it."""
        ops = [step.op if (step := self._record.producer(value)) else "" for value in path]
        if ops[0] not in {"pad", *CONCATENATIONS} or self._size in shape_of(path[0]):
            return path
        return path[next((i for i, op in enumerate(ops) if i and op not in REARRANGING), 0) :]


def outputs_text(indices: Sequence[int]) -> str:
    """As in: output 0 or 2."""
    return f"output {listed(map(str, indices), 'or')}"


def _batch_hint(step: Step | None) -> str:
    if step is None:
        return ""
    if step.op in RESHAPES:
        return "A reshape does not move axes. Use `transpose` or `permute` first."
    if step.op in RECURRENT or step.op == "multi_head_attention_forward":
        return "It takes the batch for the sequence. Check `batch_first`."
    return train_mode_hint(step) if "norm" in step.op else ""
