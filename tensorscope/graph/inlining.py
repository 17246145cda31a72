"""Turns subgraphs into clusters, so that a graph has one level."""

from collections.abc import Mapping
from dataclasses import replace

from tensorscope.codegen.names import UniqueNames, graph_names
from tensorscope.record.graph import Cluster, Node, Structure

ARGUMENTS = "Arguments"  # the op of the node that stands for a subgraph's inputs
SUBGRAPH = "subgraph"  # the kind of the cluster that stands for a subgraph


def inlined(structure: Structure) -> Structure:
    """A node with subgraphs becomes a cluster. That holds a cluster for each subgraph, and then
    the node itself, which reads their outputs."""
    levels = list(structure.with_subgraphs())
    if len(levels) == 1:
        return structure
    inliner = _Inliner(structure, graph_names(x.name for level in levels for x in level.nodes))
    inliner.add_nodes(structure, {x.name: x.name for x in structure.clusters}, "")
    return replace(
        structure,
        nodes=tuple(inliner.nodes),
        clusters=tuple(inliner.clusters.values()),
        parameters=tuple({x.name: x for level in levels for x in level.parameters}.values()),
    )


class _Inliner:
    def __init__(self, top: Structure, node_names: UniqueNames) -> None:
        self.nodes: list[Node] = []
        self.clusters = {x.name: x for x in top.clusters}
        self._node_names = node_names
        self._cluster_names = graph_names(["", *self.clusters])

    def add_nodes(self, level: Structure, renamed: Mapping[str, str], top: str) -> None:
        for node in level.nodes:
            parent = renamed.get(node.cluster, top)
            if not node.subgraphs:
                self.nodes.append(node if parent == node.cluster else replace(node, cluster=parent))
                continue
            parent = self._add_cluster(Cluster(node.name, "", node.op, parent))
            for role, subgraph in node.subgraphs.items():
                self._add_subgraph(node, role, subgraph, parent)
            results = (name for x in node.subgraphs.values() for name in x.outputs)
            inputs = (*node.inputs, *results)
            self.nodes.append(replace(node, cluster=parent, inputs=inputs, subgraphs={}))

    def _add_subgraph(self, owner: Node, role: str, subgraph: Structure, parent: str) -> None:
        top = self._add_cluster(Cluster(f"{owner.name}/{role}", "", SUBGRAPH, parent))
        around = set()
        while parent:
            around.add(self.clusters[parent].module)
            parent = self.clusters[parent].parent
        renamed: dict[str, str] = {}
        for cluster in subgraph.clusters:
            # A subgraph's scopes often spell out those that its node is already in.
            if not cluster.module or cluster.module not in around or cluster.parent in renamed:
                parent = renamed.get(cluster.parent, top)
                renamed[cluster.name] = self._add_cluster(replace(cluster, parent=parent))
        if subgraph.inputs:
            name = self._node_names.claim(f"{top}:arguments")
            self.nodes.append(Node(name, ARGUMENTS, top, owner.inputs, subgraph.inputs))
        self.add_nodes(subgraph, renamed, top)

    def _add_cluster(self, cluster: Cluster) -> str:
        name = self._cluster_names.claim(cluster.name)
        self.clusters[name] = replace(cluster, name=name)
        return name
