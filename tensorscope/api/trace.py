"""The record of one run, as its user sees it."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch

from tensorscope.api.attention import AttentionView
from tensorscope.api.graph import Graph
from tensorscope.api.live import Live
from tensorscope.api.source import SourceView
from tensorscope.api.tensor import TensorView, step_view
from tensorscope.errors import UsageError
from tensorscope.graph.from_record import RunGraph
from tensorscope.graph.marks import marks_of
from tensorscope.hooks.kept import Tensors
from tensorscope.record.steps import Record
from tensorscope.session.graph_cache import GraphCache
from tensorscope.session.recording import Recording
from tensorscope.session.rerun import add_gradients, attention_of, step_value
from tensorscope.session.run import Run
from tensorscope.session.saving import save_run
from tensorscope.session.source import listing_of_run
from tensorscope.session.workspace import workspace
from tensorscope.torch_compat.undo import ExitThrough
from tensorscope.views.reports.parts import PlainText
from tensorscope.views.reports.trace import trace_report
from tensorscope.views.reports.tree import Report
from tensorscope.views.tables import trace_tables
from tensorscope.views.tables.findings_table import finding_at, findings_table
from tensorscope.views.verdict import run_verdict

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tensorscope.api.function import Function


class Trace(Live):
    """Every op of one run with its shape and statistics, and what went wrong.

    `ts.trace`, `scope.run` and `ts.open` make one.

    >>> trace = ts.trace(model, x)
    >>> trace.steps.query("nan > 0")
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tables: dict[object, pd.DataFrame] = {}
        self._graphs = GraphCache(run)
        self._graph: tuple[RunGraph, object, Graph] | None = None

    @property
    def output(self) -> Any:
        """The model's result. Raises the model's own exception if it failed."""
        run = self._run
        run.require_finished("output")
        if run.error is not None:
            raise run.error.with_traceback(run.traceback)
        if run.contents is not None:
            raise UsageError(
                "A saved trace does not hold the output. To keep it in trace.tensors, hook the "
                "model itself before the run: scope.hook('')."
            )
        if not run.returned:
            raise UsageError("The run was cut short, so it has no output.")
        return run.output

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the run, or None."""
        return self._run.error

    @property
    def steps(self) -> pd.DataFrame:
        """A row per op, indexed by step number. `backward` adds the `grad_` columns."""
        steps, gradients = self._table(trace_tables.steps_table), self._run.diagnosis.gradients
        return steps if gradients is None else trace_tables.with_gradients(steps, gradients)

    @property
    def modules(self) -> pd.DataFrame:
        """A row per module call. Its steps are `trace.steps[start:stop]`."""
        return self._table(trace_tables.modules_table)

    @property
    def findings(self) -> pd.DataFrame:
        """A row per failed check, errors first.

        It covers only what was checked. If anything was not, as in an interrupted run, the table
        says so when it is displayed, and `notes` has the reason.
        """
        run = self._run
        return findings_table(run.findings(), run_verdict(run), run.provenance.findings_only)

    @property
    def gradients(self) -> pd.DataFrame:
        """After `backward`, a row per parameter. `status` shows those that got no gradient."""
        if self._run.diagnosis.gradients is None:
            raise UsageError("There are no gradients yet. Call trace.backward() first.")
        return trace_tables.gradients_table(self._run.diagnosis.gradients)

    @property
    def tensors(self) -> Tensors:
        """What hooks kept, by name: the last call, and `.all(name)` for each call."""
        return Tensors(self._run.tensors)

    @property
    def graph(self) -> Graph:
        """The steps as nodes, in a cluster per module call, with the findings marked.

        >>> trace.graph.find("*attn*")
        """
        self._run.complete_statistics()
        drawn = self._graphs.current()
        marks, last = marks_of(self._run.findings(), drawn), self._graph
        if last is None or last[0] is not drawn or last[1] != marks:
            last = self._graph = drawn, marks, Graph(drawn.structure, marks, self._run.setup)
        return last[2]

    @property
    def notes(self) -> list[str]:
        """What could not be checked in this run, and then what could not be seen or kept."""
        self._run.findings()  # looking for them can add notes
        record = self._run.record
        return [*(gap.text for gap in record.gaps), *record.notes]

    def value(self, step: int) -> Any:
        """Compute a step's output, by running the model again.

        >>> trace.value(17).abs().max()

        Args:
            step: The step's number, as in the index of `steps`.

        Returns:
            The tensor, or a tuple if the op gave several.

        Raises:
            UsageError: There is no such step, or it gave no tensor.
            ReplayError: The run cannot be repeated faithfully, or the trace is from a file.
        """
        return step_value(self._run, step)

    def show(self, step: int, output: int = 0, tokenizer: Any = None) -> TensorView:
        """Show a step's output as `ts.show` does, with its tokens on its axes and elements.

        >>> trace.show(17)

        Args:
            step: The step's number, as in the index of `steps`.
            output: Which of its tensors, if it gave several.
            tokenizer: As for `attention`.

        Returns:
            A view that a notebook displays.

        Raises:
            UsageError: There is no such step, or it gave no such tensor.
            ReplayError: The run cannot be repeated faithfully, or the trace is from a file.
        """
        return step_view(self._run, step, output, tokenizer)

    def attention(self, pattern: str = "", call: int = -1, tokenizer: Any = None) -> AttentionView:
        """Compute an attention's weights, fused or not, by running the model again.

        >>> trace.attention("*.h.3.attn")

        Args:
            pattern: A glob for the attention's module, or for one that holds it and no other.
            call: Which of its calls, if it ran several times. By default, the last.
            tokenizer: One of transformers, or a list or dict of the tokens by id. By default, the
                model's own if it has one.

        Returns:
            A view that a notebook displays, with `weights` and `tokens`.

        Raises:
            UsageError: No attention matches, or several do.
            ReplayError: The run cannot be repeated faithfully, or the trace is from a file.
        """
        return AttentionView(attention_of(self._run, pattern, call, tokenizer))

    def source(self, libraries: bool | None = None) -> SourceView:
        """Show the source that ran, each line with its result's shape and dtype, and the findings.

        >>> trace.source()

        Args:
            libraries: Whether to show installed and generated code too. By default, only if none
                of your own ran.

        Returns:
            A view that a notebook displays and `print` writes as text, with a table of `lines`.
        """
        return SourceView(self._run.name, listing_of_run(self._run, libraries))

    def lineage(self, row: int | pd.Series = 0) -> pd.DataFrame:
        """List the steps from a finding's cause to where it showed.

        >>> trace.lineage(0)

        Args:
            row: A row of `findings`, or its number.

        Returns:
            A row per step, with what it did to the offending size, dtype or value.

        Raises:
            UsageError: There is no such finding.
        """
        return trace_tables.lineage_table(finding_at(self._run.findings(), row).cause.chain)

    def backward(self, loss: Callable[[Any], torch.Tensor] | None = None) -> Self:
        """Run a backward pass, and add its statistics and findings. No `.grad` is touched.

        >>> trace.backward(lambda logits: F.cross_entropy(logits, labels)).findings

        Args:
            loss: A function from the model's output to what is differentiated. Without one, that
                is `output.loss`, else a scalar output, else the output times fixed random weights.

        Returns:
            This trace, which now has `gradients`, and the `grad_` columns in `steps`.

        Raises:
            UsageError: The forward pass did not finish.
            ReplayError: The run cannot be repeated faithfully, or the trace is from a file.
        """
        add_gradients(self._run, loss)
        return self

    def extract(
        self,
        cluster: str | None = None,
        *,
        inputs: Sequence[int] | None = None,
        outputs: Sequence[int] | None = None,
        name: str | None = None,
    ) -> "Function":
        """Cut out a module call, or the region between some steps, as a function.

        >>> block = trace.extract("transformer.h.3")
        >>> block(*block.example_inputs)

        Args:
            cluster: The name of a cluster of `graph`, or a pattern that fits one. With neither
                this nor steps, the whole run is extracted.
            inputs: Instead of a cluster, the steps whose results the function takes.
            outputs: The steps whose results it returns. By default, the model's outputs.
            name: The function's name. By default it is made from the cluster's or the steps.

        Returns:
            A module with its own copy of every weight that it uses.

        Raises:
            UsageError: The cluster or the steps do not describe one region of this run.
            ReplayError: The run cannot be repeated faithfully, or the trace is from a file.
        """
        from tensorscope.api.function import extract

        return extract(self._run, cluster, inputs, outputs, name)

    def reproducer(
        self, folder: str | os.PathLike[str], row: int | pd.Series | None = None
    ) -> Path:
        """Write a short script and its data that show a failure, and run it once to confirm it.

        >>> trace.reproducer("bug/")

        Args:
            folder: Where to write them.
            row: The row of `findings` to reproduce, or its number. By default, the first that a
                script can show.

        Returns:
            The script's path.

        Raises:
            UsageError: There is no such finding, or it is neither an error raised nor a NaN or inf.
            ReplayError: The run cannot be repeated faithfully, or the trace is from a file.
        """
        from tensorscope.session.reproducer import reproducer

        found = None if row is None else finding_at(self._run.findings(), row)
        return reproducer(self._run, folder, found)

    def plot(self) -> "Figure":
        """Draw the range of values along the steps as a Plotly figure, with the findings marked.

        >>> trace.plot()
        """
        from tensorscope.views.figures.trace_figure import trace_figure

        return trace_figure(self._run)

    def report(self) -> str:
        """Return the verdict, the numbered findings and the notes as plain text.

        >>> print(trace.report())
        """
        return PlainText(repr(self))

    def assert_ok(self) -> None:
        """Fail a test unless the whole run was checked and nothing was found.

        >>> ts.trace(model, x).assert_ok()

        Raises:
            AssertionError: There is a finding, be it a warning, or the model raised, or a part of
                the run was not checked. The message is the full report.
        """
        __tracebackhide__ = True
        run_verdict(self._run).assert_good(self.__repr__)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `ts.open` reads without the model.

        >>> trace.save("failure.tscope")

        Args:
            path: The file's name, by convention ending in `.tscope`. Missing folders are made, and
                an existing file is replaced once the new one is complete.

        Returns:
            The path that was written.

        Raises:
            UsageError: The run has not ended, or the path is a folder.
            OSError: The file cannot be written. It is also a `TensorscopeError`.
        """
        return save_run(self._run, path, self._graphs.parameters)

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()

    def _report(self) -> Report:
        return trace_report(self._run)

    def _table(self, build: Callable[[Record], pd.DataFrame]) -> pd.DataFrame:
        if not self._run.finished:
            return build(self._run.record)
        if build not in self._tables:
            self._run.complete_statistics()
            self._tables[build] = build(self._run.record)
        return self._tables[build].copy()


def run_of(trace: Trace) -> Run:
    """The engine's side of a trace."""
    return trace._run  # noqa: SLF001


class TraceBlock:
    """A `with` block that yields the trace of its body."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __enter__(self) -> Trace:
        trace = workspace.announce(Trace(self._recording.run))
        self._recording.start(sys._getframe(1))
        return trace

    __exit__ = ExitThrough(lambda self: self._recording.undo)
