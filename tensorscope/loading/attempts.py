"""Whether a call's NumPy arrays reach the model as they are, or as tensors.

A call is tried one way. Only if it fails for want of the other is it tried that way too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorscope.errors import ReplayError
from tensorscope.loading.array_errors import wants_array, wants_tensor
from tensorscope.loading.arrays import as_tensor
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened
from tensorscope.record.steps import Gap
from tensorscope.replay.isolated_run import isolated_run
from tensorscope.replay.object_kinds import Kind
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.replay.state import FOR_A_RERUN, State
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import Arguments, mapped

CONVERTED = "The NumPy arrays were converted to tensors"
CONVERTED_FOR_STEPS = f"{CONVERTED}, since no torch op ran on them. The output is the same."
NO_OP = Gap("skipped", "No torch op ran on the NumPy arrays, so nothing was checked.")


class Attempt(NamedTuple):
    """How one try at a call ended, and after how many steps."""

    error: BaseException | None
    steps: int
    output: Any

    @property
    def ran_no_op(self) -> bool:
        return self.error is None and not self.steps

    def reproduces(self, other: "Attempt") -> bool:
        """Whether torch ops gave the output that `other` has as arrays, rounding aside."""
        ours, theirs = (
            mapped(x.output, (np.ndarray, np.generic), _comparable) for x in (self, other)
        )
        try:
            torch.testing.assert_close(
                ours, theirs, equal_nan=True, check_device=False, check_dtype=False
            )
        except Exception:  # also for what it cannot compare
            return False
        return self.error is None and self.steps > 0


@dataclass(frozen=True)
class Plan:
    """In which order a call is tried with arrays and with tensors.

    Attributes:
        tensors_first: The scope has a dtype or a device that an array cannot have.
        off_cpu: The model is on a device, to which only a tensor can follow it.
    """

    tensors_first: bool
    off_cpu: bool

    def needs_second(self, first: Attempt) -> bool:
        error = first.error
        if self.tensors_first:
            return isinstance(error, TypeError | AttributeError)
        is_misplaced = isinstance(error, RuntimeError) and "device" in message_of(error)
        return wants_tensor(error) or (self.off_cpu and is_misplaced)

    def accepts_second(self, second: Attempt) -> bool:
        """It does unless the second try failed for want of what the first had."""
        return not (wants_tensor if self.tensors_first else wants_array)(second.error)

    @property
    def first_note(self) -> str:
        return f"{CONVERTED}, for the scope's dtype or device." if self.tensors_first else ""

    def second_note(self, first: Attempt) -> str:
        assert first.error is not None
        message = shortened(message_of(first.error).partition("\n")[0], 200).rstrip(".")
        failure = f"{type(first.error).__name__}: {message}".removesuffix(": ")
        if self.tensors_first:
            return (
                "The NumPy arrays did not get the scope's dtype or device. As tensors, they made "
                f"the call raise {failure}."
            )
        return f"{CONVERTED}. As arrays, they made the call raise {failure}."


def isolated_attempt(model: Callable[..., Any], arguments: Arguments) -> Attempt | None:
    """Try a call, and leave everything as it was. None if it does what cannot be undone."""
    error = output = None
    try:
        with isolated_run(names=model, purpose="replay") as run:
            try:
                output = run.call(CallSnapshot.take(model, *arguments))
            except Exception as raised:
                error = raised
    except ReplayError:
        return None
    return Attempt(error, len(run.record.steps), output)


def advances_iterator(model: Callable[..., Any], arguments: Arguments) -> bool:
    """Whether the call takes from an iterator. Only if it can reach one is it run to find out."""
    state = State(FOR_A_RERUN, lambda tensor, is_buffer: tensor)
    with no_torch_function():
        state.include(model, list(arguments[0]), arguments[1])
    has_iterator = any(x.kind is Kind.ITERATOR for x in state.resources)
    return has_iterator and isolated_attempt(model, arguments) is None


def _comparable(value: Any) -> Any:
    return as_tensor(np.asarray(value)) if value.dtype.char in "?bBhHiIlLqQefdFD" else value
