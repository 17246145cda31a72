"""Finds nodes by name or glob, at every level."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorscope.hooks.patterns import Pattern
from tensorscope.record.graph import Cluster, Node, Structure


class LocatedNode(NamedTuple):
    """A node, with the module and the subgraph that it lies in."""

    node: Node
    module: str
    subgraph: str  # `node/role`; empty at the top


def placed_nodes(
    structure: Structure, subgraph: str = "", module: str = ""
) -> Iterator[LocatedNode]:
    """Every node, each followed by those of its subgraphs."""
    modules = {cluster.name: cluster.module for cluster in structure.clusters}
    for node in structure.nodes:
        placed = LocatedNode(node, modules.get(node.cluster, module), subgraph)
        yield placed
        for role, inner in node.subgraphs.items():
            yield from placed_nodes(inner, f"{node.name}/{role}", placed.module)


def node_count(structure: Structure) -> int:
    return sum(len(level.nodes) for level in structure.with_subgraphs())


def all_clusters(structure: Structure) -> list[Cluster]:
    return [cluster for level in structure.with_subgraphs() for cluster in level.clusters]


def named_exactly(structure: Structure, name: str) -> set[str] | None:
    """The node of that name, else the nodes inside the cluster of that name."""
    if any(node.name == name for level in structure.with_subgraphs() for node in level.nodes):
        return {name}
    if any(cluster.name == name for cluster in all_clusters(structure)):
        return set(_inside(structure, lambda cluster: cluster.name == name))
    return None


def matching(structure: Structure, text: str) -> set[str]:
    """The nodes whose name, op or hook point fits, and those inside a cluster that does.

    An exact name beats a glob, as it does for hooks.
    """
    if (exact := named_exactly(structure, text)) is not None:
        return exact
    fits = Pattern(text).fits
    return set(_inside(structure, lambda x: fits(x.name) or fits(x.module) or fits(x.kind))) | {
        node.name
        for node, module, _ in placed_nodes(structure)
        if fits(node.name) or fits(node.op) or fits(f"{module}:{node.op}")
    }


def _inside(level: Structure, chosen: Callable[[Cluster], bool], whole: bool = False) -> list[str]:
    clusters: set[str] = set()
    for cluster in level.clusters:
        if cluster.parent in clusters or chosen(cluster):
            clusters.add(cluster.name)
    names = []
    for node in level.nodes:
        if is_inside := whole or node.cluster in clusters:
            names.append(node.name)
        for subgraph in node.subgraphs.values():
            names += _inside(subgraph, chosen, is_inside)
    return names
