"""One side's run as a linked graph, the same for PyTorch and ONNX. It holds no tensor's elements.

A `Structure` names what each op reads. Matching walks the dataflow both ways and needs what a run
showed of every tensor, so the outline adds those links and facts to the structure's nodes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from tensorscope.record.graph import Attribute, Node, Structure
from tensorscope.record.steps import NOWHERE, Gap, Site, Statistics
from tensorscope.tracing.statistics import statistics


@dataclass(eq=False)
class Activation:
    """A tensor that a run takes or computes. Writing to it makes a new activation."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    stats: Statistics | None  # None if its elements cannot be read, or mean nothing
    producer: Operation | None = None  # None for an input
    name: str = ""  # in an ONNX file
    writable: bool = False  # its memory is the run's own, so it can be overwritten
    consumers: list[Operation] = field(default_factory=list)
    text: str | None = None  # if its elements are the bytes of a string that the model returned

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def step(self) -> int:
        return self.producer.index if self.producer else -1


@dataclass(eq=False)
class UsedWeight:
    """A parameter, buffer or constant that an op reads."""

    name: str  # as in a state dict; empty if it has none
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    step: float | None = None  # if `read` dequantises it: its largest scale, or NaN

    @functools.cached_property
    def stats(self) -> Statistics | None:
        return statistics(self.read())


@dataclass(frozen=True)
class Rounding:
    """An op's quantisation of one tensor.

    Attributes:
        tensor: An activation as it is before the rounding, or a weight after it, where known.
        step: The largest scale. NaN if it is chosen in each run, or the format is floating.
        low: The least number that it can hold, if one stored scale serves the whole tensor.
    """

    role: Literal["input", "weight", "output"]
    format: str  # such as "int8"
    bits: int
    tensor: Activation | UsedWeight | None = None
    step: float = math.nan
    low: float = -math.inf
    high: float = math.inf
    is_per_tensor: bool = True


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
    """A node of the structure that ran, with what it read and made."""

    index: int
    node: Node
    call: OutlineCall
    site: Site
    inputs: list[Activation]
    weights: list[UsedWeight]
    outputs: list[Activation] = field(default_factory=list)
    is_custom: bool = False  # an autograd function with a backward of its own
    tensor_cores: bool = False  # a GPU may have rounded its float32 operands to TF32
    roundings: list[Rounding] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.node.op

    @property
    def attributes(self) -> Mapping[str, Attribute]:
        return self.node.attributes


@dataclass(frozen=True)
class Crash:
    """A side's exception, and where it was raised."""

    error: BaseException
    module: str = ""
    op: str = ""
    step: int | None = None
    site: Site = NOWHERE


@dataclass(eq=False)
class RunOutline:
    """What one side did, in the form that the two sides are matched in.

    Attributes:
        calls: Each after its parent, and without the root.
        gap: Why the record ends before the run did, if not by a crash.
        in_objects: The outputs that sit in an object beside the main ones, as in a KV cache.
        is_compiled: Some ops belong to `torch.compile`d code, which ran eagerly for the outline.
        is_fusable: It has attention layers that torch may run as one kernel.
        settings: Gives an op's attributes; for a node, with its defaults and small constants.
    """

    name: str
    structure: Structure
    is_onnx: bool = False
    root: OutlineCall = field(default_factory=lambda: OutlineCall(""))
    calls: list[OutlineCall] = field(default_factory=list)
    crash: Crash | None = None
    gap: Gap | None = None
    notes: list[str] = field(default_factory=list)
    in_objects: set[str] = field(default_factory=set)
    is_compiled: bool = False
    is_fusable: bool = False
    settings: Callable[[Operation], Mapping[str, Attribute]] = operator.attrgetter("attributes")

    @property
    def operations(self) -> list[Operation]:
        return self.root.operations

    @property
    def inputs(self) -> dict[str, Activation]:
        """The tensors that the model was called with. A module is the first of `calls`."""
        return self.root.inputs or next((x.inputs for x in self.calls if not x.path), {})

    @property
    def is_quantised(self) -> bool:
        return any(x.roundings for x in self.operations)

    @property
    def ends_early(self) -> bool:
        return bool(self.crash or self.gap)

    def output_name(self, label: str) -> str:
        """What a row calls the output under this label."""
        is_sole = (
            label not in self.in_objects and len(self.root.outputs) == len(self.in_objects) + 1
        )
        return "output" if is_sole else f"output{label}"

    def in_return_order(self) -> list[OutlineCall]:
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
        for operand in operation.inputs:
            operand.consumers.append(operation)
