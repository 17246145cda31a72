"""One side's run in outline, the same for PyTorch and ONNX. It holds no activation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from tensorscope.record.graph import Attribute
from tensorscope.record.steps import NOWHERE, Site, Statistics
from tensorscope.tracing.statistics import statistics


@dataclass(eq=False)
class Point:
    """One tensor at one moment."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    stats: Statistics | None  # None if its elements cannot be read, or mean nothing
    maker: Operation | None = None  # None for an input
    name: str = ""  # in an ONNX file
    writable: bool = False  # its memory is the run's own, so it can be steered
    readers: list[Operation] = field(default_factory=list)

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def time(self) -> int:
        return self.maker.index if self.maker else -1


@dataclass(eq=False)
class Weight:
    name: str  # as in a state dict; empty if it has none
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @functools.cached_property
    def stats(self) -> Statistics | None:
        return statistics(self.read())


@dataclass(eq=False)
class Call:
    """A module call, a scope of an ONNX file, or the whole run."""

    path: str
    kind: str = ""
    parent: Call | None = None
    training: bool = False
    inputs: dict[str, Point] = field(default_factory=dict)
    outputs: dict[str, Point] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)  # those of its children too

    def outwards(self) -> Iterator[Call]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class Operation:
    """A step, or a node."""

    index: int
    name: str
    call: Call
    site: Site = NOWHERE
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    inputs: list[Point] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    outputs: list[Point] = field(default_factory=list)
    node: str = ""  # its name in an ONNX file
    tensor_cores: bool = False  # a GPU may have rounded its float32 operands to TF32


@dataclass(frozen=True)
class Crash:
    error: BaseException
    module: str = ""
    op: str = ""
    step: int | None = None
    site: Site = NOWHERE


@dataclass(eq=False)
class Run:
    name: str
    is_onnx: bool = False
    root: Call = field(default_factory=lambda: Call(""))
    calls: list[Call] = field(default_factory=list)  # each after its parent; without the root
    crash: Crash | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def operations(self) -> list[Operation]:
        return self.root.operations

    def returning(self) -> list[Call]:
        """The calls in the order in which they return."""
        done: list[Call] = []
        running: list[Call] = []
        for call in self.calls:
            while running and running[-1] is not call.parent:
                done.append(running.pop())
            running.append(call)
        return [*done, *reversed(running)]

    def add(self, operation: Operation) -> None:
        for call in operation.call.outwards():
            call.operations.append(operation)
        for point in operation.inputs:
            point.readers.append(operation)


Visit = Callable[[Point, torch.Tensor], None]
