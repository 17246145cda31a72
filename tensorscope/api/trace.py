"""The record of one run, as its user sees it."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch

from tensorscope.api.graph import Graph
from tensorscope.api.live import Live
from tensorscope.checks.diagnosis import Diagnosis
from tensorscope.checks.gradients import differentiate
from tensorscope.errors import UsageError, warn
from tensorscope.graph.attributes import attributes_of
from tensorscope.graph.from_record import RunGraph, run_graph
from tensorscope.graph.marks import marks_of
from tensorscope.graph.stored import parameters_of
from tensorscope.hooks.kept import Tensors
from tensorscope.hooks.runner import HookRunner
from tensorscope.record.file.container import SUFFIX
from tensorscope.record.file.contents import Contents, Provenance, Raised
from tensorscope.record.file.writing import Describers, write
from tensorscope.record.findings import Finding
from tensorscope.record.gradients import Gradients
from tensorscope.record.graph import Attachment
from tensorscope.record.notation import counted
from tensorscope.record.paths import file_to_write
from tensorscope.record.steps import Record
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

    def __init__(self, name: str, diagnosis: Diagnosis, hooks: HookRunner) -> None:
        self._diagnosis = diagnosis
        self._hooks = hooks
        self._begin(name, diagnosis.replayer.record, hooks.tensors)

    def _begin(self, name: str, record: Record, tensors: Tensors) -> None:
        self._name, self._record, self._tensors = name, record, tensors
        self._provenance = Provenance.here()
        self._finished = self._returned = False
        self._output: Any = None
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self._tables: dict[object, pd.DataFrame] = {}
        self._drawn: tuple[object, RunGraph] | None = None  # with how far the run had come
        self._graph: Graph | None = None

    @property
    def output(self) -> Any:
        """The model's result. Raises the model's own exception if it failed."""
        self._require_finished("output")
        if self._error is not None:
            raise self._error.with_traceback(self._traceback)
        if not self._returned:
            raise UsageError("The run was cut short, so it has no output.")
        return self._output

    @property
    def error(self) -> BaseException | None:
        """The exception that ended the run, or None."""
        return self._error

    @property
    def steps(self) -> pd.DataFrame:
        """A row per op, indexed by step number. `backward` adds the `grad_` columns."""
        steps, gradients = self._table(trace_tables.steps_table), self._diagnosis.gradients
        return steps if gradients is None else trace_tables.with_gradients(steps, gradients)

    @property
    def modules(self) -> pd.DataFrame:
        """A row per module call. Its steps are `trace.steps[start:stop]`."""
        return self._table(trace_tables.modules_table)

    @property
    def findings(self) -> pd.DataFrame:
        """A row per failed check, errors first."""
        return trace_tables.findings_table(self._findings())

    @property
    def gradients(self) -> pd.DataFrame:
        """After `backward`, a row per parameter. `status` shows those that got no gradient."""
        if self._diagnosis.gradients is None:
            raise UsageError("There are no gradients yet. Call trace.backward() first.")
        return trace_tables.gradients_table(self._diagnosis.gradients)

    @property
    def tensors(self) -> Tensors:
        """What hooks kept, by name: the last call, and `.all(name)` for each call."""
        return self._tensors

    @property
    def graph(self) -> Graph:
        """The steps as nodes, in a cluster per module call, with the findings marked.

        >>> trace.graph.find("*attn*")
        """
        record = self._record
        progress = (len(record.steps), len(record.calls), self._finished)
        if self._drawn is None or self._drawn[0] != progress:
            self._drawn = progress, run_graph(self._name, record, self._parameters())
        run = self._drawn[1]
        marks, last = marks_of(self._findings(), run), self._graph
        if last is None or last._structure is not run.structure or last._marks != marks:
            last = self._graph = Graph(run.structure, marks)
        return last

    @property
    def notes(self) -> list[str]:
        """What could not be seen or kept in this run."""
        self._findings()  # looking for them can add notes
        return list(self._record.notes)

    def value(self, step: int) -> Any:
        """A step's output, by running the model again. A tuple if the op gave several tensors.

        >>> trace.value(17).abs().max()
        """
        if not self._record.suspended:
            self._require_finished("value")
        steps = self._record.steps
        try:
            found = steps[operator.index(step)]
        except (TypeError, IndexError):
            raise UsageError(
                f"There is no step {step!r}: this trace has {counted(len(steps), 'step')}, from 0."
            ) from None
        if not found.outputs:
            reason = "raised an error" if found.failed else "returns no tensor"
            raise UsageError(f"Step {found.index} ({found.op}) {reason}, so it has no value.")
        return self._diagnosis.replayer.value(found.index)

    def lineage(self, row: int | pd.Series = 0) -> pd.DataFrame:
        """The steps from a finding's cause to where it showed. `row` is a row of `findings`, or
        its number.

        >>> trace.lineage(0)
        """
        return trace_tables.lineage_table(self._finding(row).cause.chain)

    def backward(self, loss: Callable[[Any], torch.Tensor] | None = None) -> Self:
        """Add gradient statistics and findings. No `.grad` is touched.

        It differentiates `loss(output)`, else `output.loss`, else a scalar output, else a fixed
        random cotangent.

        >>> trace.backward(lambda logits: F.cross_entropy(logits, labels)).findings
        """
        self._require_finished("backward")
        if not self._returned:
            raise UsageError(
                "The forward pass did not finish, so there is nothing to differentiate."
            )
        if not (loss is None or callable(loss)):
            raise UsageError("`loss` is a function of the output, as in lambda out: out.sum().")
        self._hooks.sides = ["grad"]
        try:
            gradients = differentiate(self._diagnosis.replayer, self._output, loss, [self._hooks])
        finally:
            self._hooks.close()
        if gradients is None:
            warn("No output of the model can be differentiated, so there are no gradients.")
        self._diagnosis.gradients = gradients or Gradients()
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

        return extract(self, cluster, inputs, outputs, name)

    def reproducer(
        self, folder: str | os.PathLike[str], row: int | pd.Series | None = None
    ) -> Path:
        """Write a short script and its data that show the failure, and return the script's path.

        `row` is a row of `findings`, or its number. The script is run once, to confirm it.

        >>> trace.reproducer("bug/")
        """
        from tensorscope.api.reproducer import reproducer

        return reproducer(self, folder, row)

    def plot(self) -> "Figure":
        """A Plotly figure of the range of values along the steps, with the findings marked.

        >>> trace.plot()
        """
        from tensorscope.views.figures.trace_figure import trace_figure

        return trace_figure(self._name, self._record, self._findings())

    def report(self) -> str:
        """The findings as numbered plain text.

        >>> print(trace.report())
        """
        return Report(repr(self))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `ts.open` reads without the model, and return its path.

        >>> trace.save("failure.tscope")
        """
        self._require_finished("save")
        file, findings = file_to_write(path, f"run{SUFFIX}"), self._findings()
        contents = Contents(
            *(self._name, self._record, findings, self._diagnosis.gradients, self._parameters()),
            *(self._tensors._kept, self._tensors._budget.limit, self._raised(), self._provenance),
        )
        for note in write(file, contents, Describers(excerpt, attributes_of, describe)):
            warn(note)
        return file

    def __repr__(self) -> str:
        return report_text(self._name, self._record, self._findings())

    def _repr_html_(self) -> str:
        return trace_html(self._name, self._record, self._findings(), self._tensors._described())

    def _finish(self, output: Any, error: BaseException | None, returned: bool) -> None:
        self._output, self._error, self._finished = output, error, True
        self._returned = returned
        self._traceback = error.__traceback__ if error else None

    def _findings(self) -> list[Finding]:
        return self._diagnosis.findings() if self._finished else self._diagnosis.so_far()

    def _finding(self, row: int | pd.Series) -> Finding:
        findings = self._findings()
        number: Any = row.name if isinstance(row, pd.Series) else getattr(row, "Index", row)
        try:
            return findings[operator.index(number)]
        except (TypeError, IndexError):
            count = counted(len(findings), "finding")
            raise UsageError(f"There is no finding {number!r}: this trace has {count}.") from None

    def _parameters(self) -> tuple[Attachment, ...]:
        known = self._drawn[1].structure.parameters if self._drawn else ()
        return parameters_of(self._diagnosis.replayer.names, known)

    def _raised(self) -> Raised | None:
        return None if self._error is None else Raised.of(self._error)

    def _table(self, build: Callable[[Record], pd.DataFrame]) -> pd.DataFrame:
        if not self._finished:
            return build(self._record)
        if build not in self._tables:
            self._tables[build] = build(self._record)
        return self._tables[build].copy()

    def _require_finished(self, member: str) -> None:
        if not self._finished:
            raise UsageError(f"trace.{member} is there once the run has ended.")
