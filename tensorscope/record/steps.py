"""What the tracer writes down: values, steps and module calls.

The tracer makes one of each per op, and a frozen dataclass takes three times as long to build,
so these are mutable. Only `tracing/` writes to them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch


class Statistics(NamedTuple):
    """A tensor in six numbers. The first four cover its finite elements, NaN if it has none."""

    min: float
    max: float
    mean: float
    std: float
    nan: int
    inf: int

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)


@dataclass(frozen=True, slots=True)
class Site:
    """A line of the user's program or of a library, outside torch.

    Sites are equal if they are the same expression, however it was reached.

    Attributes:
        code: With `offset`, it leads to the exact expression.
        node: The node of an ONNX file, if the line was generated for one.
        in_library: Whether the user installed this code, as opposed to writing it.
        caller: The next site up the stack. It is kept at least as far as the user's own line, and
            for steps and module calls as far as the line that began the run.
        starts_run: Whether it is the call of Tensorscope itself, which leads to every step alike.
        indirect: Whether torch's Python code, such as `vmap`, or the start of the run stood between
            this line and the op, module or function that it led to. What that returned need not be
            what the line got.
    """

    file: str
    line: int
    code: CodeType | None = None
    offset: int = 0
    node: str = ""
    in_library: bool = field(default=False, compare=False)
    caller: Site | None = field(default=None, compare=False, repr=False)
    starts_run: bool = field(default=False, compare=False, kw_only=True)
    indirect: bool = field(default=False, compare=False, kw_only=True)

    @property
    def own(self) -> Site:
        """The innermost line on the path that the user wrote, or `NOWHERE`."""
        site: Site | None = self
        while site is not None and site.in_library:
            site = site.caller
        return site or NOWHERE

    @property
    def shown(self) -> Site:
        """The line that a view leads with: the user's own, or this one if there is none."""
        return own if (own := self.own).file else self

    def path(self) -> Iterator[Site]:
        """This site, then its callers from the inside out."""
        site: Site | None = self
        while site is not None:
            yield site
            site = site.caller


@dataclass(frozen=True, slots=True)
class Excerpt(Site):
    """A site that carries its own line, for where the file is missing or has changed."""

    label: str = ""  # the file's short name, or a notebook cell's
    text: str = ""


NOWHERE = Site("", 0)
NO_KEYWORDS: dict[str, Any] = {}  # shared, and never written to


@dataclass(slots=True, eq=False)
class Value:
    """One tensor at one moment. Writing to a tensor makes a new value."""

    shape: tuple[int, ...] | None  # None for a ragged tensor
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] | None  # None unless the layout is strided
    step: int | None = None  # the step that made it; None if it came from outside
    position: int | None = None  # among that step's outputs, if it is one of them
    stats: Statistics | None = None
    origin: str = ""  # from outside: "input", "parameter", "buffer", or "" if unknown
    name: str = ""  # from outside: its path among the inputs or in the model
    before: Value | None = None  # what it was until a write through another view, or a replacement
    replaced_at: str = ""  # the hook point at which the user put it in place of `before`
    across_vmap: Value | None = None  # the same elements outside `vmap`, or inside it
    unwritten: bool = False  # some elements may still be whatever `empty` found in memory
    # An accelerator left it without statistics. What is known instead: it has "nan", else "inf",
    # is "finite", or nothing is, since it was "in transit" or the device was "out of memory".
    uncounted: str = ""
    checksum: int = 0  # of one that came from NumPy in the course of the run

    @property
    def numel(self) -> int:
        return math.prod(self.shape or ())

    @property
    def can_be_nan(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def has_nan(self) -> bool:
        """Whether it was measured, and had one."""
        return self.uncounted == "nan" if self.stats is None else self.stats.nan > 0

    @property
    def is_nonfinite(self) -> bool:
        """Whether it was measured, and had a NaN or inf."""
        return self.uncounted in ("nan", "inf") if self.stats is None else not self.stats.finite

    @property
    def repeatable(self) -> Statistics | None:
        """The statistics that a second run has to match."""
        return None if self.unwritten else self.stats

    def history(self) -> Iterator[Value]:
        """This value, then each one that it took over from."""
        value: Value | None = self
        while value is not None:
            yield value
            value = value.before


@dataclass(frozen=True, slots=True)
class Opaque:
    """Stands for an argument that is too large or too lively to keep."""

    kind: str
    checksum: int = field(default=0, compare=False, repr=False)  # of an array or a long list


# What a call returned. A tuple stands for a list too, and a dict for whatever names its members.
Returned = Value | Opaque | tuple["Returned", ...] | dict[str, "Returned"]


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module. Its steps are `range(start, stop)`."""

    path: str
    kind: str  # the class name; empty for a traced function, which is no module
    parent: ModuleCall | None
    training: bool
    builtin: bool  # its forward is torch's own, so its steps carry the caller's line
    start: int
    stop: int | None = None
    site: Site = NOWHERE  # its caller's own, if that is one of torch's modules
    args: tuple[Any, ...] = ()  # as for a step; kept if it failed, or is builtin in a user's line
    kwargs: Mapping[str, Any] = field(default_factory=lambda: NO_KEYWORDS)
    output: Value | None = None  # the first tensor returned
    returned: Returned | None = None  # all of it; None if it failed, and in a file
    failed: bool = True  # until it returns
    seconds: float = 0.0

    @property
    def operands(self) -> list[Value]:
        """The tensors among the arguments that were kept."""
        return _values_in((self.args, tuple(self.kwargs.values())))

    def stack(self) -> list[ModuleCall]:
        """The calls that were open, from the outermost to this one."""
        calls = [self]
        while (parent := calls[-1].parent) is not None:
            calls.append(parent)
        return calls[::-1]


@dataclass(slots=True, eq=False)
class Step:
    """One op as the user wrote it. In `args` and `kwargs` a `Value` stands for each tensor."""

    index: int
    op: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Value]
    call: ModuleCall | None
    site: Site
    outputs: tuple[Value, ...] = ()
    seconds: float = 0.0
    failed: bool = False
    first_node: int = 0  # its autograd nodes have the sequence numbers from this one
    stop_node: int = 0  # up to this one
    allocated: int | None = None  # the bytes in tensors on its GPU just afterwards
    memory: int | None = None  # as a file has it; `memory_of` works it out for any step

    @property
    def module(self) -> str:
        return self.call.path if self.call else ""

    @property
    def sources(self) -> tuple[int, ...]:
        """The steps whose results this one read, including writes through other views."""
        steps: set[int] = set()
        for value in self.operands:
            for version in (value, value.before):
                if version is not None and version.step is not None:
                    steps.add(version.step)
        return tuple(sorted(steps))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """An argument, whether it was given by position or by keyword."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


GapKind = Literal[
    "interrupted",
    "stopped",
    "truncated",
    "crashed",
    "skipped",
    "unreadable",
    "uncalled",
    "eager",
    "missing",
    "no-gradients",
    "short",
]


@dataclass(frozen=True, slots=True)
class Gap:
    """A part of a run that was not checked. It changes the verdict, where a note would not.

    Attributes:
        kind: How the run ended early ("interrupted", "stopped" or "truncated"), what became of a
            check ("crashed", "skipped" or "unreadable"), or what there was none of: a call of the
            model ("uncalled"), a rank's file ("missing") or an optimizer step ("no-gradients").
            "eager" is for compiled code that did not run as compiled, and "short" for a loop
            with too few updates.
        text: A sentence that says what was left out, and why.
    """

    kind: GapKind
    text: str


@dataclass(eq=False)
class Record:
    """Everything that was seen in one run."""

    steps: list[Step] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)  # what the outermost calls returned
    notes: list[str] = field(default_factory=list)  # what could not be seen or kept
    seconds: float = 0.0  # the model's own, without the tracer's
    complete: bool = True  # False once the step limit has stopped the recording
    suspended: bool = False  # while a debugger holds the run paused
    opened: set[tuple[int, str]] = field(default_factory=set)  # composites shown op by op
    gaps: list[Gap] = field(default_factory=list)  # what was not checked

    def producer(self, value: Value) -> Step | None:
        """The step that made this value; None if it came from outside."""
        return None if value.step is None else self.steps[value.step]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add_gap(self, gap: Gap) -> None:
        if gap not in self.gaps:
            self.gaps.append(gap)


def _values_in(argument: object) -> list[Value]:
    if isinstance(argument, tuple | list):
        return [value for item in argument for value in _values_in(item)]
    return [argument] if isinstance(argument, Value) else []
