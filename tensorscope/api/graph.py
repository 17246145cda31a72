"""A model's structure, as its user sees it."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas as pd

from tensorscope.api.live import Live
from tensorscope.graph import document, lookup, queries
from tensorscope.graph.explorer import Explorer
from tensorscope.graph.inlining import inlined
from tensorscope.graph.wiring import Edge, edges_of
from tensorscope.record.graph import Mark, Structure
from tensorscope.session.setup import Setup
from tensorscope.views.graph_page import graph_page, write_page
from tensorscope.views.reports.graph import graph_report
from tensorscope.views.tables import graph_tables

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Graph(Live):
    """Nodes, the edges between them, and the clusters that they lie in.

    >>> graph = ts.trace(model, x).graph
    >>> graph.find("*attn*")
    """

    def __init__(
        self, structure: Structure, marks: Iterable[Mark] = (), setup: Setup | None = None
    ) -> None:
        self._setup = None if setup is None else weakref.ref(setup)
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

        Args:
            pattern: A glob, as for a hook. An exact name of a node or cluster wins over it.

        Returns:
            A table with the columns of `nodes`.

        >>> graph.find("*.attn:softmax")
        """
        return queries.matching_rows(
            self._structure, self._table(graph_tables.nodes_table), pattern
        )

    def neighbours(self, name: str | int) -> pd.DataFrame:
        """The rows of `nodes` that feed a node or cluster, with "in" as their `direction`, and
        those that it feeds, with "out". A number means that row of `nodes`.

        Args:
            name: The name of a node or a cluster, or the number of a row of `nodes`.

        Returns:
            A table with `direction` and then the columns of `nodes`.

        Raises:
            UsageError: If there is no such node or cluster. It is also a `KeyError`.

        >>> graph.neighbours("transformer.h.3").query("direction == 'in'")
        """
        nodes = self._table(graph_tables.nodes_table)
        return queries.neighbour_rows(self._structure, nodes, self._edges, name)

    def inlined(self) -> Self:
        """The same graph with a cluster in place of each subgraph of an If, Loop or Scan.

        Returns:
            A new graph that has no subgraphs.

        >>> graph.inlined().clusters
        """
        return type(self)(inlined(self._structure), self._marks)

    def plot(self) -> "Figure":
        """A Plotly icicle of the clusters. A click drills into one.

        Returns:
            A figure whose tiles are sized by nodes, parameters, time or memory.

        >>> graph.plot()
        """
        from tensorscope.views.figures.graph_figure import graph_figure

        return graph_figure(self._explorer.drawing)

    def to_json(self) -> str:
        """Strict JSON, from which `Graph.from_json` makes an equal graph.

        Returns:
            The text, in which a NaN is written {"float": "nan"}.

        >>> Path("graph.json").write_text(graph.to_json())
        """
        return document.to_json(self._structure, self._marks)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The graph that `to_json` described.

        Args:
            text: What `to_json` returned.

        Returns:
            A graph equal to the original.

        Raises:
            LoadError: If the text is no graph, is damaged, or comes from a newer Tensorscope.

        >>> ts.Graph.from_json(Path("graph.json").read_text())
        """
        return cls(*document.from_json(text))

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the explorer as one file that works offline, and return its path.

        Args:
            path: The file, which is replaced if it exists. Missing folders are made.

        Returns:
            The file's path.

        Raises:
            UsageError: If the graph has more than 200,000 nodes.
            SaveError: If the file cannot be written. An earlier one is then as it was.

        >>> graph.to_html("model.html")
        """
        page = graph_page(self._structure.name, lookup.node_count(self._structure), self._explorer)
        return write_page(path, page)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return self._explorer.to_document() == explorer_of(other).to_document()

    def __repr__(self) -> str:
        return graph_report(self._explorer).text()

    def _repr_html_(self) -> str:
        return graph_report(self._explorer).html()

    @functools.cached_property
    def _edges(self) -> list[Edge]:
        return edges_of(self._structure)

    def _table(self, build: Callable[[Structure], pd.DataFrame]) -> pd.DataFrame:
        if build not in self._tables:
            self._tables[build] = build(self._structure)
        return self._tables[build]


def graph_setup(graph: Graph) -> Setup | None:
    """The model and hooks that a graph is of, while they are alive."""
    return graph._setup() if graph._setup else None  # noqa: SLF001


def explorer_of(graph: Graph) -> Explorer:
    """What answers the front end's questions about a graph."""
    return graph._explorer  # noqa: SLF001
