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
class Activation:
    """One tensor at one moment."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    stats: Statistics | None  # None if its elements cannot be read, or mean nothing
    producer: Operation | None = None  # None for an input
    name: str = ""  # in an ONNX file
    writable: bool = False  # its memory is the run's own, so it can be steered
    consumers: list[Operation] = field(default_factory=list)

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def step(self) -> int:
        return self.producer.index if self.producer else -1


@dataclass(eq=False)
class UsedWeight:
    name: str  # as in a state dict; empty if it has none
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @functools.cached_property
    def stats(self) -> Statistics | None:
        return statistics(self.read())


@dataclass(eq=False)
class OutlineCall:
    """A module call, a scope of an ONNX file, or the whole run."""

    path: str
    kind: str = ""
    parent: OutlineCall | None = None
    training: bool = False
    inputs: dict[str, Activation] = field(default_factory=dict)
    outputs: dict[str, Activation] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)  # those of its children too

    def with_parents(self) -> Iterator[OutlineCall]:
        call: OutlineCall | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class Operation:
    """A step, or a node."""

    index: int
    name: str
    call: OutlineCall
    site: Site = NOWHERE
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    inputs: list[Activation] = field(default_factory=list)
    weights: list[UsedWeight] = field(default_factory=list)
    outputs: list[Activation] = field(default_factory=list)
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
class RunOutline:
    name: str
    is_onnx: bool = False
    root: OutlineCall = field(default_factory=lambda: OutlineCall(""))
    calls: list[OutlineCall] = field(
        default_factory=list
    )  # each after its parent; without the root
    crash: Crash | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def operations(self) -> list[Operation]:
        return self.root.operations

    def in_return_order(self) -> list[OutlineCall]:
        """The calls in the order in which they return."""
        done: list[OutlineCall] = []
        running: list[OutlineCall] = []
        for call in self.calls:
            while running and running[-1] is not call.parent:
                done.append(running.pop())
            running.append(call)
        return [*done, *reversed(running)]

    def add(self, operation: Operation) -> None:
        for call in operation.call.with_parents():
            call.operations.append(operation)
        for activation in operation.inputs:
            activation.consumers.append(operation)


Visit = Callable[[Activation, torch.Tensor], None]
