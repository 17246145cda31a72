"""Brings each cluster's nodes together, so that a module runs as one call with one result.

Quantizers and other tools write the nodes in any order in which they can run.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from tensorscope.onnx.graph_walk import graphs, subgraphs
from tensorscope.onnx.hierarchy.scheduling import runs
from tensorscope.onnx.hierarchy.scopes import Origin, is_in_call_order, origins, root_class

_Needs = Mapping[ir.Node, Sequence[ir.Node]]


def gather_clusters(model: ir.Model) -> None:
    """Where the clusters are whole already, nothing moves."""
    if is_in_call_order(model) and root_class(model):
        return  # the dynamo exporter's, whose calls are told apart by this very order
    found = origins(model)
    if is_in_call_order(model) and _has_repeated_calls(model.graph, found):
        return
    for graph in list(graphs(model)):
        needs = {node: list(_producers(node)) for node in graph}
        if (order := list(_gathered(list(graph), 0, found, needs))) != list(graph):
            graph.extend(order)


def _has_repeated_calls(graph: ir.Graph, found: Mapping[ir.Node, Origin]) -> bool:
    """Only the order tells the calls of a module with children apart. Each call of one without
    children has its own cluster, and if one of those is split, the order is no longer torch's."""
    places = [found[node].calls for node in graph if node.op_type not in ("Constant", "Identity")]
    parents = {call.parent for calls in places for call in calls}
    innermost = [calls[-1] for calls, _ in itertools.groupby(places) if calls]
    leaves = [call for call in innermost if call.name not in parents]
    return len(leaves) == len(set(leaves)) > len({call.module for call in leaves})


def _producers(node: ir.Node) -> Iterator[ir.Node]:
    yield from node.predecessors()
    for _, subgraph in subgraphs(node):
        for inner in subgraph:
            yield from _producers(inner)


def _gathered(
    nodes: list[ir.Node], level: int, found: Mapping[ir.Node, Origin], needs: _Needs
) -> Iterator[ir.Node]:
    """Sorts the clusters of one level as wholes. Of two that feed each other, one is split."""
    groups = [calls[level] if len(calls := found[x].calls) > level else x for x in nodes]
    if groups == nodes:
        yield from nodes
        return
    for run in runs(nodes, groups, (needs[node] for node in nodes)):
        yield from _gathered(run, level + 1, found, needs)
