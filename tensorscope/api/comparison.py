"""Two models, or two traces, side by side."""

import functools
import math
import numbers
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from tensorscope.api import saved
from tensorscope.api.graph import Graph
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.error_graph import error_graph
from tensorscope.comparison.matching.name_mapping import NameLink, NameMap, parse_mapping
from tensorscope.comparison.of_models import Backend, compare_models
from tensorscope.comparison.of_traces import RecordedRun, compare_traces
from tensorscope.comparison.result import Result, Row
from tensorscope.errors import UsageError
from tensorscope.hooks.kept import DEFAULT_BUDGET
from tensorscope.loading.placement import placed_inputs
from tensorscope.loading.sources import Loaded, Source, load_source
from tensorscope.record.file.container import SUFFIX
from tensorscope.session.workspace import workspace
from tensorscope.tracing.module_names import argument_names
from tensorscope.tracing.observer import Arguments
from tensorscope.views.reports.comparison import comparison_report
from tensorscope.views.tables.comparison_tables import rows_table, unpaired_table

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Comparison:
    """Where two models part. `ts.compare` makes one. It holds no tensor and neither model.

    >>> diff = ts.compare(model, "model.onnx", x)
    >>> diff.first.module
    """

    def __init__(self, result: Result) -> None:
        self._result, self._rows = result, result.rows

    @property
    def first(self) -> Row | None:
        """The first row that adds error of its own, or where a side crashed. Else None."""
        return self._result.first

    @property
    def table(self) -> pd.DataFrame:
        """A row per paired tensor, in the order in which the reference made them."""
        return rows_table(self._rows)

    @property
    def unpaired(self) -> pd.DataFrame:
        """A row per module or output that was not compared, with the reason."""
        return unpaired_table(self._result.unpaired)

    @property
    def notes(self) -> list[str]:
        """What else bears on the result: train mode, other weights, what could not be judged."""
        return list(self._result.notes)

    @property
    def error(self) -> BaseException | None:
        """The exception of a side that crashed, or None."""
        return self._result.error

    @functools.cached_property
    def graph(self) -> Graph:
        """The reference's graph, coloured by relative error, with `first` marked.

        >>> diff.graph
        """
        return Graph(*error_graph(self._result))

    def plot(self) -> "Figure":
        """A Plotly figure of the error along the rows, in all and new.

        >>> diff.plot()
        """
        from tensorscope.views.figures.comparison_figure import comparison_figure

        return comparison_figure(self._result)

    def __repr__(self) -> str:
        return comparison_report(self._result).text()

    def _repr_html_(self) -> str:
        return comparison_report(self._result).html()


def compare(
    reference: Scope | Trace | Source,
    candidate: Scope | Trace | Source,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    mapping: NameMap | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Run two models on the same inputs, and find the innermost place that adds error.

    A side is a scope or whatever `load` takes, and an ONNX file runs in onnxruntime. Two traces
    are compared as they were recorded, with no inputs. `mapping` gives the candidate's name for
    one of the reference's, or that name and a function to the reference's layout.

    >>> ts.compare(model, ts.load(model, dtype="float16"), x).first
    """
    links, rtol, atol = parse_mapping(mapping), _tolerance("rtol", rtol), _tolerance("atol", atol)
    if not isinstance(kwargs, Mapping | None):
        raise UsageError("`kwargs` is a dict of the models' keywords, as in kwargs={'mask': m}.")
    arguments = (args, dict(kwargs or {}))
    reference, candidate = _opened(reference), _opened(candidate)
    if isinstance(reference, Trace) or isinstance(candidate, Trace):
        result = _compare_traces(reference, candidate, arguments, links, rtol, atol)
    else:
        budgets = [x.budget for x in (reference, candidate) if isinstance(x, Scope)]
        ours, theirs = _loaded(reference), _loaded(candidate)
        sides = _side(ours, theirs, arguments), _side(theirs, ours, arguments)
        result = compare_models(*sides, links, rtol, atol, _budget(budgets))
    return workspace.announce(Comparison(result))


def result_of(diff: Comparison) -> Result:
    """The engine's side of a comparison."""
    return diff._result


def _opened(side: Scope | Trace | Source) -> Scope | Trace | Source:
    is_saved = isinstance(side, str | os.PathLike) and os.fspath(side).lower().endswith(SUFFIX)
    return saved.open(side) if is_saved else side  # type: ignore[arg-type]


def _tolerance(name: str, given: object) -> float | None:
    if given is None:
        return None
    if not (isinstance(given, numbers.Real) and 0 <= float(given) < math.inf):
        raise UsageError(f"`{name}` is a number from 0 up, not {given!r}.")
    return float(given)


def _budget(budgets: list[int]) -> int:
    """A budget that was set, on either side, beats the default of the other."""
    return min((x for x in budgets if x != DEFAULT_BUDGET), default=DEFAULT_BUDGET)


def _loaded(side: Scope | Source) -> Loaded:
    return (
        setup_of(side).loaded if isinstance(side, Scope) else load_source(side, None, None, False)
    )


def _side(loaded: Loaded, other: Loaded, arguments: Arguments) -> Backend:
    if (file := loaded.onnx) is None:
        return TorchBackend(_title(loaded), loaded.model, loaded.prepare(arguments))
    from tensorscope.comparison.backends.onnx_file import OnnxBackend

    if file.dtype is not None or (file.device is not None and file.device.type != "cpu"):
        raise UsageError(
            f"{file.name} is compared as onnxruntime runs it on the CPU, so it takes no dtype or "
            "device. Pass its path, or pass scope.model to compare the PyTorch translation."
        )
    args, kwargs = placed_inputs(arguments, None, None)
    names = [""] * len(args) if other.onnx else argument_names(other.model, len(args))
    return OnnxBackend(file.path, file.contents, [*zip(names, args, strict=True), *kwargs.items()])


def _title(loaded: Loaded) -> str:
    asked = [str(x).removeprefix("torch.") for x in (loaded.dtype, loaded.device) if x is not None]
    return f"{loaded.name} ({', '.join(asked)})" if asked else loaded.name


def _compare_traces(
    reference: object,
    candidate: object,
    arguments: Arguments,
    links: list[NameLink],
    rtol: float | None,
    atol: float | None,
) -> Result:
    if not (isinstance(reference, Trace) and isinstance(candidate, Trace)):
        raise UsageError(
            "A trace can be compared only with another trace. Trace the model too, or pass both "
            "models and their inputs."
        )
    if any(arguments):
        raise UsageError("Two traces are compared as they were recorded, so they take no inputs.")
    runs = run_of(reference), run_of(candidate)
    if not all(run.finished for run in runs):
        raise UsageError("A trace can be compared once its run has ended.")
    ours, theirs = (RecordedRun(x.name, x.record, x.tensors.entries, x.error) for x in runs)
    return compare_traces((ours, theirs), links, rtol, atol)
