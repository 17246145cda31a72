"""Keeps a run's graph, which is slow to build, until the run has moved on."""

from tensorscope.graph.from_record import RunGraph, run_graph
from tensorscope.record.graph import Attachment
from tensorscope.session.run import Run


class GraphCache:
    """The graph of one run, built on demand."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._graph: RunGraph | None = None
        self._progress: tuple[int, int, bool] | None = None

    @property
    def parameters(self) -> tuple[Attachment, ...]:
        """Those that have been measured for it so far."""
        return self._graph.structure.parameters if self._graph else ()

    def current(self) -> RunGraph:
        run = self._run
        progress = (len(run.record.steps), len(run.record.calls), run.finished)
        if self._graph is None or progress != self._progress:
            self._graph = run_graph(run.name, run.record, run.parameters(self.parameters))
            self._progress = progress
        return self._graph
