"""The record of one run, as its user sees it."""

import operator
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch

from tensorscope.api.graph import Graph
from tensorscope.api.live import Live
from tensorscope.errors import UsageError, warn
from tensorscope.graph.attributes import attributes_of
from tensorscope.graph.from_record import RunGraph, run_graph
from tensorscope.graph.marks import marks_of
from tensorscope.hooks.kept import Tensors
from tensorscope.record.file.container import SUFFIX
from tensorscope.record.file.writing import Describers, write
from tensorscope.record.findings import Finding
from tensorscope.record.graph import Attachment
from tensorscope.record.notation import counted
from tensorscope.record.paths import file_to_write
from tensorscope.record.steps import Record
from tensorscope.session.recording import Recording
from tensorscope.session.rerun import add_gradients, step_value
from tensorscope.session.run import Run
from tensorscope.session.workspace import workspace
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.source import excerpt
from tensorscope.views.report import Report, report_text
from tensorscope.views.tables import trace_tables
from tensorscope.views.trace_html import trace_html

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tensorscope.api.function import Function


class Trace(Live):
    """Every op of one run with its shape and statistics, and what went wrong.

    >>> trace = ts.trace(model, x)
    >>> trace.steps.query("nan > 0")
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tables: dict[object, pd.DataFrame] = {}
        self._drawn: tuple[object, RunGraph] | None = None  # with how far the run had come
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
        """A row per failed check, errors first."""
        return trace_tables.findings_table(self._run.findings())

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
        record = self._run.record
        progress = (len(record.steps), len(record.calls), self._run.finished)
        if self._drawn is None or self._drawn[0] != progress:
            self._drawn = (
                progress,
                run_graph(self._run.name, record, self._run.parameters(self._drawn_parameters())),
            )
        run = self._drawn[1]
        marks, last = marks_of(self._run.findings(), run), self._graph
        if last is None or last[0] is not run or last[1] != marks:
            last = self._graph = run, marks, Graph(run.structure, marks)
        return last[2]

    @property
    def notes(self) -> list[str]:
        """What could not be seen or kept in this run."""
        self._run.findings()  # looking for them can add notes
        record = self._run.record
        return [*(gap.text for gap in record.gaps), *record.notes]

    def value(self, step: int) -> Any:
        """A step's output, by running the model again. A tuple if the op gave several tensors.

        >>> trace.value(17).abs().max()
        """
        return step_value(self._run, step)

    def lineage(self, row: int | pd.Series = 0) -> pd.DataFrame:
        """The steps from a finding's cause to where it showed. `row` is a row of `findings`, or
        its number.

        >>> trace.lineage(0)
        """
        return trace_tables.lineage_table(_finding(self._run.findings(), row).cause.chain)

    def backward(self, loss: Callable[[Any], torch.Tensor] | None = None) -> Self:
        """Add gradient statistics and findings. No `.grad` is touched.

        It differentiates `loss(output)`, else `output.loss`, else a scalar output, else a fixed
        random cotangent.

        >>> trace.backward(lambda logits: F.cross_entropy(logits, labels)).findings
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
        """A cluster, or the region between the outputs of some steps, as a function.

        >>> block = trace.extract("transformer.h.3")
        >>> block(*block.example_inputs)
        """
        from tensorscope.api.function import extract

        return extract(self._run, cluster, inputs, outputs, name)

    def reproducer(
        self, folder: str | os.PathLike[str], row: int | pd.Series | None = None
    ) -> Path:
        """Write a short script and its data that show the failure, and return the script's path.

        `row` is a row of `findings`, or its number. The script is run once, to confirm it.

        >>> trace.reproducer("bug/")
        """
        from tensorscope.session.reproducer import reproducer

        found = None if row is None else _finding(self._run.findings(), row)
        return reproducer(self._run, folder, found)

    def plot(self) -> "Figure":
        """A Plotly figure of the range of values along the steps, with the findings marked.

        >>> trace.plot()
        """
        from tensorscope.views.figures.trace_figure import trace_figure

        return trace_figure(self._run.name, self._run.record, self._run.findings())

    def report(self) -> str:
        """The findings as numbered plain text.

        >>> print(trace.report())
        """
        return Report(repr(self))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `ts.open` reads without the model, and return its path.

        >>> trace.save("failure.tscope")
        """
        self._run.require_finished("save")
        file = file_to_write(path, f"run{SUFFIX}")
        contents = self._run.to_contents(self._drawn_parameters())
        for note in write(file, contents, Describers(excerpt, attributes_of, describe)):
            warn(note)
        return file

    def __repr__(self) -> str:
        return report_text(self._run.name, self._run.record, self._run.findings())

    def _repr_html_(self) -> str:
        return trace_html(
            self._run.name, self._run.record, self._run.findings(), self._run.tensors.described()
        )

    def _drawn_parameters(self) -> tuple[Attachment, ...]:
        return self._drawn[1].structure.parameters if self._drawn else ()

    def _table(self, build: Callable[[Record], pd.DataFrame]) -> pd.DataFrame:
        if not self._run.finished:
            return build(self._run.record)
        if build not in self._tables:
            self._tables[build] = build(self._run.record)
        return self._tables[build].copy()


def run_of(trace: Trace) -> Run:
    """The engine's side of a trace."""
    return trace._run


class TraceBlock:
    """A `with` block that yields the trace of its body."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __enter__(self) -> Trace:
        trace = workspace.announce(Trace(self._recording.run))
        self._recording.start(sys._getframe(1))
        return trace

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._recording.__exit__(kind, error, traceback)


def _finding(findings: Sequence[Finding], row: int | pd.Series) -> Finding:
    number: Any = row.name if isinstance(row, pd.Series) else getattr(row, "Index", row)
    try:
        return findings[operator.index(number)]
    except (TypeError, IndexError):
        count = counted(len(findings), "finding")
        raise UsageError(f"There is no finding {number!r}: this trace has {count}.") from None
