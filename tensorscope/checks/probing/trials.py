"""Runs the model for a probe, each time from the state that the user left it in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.checks.guard import is_check_crash
from tensorscope.checks.operands import widened
from tensorscope.checks.probing.array_inputs import with_arrays
from tensorscope.checks.probing.fingerprints import Fingerprints, is_plain
from tensorscope.checks.probing.rounding import Reference, changed_elements
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened
from tensorscope.record.steps import Record
from tensorscope.replay.isolated_run import IsolatedRun, silence_warnings
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.tracer import Tracer


class TrialError(Exception):
    """An experiment could not be made. The message is a clause that says why."""


@dataclass(frozen=True)
class Trial:
    """What is kept of one run. An output is None if its elements cannot be compared."""

    prints: Fingerprints
    outputs: list[torch.Tensor | None]

    @classmethod
    def of(cls, prints: Fingerprints, output: Any) -> "Trial":
        tensors = (x.detach() for x in main_tensors(output))
        reals = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors)
        return cls(prints, [widened(x).clone() if is_plain(x) else None for x in reals])

    def shape(self, index: int) -> tuple[int, ...]:
        """The shape of an output; () if there is no such output, or it cannot be compared."""
        output = self.outputs[index] if index < len(self.outputs) else None
        return () if output is None else tuple(output.shape)

    def changed_outputs(
        self, other: "Trial", kernels: int = 0
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """For each output that can be compared, its number and its `changed_elements`."""
        for index, (ours, theirs) in enumerate(zip(self.outputs, other.outputs, strict=False)):
            if ours is not None and theirs is not None and ours.shape == theirs.shape:
                yield index, changed_elements(ours, theirs, kernels)


@dataclass(frozen=True)
class TrialRunner:
    """Repeats the call that is being probed.

    Attributes:
        arguments: Those of the call, with an `ArrayInput` for each array.
        record: The record of the first run, which also gets the gaps.
        base: That run as a trial.
        budget: How many bytes a reference may keep.
    """

    model: Callable[..., Any]
    root: torch.nn.Module | None
    arguments: Arguments
    record: Record
    base: Trial
    budget: int

    def once(self, arguments: Arguments, prints: Fingerprints | None = None) -> Trial:
        """Run from the same state and random numbers as the first run."""
        with Isolation() as isolation:
            return self._run(arguments, prints or Fingerprints(), isolation)

    def twice(self, first: Fingerprints, second: Fingerprints) -> tuple[Trial, Trial]:
        """The second run follows straight after the first, as the user's own next call would."""
        with Isolation() as isolation:
            before = self._run(self.arguments, first, isolation)
            return before, self._run(self.arguments, second, isolation)

    def new_reference(self) -> Reference:
        return Reference(self.base.prints, self.budget)

    def _run(self, arguments: Arguments, prints: Fingerprints, isolation: Isolation) -> Trial:
        tracer = Tracer(Names(self.root), None, [isolation, prints])
        silence_warnings(isolation.undo)  # the first run has shown them
        snapshot = CallSnapshot.take(self.model, *with_arrays(arguments))
        try:
            output = IsolatedRun(isolation, tracer).call(snapshot)
        except Exception as error:
            if is_check_crash(error):
                raise
            message = shortened(message_of(error), 200).rstrip(".")
            raise TrialError(f"the model raised {type(error).__name__}: {message}") from None
        finally:
            tracer.flow.forget()
            for gap in tracer.record.gaps:
                self.record.add_gap(gap)
        return Trial.of(prints, output)
