"""Runs the model for a probe, each time from the state that the user left it in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tensorscope.checks.guard import is_check_crash
from tensorscope.checks.operands import widened
from tensorscope.checks.probing.array_inputs import with_arrays
from tensorscope.checks.probing.fingerprints import Fingerprints, is_plain
from tensorscope.checks.probing.first_use import IteratorCopy, IteratorRefused, ProbeIsolation
from tensorscope.checks.probing.no_noise import NoRejectionMode
from tensorscope.checks.probing.rounding import Reference, changed_elements
from tensorscope.checks.probing.sampling import SameDraws
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened
from tensorscope.record.steps import ModuleCall, Record
from tensorscope.replay.isolated_run import IsolatedRun, silence_warnings
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.internals import function_modes, set_function_modes
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.tracer import Tracer


class TrialError(Exception):
    """An experiment could not be made. The message is a clause that says why."""


class NotApplicableError(Exception):
    """The model has nothing for an experiment to check."""


@dataclass(frozen=True)
class Call:
    """One traced call, with the copies of the arguments that the model got and may have changed."""

    record: Record
    arguments: Arguments
    output: Any


@dataclass(frozen=True)
class Trial:
    """What is kept of one run. An output is None if its elements cannot be compared."""

    prints: Fingerprints
    outputs: list[torch.Tensor | None]

    @classmethod
    def of(cls, prints: Fingerprints, output: Any) -> "Trial":
        return cls(prints, [comparable(x) for x in main_tensors(output)])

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
        iterators: The stand-ins for those that the model or the arguments hold.
    """

    model: Callable[..., Any]
    root: torch.nn.Module | None
    arguments: Arguments
    record: Record
    base: Trial
    budget: int
    iterators: Sequence[IteratorCopy]

    @property
    def has_float64(self) -> bool:
        """Apple's GPUs have not."""
        return all(x.device.type != "mps" for x in self.record.results)

    def once(self, arguments: Arguments, prints: Fingerprints | None = None) -> Trial:
        """Run from the same state and random numbers as the first run."""
        with self.isolation() as isolation:
            return self._trial(arguments, prints or Fingerprints(), isolation)

    def steadily(self, arguments: Arguments, prints: Fingerprints) -> Trial:
        """As `once`, but how many random numbers a step uses does not depend on its operands."""
        with self.isolation() as isolation:
            call = self.call(arguments, isolation, [prints], [NoRejectionMode()])
            return Trial.of(prints, call.output)

    def twice(
        self, first: Fingerprints, second: Fingerprints, draws: SameDraws
    ) -> tuple[Trial, Trial]:
        """The second run follows straight after the first, as the user's own next call would."""
        noter, repeater = draws.observers()
        with self.isolation() as isolation:
            state = np.random.get_state()
            before = self._trial(self.arguments, first, isolation, noter)
            if draws.numpy:
                np.random.set_state(state)
            return before, self._trial(self.arguments, second, isolation, repeater)

    def check(self, arguments: Arguments) -> None:
        """Raise a `TrialError` if the model refuses these arguments."""
        with self.isolation() as isolation:
            self.call(arguments, isolation)

    def new_reference(self) -> Reference:
        return Reference(self.base.prints, self.budget)

    def isolation(self) -> Isolation:
        """For the `with` block of one or more calls."""
        return ProbeIsolation(self.iterators)

    def call(
        self,
        arguments: Arguments,
        isolation: Isolation,
        observers: Sequence[Observer] = (),
        modes: Sequence[TorchFunctionMode] = (),
        target: Callable[..., Any] | None = None,
    ) -> Call:
        """Make a traced call, from the state that the block's earlier calls have left.

        Args:
            arguments: The model gets copies.
            isolation: Whose block is running.
            observers: They take part in the call.
            modes: They get each op after the tracer, so the record does not show what they do.
            target: What to call in place of the model.

        Raises:
            TrialError: If the call raises.
        """
        catcher = _ArgumentCatcher()
        tracer = Tracer(Names(self.root), None, [isolation, catcher, *observers])
        silence_warnings(isolation.undo)  # the first run has shown them
        snapshot = CallSnapshot.take(target or self.model, *with_arrays(arguments))
        try:
            with UndoStack() as undo:
                undo.callback(set_function_modes, function_modes())
                set_function_modes([*function_modes(), *modes])
                output = IsolatedRun(isolation, tracer).call(snapshot)
        except (Exception, IteratorRefused) as error:
            if is_check_crash(error):
                raise
            message = shortened(message_of(error), 200).rstrip(".")
            raise TrialError(f"the model raised {type(error).__name__}: {message}") from None
        finally:
            tracer.flow.forget()
            for gap in tracer.record.gaps:
                self.record.add_gap(gap)
        return Call(tracer.record, catcher.arguments, output)

    def _trial(
        self, arguments: Arguments, prints: Fingerprints, isolation: Isolation, *others: Observer
    ) -> Trial:
        return Trial.of(prints, self.call(arguments, isolation, [*others, prints]).output)


def comparable(output: torch.Tensor) -> torch.Tensor | None:
    """A real copy of an output, or None if its elements cannot be read."""
    real = as_real(output.detach())
    return widened(real).clone() if is_plain(real) else None


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs of reals, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class _ArgumentCatcher(Observer):
    def __init__(self) -> None:
        self.arguments: Arguments = (), {}

    def before_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> None:
        self.arguments = arguments
