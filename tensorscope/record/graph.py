"""A model's structure as plain data, the same whether it came from a run or from a file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorscope.record.steps import Statistics

# A string is a symbolic size, such as "batch". A shape of None has no known rank.
Shape: TypeAlias = tuple[int | str | None, ...] | None


@dataclass(frozen=True, slots=True)
class Port:
    """A value that flows along edges. Its name is unique across a graph and its subgraphs."""

    name: str
    shape: Shape = None
    dtype: str = ""  # as torch spells it, without the prefix; empty if unknown

    @property
    def dynamic(self) -> bool:
        return self.shape is None or not all(isinstance(size, int) for size in self.shape)


@dataclass(frozen=True, slots=True)
class Attachment:
    """A stored tensor, described without its elements unless it is a small constant."""

    name: str
    category: str  # "parameter", "buffer" or "constant"
    shape: Shape
    dtype: str
    bytes: int
    location: str = ""  # a device, "inline", or the name of an external data file
    summary: Statistics | None = None
    values: str = ""  # of a small constant of an ONNX file, as in "[0, -1, 64]"

    @property
    def elements(self) -> int:
        return math.prod(size if isinstance(size, int) else 0 for size in self.shape or ())


Attribute: TypeAlias = "bool | int | float | str | Attachment | tuple[Attribute, ...] | None"


@dataclass(frozen=True, slots=True)
class Node:
    """One op. Edges are not stored: they follow from the names of `inputs` and `outputs`."""

    name: str  # unique across a graph and its subgraphs
    op: str
    cluster: str = ""  # the name of the innermost cluster; empty at the top
    inputs: tuple[str, ...] = ()  # ports; what it reads of stored tensors is in `tensors`
    outputs: tuple[Port, ...] = ()
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    tensors: tuple[Attachment, ...] = ()
    subgraphs: Mapping[str, Structure] = field(default_factory=dict)  # by role: "then_branch"
    metadata: Mapping[str, str] = field(default_factory=dict)
    step: int | None = None  # these four only in the graph of a run
    seconds: float | None = None
    stats: Statistics | None = None  # of the first output
    memory: int | None = None  # the bytes that its outputs took: none for a view
    error: float | None = None  # in the graph of a comparison, its relative error
    costs: Mapping[str, float] = field(default_factory=dict)  # in a profile's, by its columns

    @property
    def dynamic(self) -> bool:
        return any(port.dynamic for port in self.outputs)


@dataclass(frozen=True, slots=True)
class Cluster:
    """One call of a module, or one scope of a file."""

    name: str  # unique: the module's path, and "#2" on its second call
    module: str  # the path that hooks match
    kind: str = ""  # the class name, if it is known
    parent: str = ""  # the name of the enclosing cluster; empty at the top
    step: int | None = None  # in the graph of a run, the step that made its output
    inputs: tuple[str, ...] = ()  # ports; only of a call that raised before its first op


@dataclass(frozen=True, slots=True)
class Mark:
    """One node on the path from a finding's cause to where it showed."""

    name: str  # of a node, else a cluster, else an input; empty if the finding has no place
    role: str  # "error" or "warning" where it showed, "cause" where it began, else "path"
    text: str = ""
    finding: int = 0  # its row in the findings


@dataclass(frozen=True, slots=True)
class Structure:
    """A graph or a subgraph. A subgraph's nodes may read the ports of the enclosing graphs."""

    name: str
    nodes: tuple[Node, ...] = ()  # in an order in which they can run
    clusters: tuple[Cluster, ...] = ()  # each after its parent
    inputs: tuple[Port, ...] = ()
    outputs: tuple[str, ...] = ()  # ports
    parameters: tuple[Attachment, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)

    def with_subgraphs(self) -> Iterator[Structure]:
        """This one, then those at every level inside it."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs.values():
                yield from subgraph.with_subgraphs()
