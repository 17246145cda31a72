"""What one file holds."""

import builtins
import functools
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from tensorscope.record.exceptions import message_of
from tensorscope.record.findings import Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.graph import Attachment
from tensorscope.record.steps import Record, Value


@dataclass(frozen=True)
class Provenance:
    """Where in a job a trace was taken."""

    rank: int = 0
    world_size: int = 1
    iteration: int | None = None
    job: str = ""  # the same on all ranks of one watch
    time: float = 0.0  # of the Unix clock
    loss: str = ""  # as text, since JSON has no NaN
    # Where a watched rank first met the fault: "input", "parameter", "forward", "loss", "backward"
    # or "exception". It is "received" if its own passes were finite.
    stage: str = ""
    moment: int = 0  # of that, on a clock that runs alike on all ranks
    findings_only: bool = False  # a watch's findings after `iteration` iterations, and no trace

    @classmethod
    def here(cls) -> Self:
        group = torch.distributed
        if group.is_available() and group.is_initialized():
            return cls(group.get_rank(), group.get_world_size(), time=time.time())
        return cls(time=time.time())


@dataclass(frozen=True)
class Raised:
    """An exception as text."""

    kind: str
    module: str
    base: str  # the nearest built-in class
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        kind = type(error)
        base = next(x for x in kind.__mro__ if getattr(builtins, x.__name__, None) is x)
        text = "".join(traceback.format_tb(error.__traceback__))
        return cls(kind.__name__, kind.__module__, base.__name__, message_of(error), text)

    @property
    def is_interrupt(self) -> bool:
        """Whether it is no `Exception`, as a `KeyboardInterrupt` or a `SystemExit` is not."""
        base = getattr(builtins, self.base, None)
        return isinstance(base, type) and not issubclass(base, Exception)

    def stand_in(self) -> Exception:
        """An exception with that name and message. Nothing that the file names is imported."""
        base = getattr(builtins, self.base, None)
        ordinary = isinstance(base, type) and issubclass(base, Exception)
        if base is None or not ordinary or base is ExceptionGroup:
            base = Exception
        kind: type[Exception] = base
        # Those two do not give back the message that they were made with.
        if self.kind != base.__name__ or issubclass(base, KeyError | UnicodeError):
            members = {"__init__": Exception.__init__, "__str__": Exception.__str__}
            kind = type(self.kind, (base,), {"__module__": self.module, **members})
        error = kind(self.message)
        error.add_note(f"\nIn the run that was saved, it was raised here:\n{self.traceback}")
        return error


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file."""

    value: Value
    read: Callable[[], torch.Tensor]

    @functools.cached_property
    def tensor(self) -> torch.Tensor:
        return self.read()


class KeptTensor(NamedTuple):
    name: str
    on: str
    position: int
    tap: bool
    tensor: torch.Tensor | StoredTensor | None  # None if it did not fit in the budget


class SavedLine(NamedTuple):
    """A line of source, with the shapes that `trace.source` shows at its end."""

    file: str
    label: str
    line: int
    text: str
    shapes: str
    step: int | None


@dataclass(frozen=True)
class Contents:
    name: str
    record: Record
    findings: Sequence[Finding]
    gradients: Gradients | None
    parameters: Sequence[Attachment]
    kept: Sequence[KeptTensor]
    budget: int
    raised: Raised | None
    provenance: Provenance
    lines: Sequence[SavedLine] = ()
