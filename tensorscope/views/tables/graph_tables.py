"""A graph's DataFrames. Their columns are public."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from tensorscope.graph.lookup import placed_nodes
from tensorscope.graph.wiring import Edge
from tensorscope.record.graph import Port, Structure
from tensorscope.views.tables.trace_tables import STATISTICS, statistics_cells
from tensorscope.views.tables.typed_frame import Columns, table

_PORT: Columns = {"shape": object, "dtype": "str", "dynamic": bool}
_NODES: Columns = dict.fromkeys(("name", "op", "module", "cluster", "subgraph"), "str") | _PORT
_NODES |= dict.fromkeys(("inputs", "outputs", "attributes", "tensors"), object)
_NODES |= {"step": "Int64", "seconds": float, **STATISTICS}
_EDGES: Columns = dict.fromkeys(("source", "target", "value"), "str") | _PORT
_CLUSTERS: Columns = dict.fromkeys(("name", "module", "type", "parent"), "str")
_CLUSTERS |= {"depth": int, "nodes": int, "step": "Int64"}
_PARAMETERS: Columns = {"name": "str", "category": "str", "shape": object, "dtype": "str"}
_PARAMETERS |= {"bytes": "Int64", "location": "str", **STATISTICS}
_NO_PORT = Port("")


def nodes_table(structure: Structure) -> pd.DataFrame:
    rows = (
        (
            *(node.name, node.op, module, node.cluster, subgraph),
            (first := node.outputs[0] if node.outputs else _NO_PORT).shape,
            *(first.dtype, node.dynamic, node.inputs, tuple(x.name for x in node.outputs)),
            *(dict(node.attributes), node.tensors, node.step, node.seconds),
            *statistics_cells(node.stats),
        )
        for node, module, subgraph in placed_nodes(structure)
    )
    return table(rows, _NODES, "node")


def edges_table(edges: Iterable[Edge]) -> pd.DataFrame:
    rows = ((source, target, x.name, x.shape, x.dtype, x.dynamic) for source, target, x in edges)
    return table(rows, _EDGES, "edge")


def clusters_table(structure: Structure) -> pd.DataFrame:
    rows = []
    for level in structure.with_subgraphs():
        sizes, depths = Counter(node.cluster for node in level.nodes), {"": -1}
        for cluster in reversed(level.clusters):
            sizes[cluster.parent] += sizes[cluster.name]
        for x in level.clusters:
            depths[x.name] = depths.get(x.parent, -1) + 1
            rows.append((x.name, x.module, x.kind, x.parent, depths[x.name], sizes[x.name], x.step))
    return table(rows, _CLUSTERS, "cluster")


def parameters_table(structure: Structure) -> pd.DataFrame:
    stored = {x.name: x for level in structure.with_subgraphs() for x in level.parameters}
    rows = (
        (x.name, x.category, x.shape, x.dtype, x.bytes, x.location, *statistics_cells(x.summary))
        for x in stored.values()
    )
    return table(rows, _PARAMETERS, "parameter")
