"""The tree that is drawn: clusters, with repeats folded and long runs cut into parts.

Its leaves are numbered depth first, so a box is a range of leaves, and the box that shows an
edge's end is the innermost visible one whose range has that leaf.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tensorscope.graph.repeats import Repeat, repeats_in
from tensorscope.record.graph import Cluster, Node, Structure

MAX_CHILDREN = 150  # more than this take too long to lay out, and are cut into parts
_PART_SIZE = 50
_MIN_FOLDED = 12  # nodes; fewer are easier to read in full
_MAX_DEPTH = 100  # clusters below this depth join the one around them


@dataclass(slots=True, eq=False)
class Box:
    """One rectangle of the drawing.

    `kind` is "node", "input", "output", "cluster", or for a group "repeat", "unit" or "part".
    A leaf has a `node`. The cluster of a layer with one op is a leaf, and has both.
    """

    kind: str
    node: Node | None = None
    cluster: Cluster | None = None
    children: Sequence[Box] = ()
    parent: Box | None = None
    depth: int = 0
    form: int = 0  # equal for boxes of the same structure
    size: int = 1  # in leaves
    start: int = 0
    times: int = 0  # how many repetitions a group holds
    first: int = 0  # and which of them is its first

    @property
    def stop(self) -> int:
        return self.start + self.size

    def ancestors(self) -> list[Box]:
        """From the outermost, without the root."""
        found, box = [], self.parent
        while box is not None and box.parent is not None:
            found.append(box)
            box = box.parent
        return found[::-1]

    def walk(self) -> Iterator[Box]:
        pending = [self]
        while pending:
            box = pending.pop()
            yield box
            pending += reversed(box.children)


def box_tree(flat: Structure, marked: Collection[str] = ()) -> tuple[Box, list[Box]]:
    """The root and the leaves of a graph without subgraphs. A cluster with no node is left out,
    unless it is marked."""
    root, boxes, leaves = _nested(flat, marked)
    wires = _wires(leaves)
    forms: dict[object, int] = {}
    for leaf in leaves:
        assert leaf.node is not None
        stored = tuple(x.category for x in leaf.node.tensors)
        leaf.form = forms.setdefault((leaf.kind, leaf.node.op, stored), len(forms))
    for box in reversed(boxes):
        children = box.children
        box.size = sum(x.size for x in children)
        wiring: frozenset[tuple[int, int]] | None = None
        if box in wires:
            places = {child: place for place, child in enumerate(children)}
            wiring = frozenset((places[a], places[b]) for a, b in wires[box])
        form = (box.cluster and box.cluster.kind, tuple(x.form for x in children), wiring)
        box.form = forms.setdefault(form, len(forms))
        if box is not root and len(children) == 1 and children[0].cluster is None:
            box.node, box.children = children[0].node, ()
        elif len(children) > 1:
            box.children = _in_parts(_folded(children))
    return root, _numbered(root)


def _nested(flat: Structure, marked: Collection[str]) -> tuple[Box, list[Box], list[Box]]:
    """The root, the clusters' boxes each after its parent, and a leaf for each node."""
    root = Box("cluster")
    boxes = {"": root}
    for cluster in flat.clusters:
        outer = boxes.get(cluster.parent, root)
        inner = Box("cluster", None, cluster, parent=outer, depth=outer.depth + 1)
        boxes[cluster.name] = inner if inner.depth <= _MAX_DEPTH else outer
    used = {node.cluster for node in flat.nodes} | {x.parent for x in flat.clusters}
    refused = [x for x in flat.clusters if x.name in marked and x.name not in used]
    leaves = [
        *(Box("input", Node(x.name, "input", outputs=(x,))) for x in flat.inputs),
        *(Box("node", node) for node in flat.nodes),
        *(Box("node", Node(x.name, x.kind, x.name, x.inputs)) for x in refused),
        *(Box("output", Node(x, "output", inputs=(x,))) for x in dict.fromkeys(flat.outputs)),
    ]
    members: dict[Box, list[Box]] = {root: []}
    for leaf in leaves:
        assert leaf.node is not None
        leaf.parent = boxes.get(leaf.node.cluster, root)
        leaf.depth, box = leaf.parent.depth + 1, leaf
        while box.parent is not None and box.parent not in members:
            members[box.parent], box = [box], box.parent
        members[box.parent or root].append(box)
    for box, children in members.items():
        box.children = children
    return root, sorted(members, key=lambda box: box.depth), leaves


def _wires(leaves: Sequence[Box]) -> dict[Box, list[tuple[Box, Box]]]:
    """For each cluster, which of its children feed which."""
    producers = {port.name: leaf for leaf in leaves if leaf.node for port in leaf.node.outputs}
    wires: dict[Box, list[tuple[Box, Box]]] = {}
    for leaf in leaves:
        for name in leaf.node.inputs if leaf.node else ():
            source, target = producers.get(name, leaf), leaf
            while source.parent and target.parent and source.parent is not target.parent:
                if source.depth > target.depth:
                    source = source.parent
                else:
                    target = target.parent
            if source.parent and source.parent.parent and source is not target:
                wires.setdefault(source.parent, []).append((source, target))
    return wires


def _folded(boxes: Sequence[Box]) -> list[Box]:
    sizes = [0, *itertools.accumulate(x.size for x in boxes)]
    if sizes[-1] < _MIN_FOLDED:
        return list(boxes)

    def is_worthwhile(found: Repeat) -> bool:
        is_block = found.period == 1 and boxes[found.start].kind == "cluster"
        nodes = sizes[found.stop] - sizes[found.start]
        return nodes >= _MIN_FOLDED and found.times >= (2 if is_block else 3)

    result: list[Box] = []
    done = 0
    for found in repeats_in([x.form for x in boxes], is_worthwhile):
        members = boxes[found.start : found.stop]
        if found.period > 1:
            units = enumerate(_pieces(members, found.period))
            members = [_group("unit", _in_parts(unit), 1, number) for number, unit in units]
        result += boxes[done : found.start]
        result.append(_group("repeat", _in_parts(members, "repeat"), found.times))
        done = found.stop
    return [*result, *boxes[done:]]


def _in_parts(boxes: Sequence[Box], kind: str = "part") -> Sequence[Box]:
    total, each = len(boxes), 1
    while len(boxes) > MAX_CHILDREN:
        each *= _PART_SIZE
        boxes = [
            _group(kind, piece, min(each, total - number * each), number * each)
            for number, piece in enumerate(_pieces(boxes, _PART_SIZE))
        ]
    return boxes


def _pieces(boxes: Sequence[Box], size: int) -> Iterator[Sequence[Box]]:
    return (boxes[start : start + size] for start in range(0, len(boxes), size))


def _group(kind: str, members: Sequence[Box], times: int, first: int = 0) -> Box:
    size = sum(x.size for x in members)
    return Box(kind, children=members, size=size, times=times, first=first)


def _numbered(root: Box) -> list[Box]:
    leaves: list[Box] = []
    for box in root.walk():
        box.start = len(leaves)
        if box.node is not None:
            leaves.append(box)
        for child in box.children:
            child.parent, child.depth = box, box.depth + 1
    return leaves
