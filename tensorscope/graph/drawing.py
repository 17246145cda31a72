"""The tree of boxes with what is known about each leaf, ready to be summed over any box."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorscope.graph.answers import Measure
from tensorscope.graph.boxes import Box, box_tree
from tensorscope.graph.inlining import inlined
from tensorscope.graph.shape_arithmetic import shape_arithmetic
from tensorscope.record.collector import collector_paused
from tensorscope.record.graph import Attachment, Mark, Node, Port, Structure

ROLES = ("error", "cause", "warning", "path")  # a box shows the first that it has
_ITEM_SIZES = {
    name: dtype.itemsize for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)
}


class IncomingValue(NamedTuple):
    """A value that enters a box."""

    source: int  # a leaf
    port: Port
    is_arithmetic: bool  # it comes from shape arithmetic, or goes only there
    is_on_cause_path: bool  # it lies on the way from a cause to its finding


class Drawing:
    """A graph as a tree of boxes, with its marks placed on them."""

    @collector_paused()
    def __init__(self, structure: Structure, marks: Sequence[Mark]) -> None:
        self.flat = inlined(structure)
        names = {mark.name for mark in marks}
        self.root, self.leaves = box_tree(self.flat, names)
        self.nodes: list[Node] = [leaf.node for leaf in self.leaves if leaf.node]
        self.producers = {
            port.name: (index, port) for index, x in enumerate(self.nodes) for port in x.outputs
        }
        hidden = shape_arithmetic(self.flat, names)
        self.is_arithmetic = [
            x.name in hidden and leaf.kind not in ("input", "output")
            for x, leaf in zip(self.nodes, self.leaves, strict=True)
        ]
        self.marks: dict[Box, list[Mark]] = {}
        self.roles_inside: dict[Box, set[str]] = {}
        for mark in marks:
            box = self.named.get(mark.name)
            if box is not None and mark.role in ROLES:
                self.marks.setdefault(box, []).append(mark)
            while box is not None and mark.role not in self.roles_inside.setdefault(box, set()):
                self.roles_inside[box].add(mark.role)
                box = box.parent

    @functools.cached_property
    def named(self) -> dict[str, Box]:
        """By the name of a node, else of a cluster, else of an input."""
        pairs = list(zip(self.nodes, self.leaves, strict=True))
        return (
            {node.name: leaf for node, leaf in pairs if leaf.kind == "input"}
            | {box.cluster.name: box for box in self.root.walk() if box.cluster}
            | {node.name: leaf for node, leaf in pairs if leaf.kind in ("node", "cluster")}
        )

    def role(self, box: Box) -> str:
        roles = self.roles_inside.get(box, ())
        return next((role for role in ROLES if role in roles), "")

    def is_all_arithmetic(self, box: Box) -> bool:
        return all(self.is_arithmetic[box.start : box.stop])

    def reads(self, box: Box) -> list[IncomingValue]:
        """Each value from outside the box, once."""
        found: dict[str, IncomingValue] = {}
        start, stop, hidden = box.start, box.stop, self.is_arithmetic
        for index in range(start, stop):
            for name in self.nodes[index].inputs:
                producer = self.producers.get(name)
                if producer is None or start <= producer[0] < stop:
                    continue
                is_arithmetic = hidden[index] or hidden[producer[0]]
                is_on_cause_path = self._share_a_finding(producer[0], index)
                if earlier := found.get(name):
                    is_arithmetic &= earlier.is_arithmetic
                    is_on_cause_path |= earlier.is_on_cause_path
                found[name] = IncomingValue(*producer, is_arithmetic, is_on_cause_path)
        return list(found.values())

    def results(self, box: Box) -> Iterator[Port]:
        """The values that leave the box. For a leaf, all that it makes."""
        for node in self.nodes[box.start : box.stop]:
            for port in node.outputs:
                first, last = self._readers.get(port.name, (box.start, box.start))
                if box.node or first < box.start or last >= box.stop:
                    yield port

    def stored(self, box: Box) -> list[Attachment]:
        nodes = self.nodes[box.start : box.stop]
        return list({x.name: x for node in nodes for x in node.tensors}.values())

    def measures(self, box: Box) -> dict[Measure, float]:
        """What the box can be coloured by. What is not known is left out."""
        nodes = self.nodes[box.start : box.stop]
        stats = [node.stats for node in nodes if node.stats]
        # Token ids and positions would tower over the activations.
        real = (x.stats for x in nodes if x.stats and x.outputs and "float" in x.outputs[0].dtype)
        sizes = [max(x.max, -x.min) for x in real if not math.isnan(x.max)]
        seconds = [node.seconds for node in nodes if node.seconds is not None]
        costs = [node.costs for node in nodes if node.costs]
        errors = [
            x.error if math.isfinite(x.error) else math.inf for x in nodes if x.error is not None
        ]
        found: dict[Measure, float | None] = {
            "error": max(errors, default=None),
            "magnitude": max(sizes, default=None),
            "nonfinite": sum(x.nan + x.inf for x in stats) if stats else None,
            "seconds": sum(seconds) if seconds else None,
            "backward_seconds": _total(costs, "backward_seconds"),
            "flops": _total(costs, "flops"),
            "saved_bytes": _total(costs, "saved_bytes"),
            "memory": sum(map(_memory, nodes)) or None,
            "parameters": sum(x.elements for x in self.stored(box) if x.category == "parameter"),
        }
        known = {name: x for name, x in found.items() if x is not None}
        return {name: x for name, x in known.items() if name == "error" or abs(x) < 1e308}

    @functools.cached_property
    def _readers(self) -> dict[str, tuple[int, int]]:
        """The first and last leaf to read each port."""
        readers: dict[str, tuple[int, int]] = {}
        for index, node in enumerate(self.nodes):
            for name in node.inputs:
                readers[name] = readers.get(name, (index,))[0], index
        return readers

    def _share_a_finding(self, source: int, target: int) -> bool:
        findings = {mark.finding for mark in self.marks.get(self.leaves[source], ())}
        return any(mark.finding in findings for mark in self.marks.get(self.leaves[target], ()))


def _total(costs: Sequence[Mapping[str, float]], name: str) -> float | None:
    return sum(x.get(name, 0) for x in costs) if costs and name in costs[0] else None


def _memory(node: Node) -> int:
    if node.memory is not None:
        return node.memory
    return sum(_bytes(port) for port in node.outputs if not port.dynamic)


def _bytes(port: Port) -> int:
    sizes = (size for size in port.shape or () if isinstance(size, int))
    return math.prod(sizes) * _ITEM_SIZES.get(port.dtype, 0)
