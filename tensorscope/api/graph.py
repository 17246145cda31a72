"""A model's structure, as its user sees it."""

import functools
import operator
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas as pd

from tensorscope.api.live import Live
from tensorscope.errors import MissingKeyError, UsageError
from tensorscope.graph import document, lookup
from tensorscope.graph.explorer import Explorer
from tensorscope.graph.inlining import inlined
from tensorscope.graph.wiring import Edge, edges_of, neighbours_of
from tensorscope.record.graph import Mark, Structure
from tensorscope.record.notation import suggestion
from tensorscope.views.graph_outline import outline_html, outline_text
from tensorscope.views.graph_page import graph_page, write_page
from tensorscope.views.tables import graph_tables

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MAX_SUGGESTED_FROM = 5000  # names


class Graph(Live):
    """Nodes, the edges between them, and the clusters that they lie in.

    >>> graph = ts.trace(model, x).graph
    >>> graph.find("*attn*")
    """

    def __init__(self, structure: Structure, marks: Iterable[Mark] = ()) -> None:
        self._structure = structure
        self._marks = tuple(marks)
        self._explorer = Explorer(structure, self._marks)
        self._tables: dict[object, pd.DataFrame] = {}

    @property
    def nodes(self) -> pd.DataFrame:
        """A row per op, those in subgraphs too. For a run, the index is the step number."""
        return self._table(graph_tables.nodes_table).copy()

    @property
    def edges(self) -> pd.DataFrame:
        """A row per value and reader. An empty `source` is an input, an empty `target` a result."""
        return graph_tables.edges_table(self._edges)

    @property
    def clusters(self) -> pd.DataFrame:
        """A row per module call or scope, each after its parent."""
        return self._table(graph_tables.clusters_table).copy()

    @property
    def parameters(self) -> pd.DataFrame:
        """A row per parameter of the model, whether a node reads it or not."""
        return self._table(graph_tables.parameters_table).copy()

    def find(self, pattern: str) -> pd.DataFrame:
        """The rows of `nodes` whose name or op fits a glob, or that lie in a cluster that does.

        >>> graph.find("*.attn:softmax")
        """
        if not isinstance(pattern, str):
            kind = type(pattern).__name__
            raise UsageError(f"A pattern is a string such as '*.attn', not a {kind}.")
        return self._rows(lookup.matching(self._structure, pattern))

    def neighbours(self, name: str | int) -> pd.DataFrame:
        """The rows of `nodes` that feed a node or cluster, with "in" as their `direction`, and
        those that it feeds, with "out". A number means that row of `nodes`.

        >>> graph.neighbours("transformer.h.3").query("direction == 'in'")
        """
        before, after = neighbours_of(self._inside(name), self._edges)
        rows = pd.concat([self._rows(before), self._rows(after)])
        rows.insert(0, "direction", ["in"] * len(before) + ["out"] * len(after))
        return rows

    def inlined(self) -> Self:
        """The same graph with a cluster in place of each subgraph of an If, Loop or Scan.

        >>> graph.inlined().clusters
        """
        return type(self)(inlined(self._structure), self._marks)

    def plot(self) -> "Figure":
        """A Plotly icicle of the clusters. A click drills into one.

        >>> graph.plot()
        """
        from tensorscope.views.figures.graph_figure import graph_figure

        return graph_figure(self._explorer.drawing)

    def to_json(self) -> str:
        """Strict JSON, from which `Graph.from_json` makes an equal graph.

        >>> Path("graph.json").write_text(graph.to_json())
        """
        return document.to_json(self._structure, self._marks)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The graph that `to_json` described.

        >>> ts.Graph.from_json(Path("graph.json").read_text())
        """
        return cls(*document.from_json(text))

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the explorer as one file that works offline, and return its path.

        >>> graph.to_html("model.html")
        """
        nodes = sum(len(level.nodes) for level in self._structure.with_subgraphs())
        return write_page(path, graph_page(self._structure.name, nodes, self._explorer))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        # As documents, in which NaN equals NaN.
        mine, theirs = (document.to_document(x._structure, x._marks) for x in (self, other))
        return mine == theirs

    def __repr__(self) -> str:
        return outline_text(self._explorer)

    def _repr_html_(self) -> str:
        return outline_html(self._explorer)

    @functools.cached_property
    def _edges(self) -> list[Edge]:
        return edges_of(self._structure)

    def _table(self, build: Callable[[Structure], pd.DataFrame]) -> pd.DataFrame:
        if build not in self._tables:
            self._tables[build] = build(self._structure)
        return self._tables[build]

    def _rows(self, names: Iterable[str]) -> pd.DataFrame:
        nodes = self._table(graph_tables.nodes_table)
        return nodes[nodes["name"].isin(set(names))].copy()

    def _inside(self, name: str | int) -> set[str]:
        names = self._table(graph_tables.nodes_table)["name"]
        if isinstance(name, str):
            if (found := lookup.named_exactly(self._structure, name)) is not None:
                return found
            known = [*self.clusters["name"][:_MAX_SUGGESTED_FROM], *names[:_MAX_SUGGESTED_FROM]]
            advice = suggestion(name, known) or " graph.find() takes a glob."
            raise MissingKeyError(f"No node or cluster is called {name!r}.{advice}")
        try:
            return {names.iloc[operator.index(name)]}
        except (TypeError, IndexError):
            count = f"{len(names):,}"
            raise MissingKeyError(f"There is no node {name!r}: this graph has {count}.") from None


def explorer_of(graph: Graph) -> Explorer:
    """What answers the front end's questions about a graph."""
    return graph._explorer
