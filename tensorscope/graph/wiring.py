"""Edges and neighbours, which both follow from the names of ports."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tensorscope.record.graph import Port, Structure


class Edge(NamedTuple):
    """A value on its way between two nodes.

    An empty end is the outside. A subgraph's outside is the node that has it.
    """

    source: str
    target: str
    port: Port


def edges_of(structure: Structure) -> list[Edge]:
    """One per port and reader, at every level."""
    levels = list(_with_owners(structure, ""))
    producers: dict[str, tuple[str, Port]] = {}
    for level, owner in levels:
        producers.update((port.name, (owner, port)) for port in level.inputs)
        producers.update(
            (port.name, (node.name, port)) for node in level.nodes for port in node.outputs
        )
    return [
        Edge(producers[name][0], reader, producers[name][1])
        for level, owner in levels
        for reader, names in (*((x.name, x.inputs) for x in level.nodes), (owner, level.outputs))
        for name in dict.fromkeys(names)
        if name in producers
    ]


def neighbours_of(inside: Collection[str], edges: Iterable[Edge]) -> tuple[list[str], list[str]]:
    """The other nodes that these read from, and those that read from them."""
    before: dict[str, None] = {}
    after: dict[str, None] = {}
    for source, target, _ in edges:
        if target in inside and source and source not in inside:
            before[source] = None
        elif source in inside and target and target not in inside:
            after[target] = None
    return list(before), list(after)


def _with_owners(structure: Structure, owner: str) -> Iterator[tuple[Structure, str]]:
    yield structure, owner
    for node in structure.nodes:
        for subgraph in node.subgraphs.values():
            yield from _with_owners(subgraph, node.name)
