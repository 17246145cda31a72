"""One run of the model for a probe, and the search for the step to blame."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.checks.probing.fingerprints import (
    Fingerprints,
    Profile,
    changed_elements,
    is_plain,
)
from tensorscope.record.steps import Record, Value
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Arguments, Observer
from tensorscope.tracing.tracer import Tracer


@dataclass(frozen=True)
class Trial:
    prints: Fingerprints
    outputs: list[torch.Tensor]

    @classmethod
    def of(cls, prints: Fingerprints, output: Any) -> "Trial":
        return cls(prints, [tensor.detach().clone() for tensor in main_tensors(output)])

    def changed_outputs(self, other: "Trial") -> Iterator[tuple[int, torch.Tensor]]:
        """For each output that can be compared, its number and where it differs."""
        for index, (ours, theirs) in enumerate(zip(self.outputs, other.outputs, strict=False)):
            if is_plain(ours) and ours.numel() and ours.shape == theirs.shape:
                yield index, changed_elements(ours, theirs)

    def changes(self, other: "Trial", value: Value) -> Profile | None:
        if value.step is None:
            return None
        return self.prints.changes(other.prints, value.step, value.position or 0)


def run_trial(
    model: Callable[..., Any], names: Names, arguments: Arguments, undoer: Observer
) -> Trial:
    prints = Fingerprints()
    tracer = Tracer(names, None, [undoer, prints])
    try:
        with warnings.catch_warnings(action="ignore"):  # the first run has shown them
            tracer.start(sys._getframe())
            output = tracer.run(model, *arguments)
    finally:
        tracer.stop()
        tracer.flow.forget()
    return Trial.of(prints, output)


def first_spoilt(result: Value, record: Record, is_spoilt: Callable[[Value], bool]) -> list[Value]:
    """Walk back from an output through spoilt values. The path from the earliest to the output."""
    reached: dict[Value, Value | None] = {result: None}
    pending = [result]
    while pending:
        value = pending.pop()
        operands = [] if value.step is None else record.steps[value.step].operands
        for earlier in (*operands, *filter(None, [value.before])):
            if earlier.step is not None and earlier not in reached and is_spoilt(earlier):
                reached[earlier] = value
                pending.append(earlier)
    path = [min(reached, key=lambda value: value.step or 0)]
    while (later := reached[path[-1]]) is not None:
        path.append(later)
    return path
