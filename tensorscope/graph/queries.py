"""Picks rows from a graph's table of nodes: by pattern, or as the neighbours of a node."""

import operator
from collections.abc import Iterable

import pandas as pd

from tensorscope.errors import MissingKeyError, UsageError
from tensorscope.graph.lookup import all_clusters, matching, named_exactly
from tensorscope.graph.wiring import Edge, neighbours_of
from tensorscope.record.graph import Structure
from tensorscope.record.notation import suggestion

_MAX_SUGGESTED_FROM = 5000  # names


def matching_rows(structure: Structure, nodes: pd.DataFrame, pattern: str) -> pd.DataFrame:
    if not isinstance(pattern, str):
        raise UsageError(f"A pattern is a string such as '*.attn', not a {type(pattern).__name__}.")
    return _rows(nodes, matching(structure, pattern))


def neighbour_rows(
    structure: Structure, nodes: pd.DataFrame, edges: Iterable[Edge], name: str | int
) -> pd.DataFrame:
    before, after = neighbours_of(_nodes_named(structure, nodes["name"], name), edges)
    rows = pd.concat([_rows(nodes, before), _rows(nodes, after)])
    rows.insert(0, "direction", ["in"] * len(before) + ["out"] * len(after))
    return rows


def _rows(nodes: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    return nodes[nodes["name"].isin(set(names))].copy()


def _nodes_named(structure: Structure, names: pd.Series, name: str | int) -> set[str]:
    if isinstance(name, str):
        if (found := named_exactly(structure, name)) is not None:
            return found
        clusters = (x.name for x in all_clusters(structure)[:_MAX_SUGGESTED_FROM])
        advice = suggestion(name, [*clusters, *names[:_MAX_SUGGESTED_FROM]])
        advice = advice or " graph.find() takes a glob."
        raise MissingKeyError(f"No node or cluster is called {name!r}.{advice}")
    try:
        return {names.iloc[operator.index(name)]}
    except (TypeError, IndexError):
        count = f"{len(names):,}"
        raise MissingKeyError(f"There is no node {name!r}: this graph has {count}.") from None
