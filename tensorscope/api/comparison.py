"""Two models, or two traces, side by side."""

import functools
import numbers
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd

from tensorscope.api import saved
from tensorscope.api.compared import announce_compared
from tensorscope.api.graph import Graph
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import Trace, run_of
from tensorscope.comparison.error_graph import error_graph
from tensorscope.comparison.matching.name_mapping import NameMap
from tensorscope.comparison.options import ComparisonOptions
from tensorscope.comparison.result import Result, Row
from tensorscope.errors import UsageError
from tensorscope.loading.sources import Loaded, Source, load_untrusted
from tensorscope.record.file.container import SUFFIX
from tensorscope.session.comparing import compare_loaded, compare_runs
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.views.reports.comparison import comparison_report
from tensorscope.views.tables.comparison_tables import rows_table, unpaired_table

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Comparison:
    """Where two models diverge. `ts.compare` makes one. It holds neither model.

    >>> diff = ts.compare(model, "model.onnx", x)
    >>> diff.first.module
    """

    def __init__(self, result: Result) -> None:
        self._result = result

    @property
    def first(self) -> Row | None:
        """The first row that adds error of its own, or where a side crashed. Else None."""
        return self._result.first

    @property
    def table(self) -> pd.DataFrame:
        """A row per paired tensor, in the order in which the reference made them."""
        return rows_table(self._result.rows)

    @property
    def unpaired(self) -> pd.DataFrame:
        """A row per module or output that was not compared, with the reason."""
        return unpaired_table(self._result.unpaired)

    @property
    def notes(self) -> list[str]:
        """What else bears on the result: train mode, other weights, what was not checked."""
        caveats = (x.text for x in self._result.caveats if x.kind != "unpaired")
        return [*self._result.notes, *caveats]

    @property
    def error(self) -> BaseException | None:
        """The exception of a side that crashed, or None."""
        return self._result.error

    @property
    def failing_input(self) -> Arguments | None:
        """The made-up `(args, kwargs)` on which an export differs, if it agrees on yours."""
        return self._result.other_inputs.arguments if self._result.other_inputs else None

    @functools.cached_property
    def graph(self) -> Graph:
        """The reference's graph, coloured by relative error, with `first` marked.

        >>> diff.graph
        """
        return Graph(*error_graph(self._result))

    def plot(self) -> "Figure":
        """Draw the error along the rows, in total and new.

        Returns:
            A Plotly figure, with `first` marked.

        >>> diff.plot()
        """
        from tensorscope.views.figures.comparison_figure import comparison_figure

        return comparison_figure(self._result)

    def worst(self, n: int = 5) -> pd.DataFrame:
        """Rank the rows by the error that each adds.

        >>> diff.worst(3)[["module", "op", "new_error"]]

        Args:
            n: The most rows to return. Those that add no error are left out.

        Returns:
            Rows of `table`, with their index there. Those with a `harm` come first, by that; then
            the other `new` rows, and then the rest, each by `new_error`.
        """
        if isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 0:
            raise UsageError(f"`n` is a number of rows, from 0 up, not {n!r}.")
        return self.table.iloc[self._result.worst(int(n))]

    def assert_close(self) -> None:
        """Fail a test unless every output was compared, and all is within the tolerance.

        >>> ts.compare(model, "model.onnx", x).assert_close()

        Raises:
            AssertionError: The two diverge, a side crashed, rounding has put an output outside the
                tolerance, or an output was not checked. The message is the full report.
        """
        __tracebackhide__ = True
        if self._result.verdict.level != "good":
            raise AssertionError(repr(self))

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "A comparison is neither true nor false. To fail unless the two agree, call "
            "`diff.assert_close()`. To see whether they diverge, test `diff.first is not None`."
        )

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
    other_inputs: bool = True,
    gradients: bool = False,
) -> Comparison:
    """Run two models on the same inputs, and find the innermost place that adds error.

    Neither model changes. An ONNX file runs in onnxruntime. Code under `torch.compile` is judged
    on its real outputs. Two traces are compared as they were recorded.

    Args:
        reference: The model that is taken to be right: a scope, or whatever `load` takes. Or a
            trace, or the path of a saved one.
        candidate: The model to check, in any of the same forms. It is a trace only if the
            reference is.
        *args: The positional inputs of both models. Traces take none.
        kwargs: The keyword inputs of both models.
        mapping: For a name in the reference, the candidate's; or that name and a function from
            the candidate's tensor to the reference's layout. `*` stands for one part of a path.
        rtol: An element passes within `atol + rtol * abs(reference)`. By default it follows the
            lowest precision on the way to each tensor: 1e-4 for float32.
        atol: By default `rtol` times the root mean square of the reference's tensor. Offsets and
            small channels are then also judged at their own scale.
        other_inputs: Whether an export that agrees is also tried on other values and sizes.
        gradients: Whether to compare the backward passes too, if the forward passes agree. Two
            traces that both have gradients compare them in any case.

    Returns:
        The comparison. Its headline says where the two diverge, or what was not checked.

    Raises:
        UsageError: An option is wrong, or nothing could be paired.
        ReplayError: A side runs other ops at each call.
        Exception: The reference's own, if both models crash.

    >>> ts.compare(model, ts.load(model, dtype="float16"), x).first
    """
    options = ComparisonOptions.parse(mapping, rtol, atol, other_inputs, gradients)
    arguments = call_arguments(args, kwargs)
    reference, candidate = _opened(reference), _opened(candidate)
    if isinstance(reference, Trace) and isinstance(candidate, Trace):
        if any(arguments):
            raise UsageError(
                "Two traces are compared as they were recorded, so they take no inputs."
            )
        result = compare_runs(run_of(reference), run_of(candidate), options)
    elif isinstance(reference, Trace) or isinstance(candidate, Trace):
        raise UsageError(
            "A trace can be compared only with another trace. Trace the model too, or pass both "
            "models and their inputs."
        )
    else:
        budgets = [x.budget for x in (reference, candidate) if isinstance(x, Scope)]
        sides = loaded_side(reference), loaded_side(candidate)
        result = compare_loaded(*sides, arguments, options, budgets)
    return announce_compared(Comparison(result), reference, candidate)


def result_of(diff: Comparison) -> Result:
    """The engine's side of a comparison."""
    return diff._result  # noqa: SLF001


def _opened(side: Scope | Trace | Source) -> Scope | Trace | Source:
    is_saved = isinstance(side, str | os.PathLike) and os.fspath(side).lower().endswith(SUFFIX)
    return saved.open(side) if is_saved else side  # type: ignore[arg-type]


def call_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Arguments:
    """The inputs of both models, checked."""
    if not isinstance(kwargs, Mapping | None):
        raise UsageError("`kwargs` is a dict of the models' keywords, as in kwargs={'mask': m}.")
    return args, dict(kwargs or {})


def loaded_side(side: Scope | Source) -> Loaded:
    """One of the two models, loaded if it is no scope."""
    return setup_of(side).loaded if isinstance(side, Scope) else load_untrusted(side)
