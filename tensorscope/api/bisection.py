"""The fewest modules to leave in float or uncompiled."""

import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from tensorscope.api.compared import announce_compared
from tensorscope.api.comparison import call_arguments, loaded_side
from tensorscope.api.scope import Scope
from tensorscope.api.trace import Trace
from tensorscope.comparison.bisection.plan import Plan
from tensorscope.errors import UsageError
from tensorscope.loading.sources import Source
from tensorscope.session.bisecting import bisect_loaded
from tensorscope.views.reports.bisection import bisection_report
from tensorscope.views.tables.comparison_tables import plan_table

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Bisection:
    """What to leave as it is in the reference. `ts.bisect` makes one. It holds neither model.

    >>> plan = ts.bisect("model.onnx", "int8.onnx", x, target=0.01)
    >>> quantize_dynamic("model.onnx", "int8.onnx", nodes_to_exclude=plan.nodes)
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def modules(self) -> list[str]:
        """The reference's paths, the most harmful first. For ONNX, the modules of the `nodes`."""
        return self._plan.modules

    @property
    def nodes(self) -> list[str]:
        """For `nodes_to_exclude` or `node_block_list`. Empty for PyTorch models."""
        return self._plan.nodes

    @property
    def error(self) -> float:
        """The outputs' relative error in a run with the plan. Above `target` if none meets it."""
        return self._plan.error

    @property
    def original_error(self) -> float:
        """The outputs' relative error of the candidate as it is."""
        return self._plan.original_error

    @property
    def target(self) -> float:
        """The error that was asked for."""
        return self._plan.target

    @property
    def table(self) -> pd.DataFrame:
        """A row per module or ONNX layer that was looked at, those of the plan first."""
        return plan_table(self._plan.rows)

    @property
    def notes(self) -> list[str]:
        """What else bears on the plan, such as outputs that do not count."""
        return list(self._plan.notes)

    def plot(self) -> "Figure":
        """Draw the error against the number of modules or nodes that are left as in the reference.

        Returns:
            A Plotly figure, with the target as a line.

        >>> plan.plot()
        """
        from tensorscope.views.figures.bisection_figure import bisection_figure

        return bisection_figure(self._plan)

    def __repr__(self) -> str:
        return bisection_report(self._plan).text()

    def _repr_html_(self) -> str:
        return bisection_report(self._plan).html()


def bisect(
    reference: Scope | Source,
    candidate: Scope | Source,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    target: float = 0.01,
) -> Bisection:
    """Find the fewest modules to leave in float or uncompiled, so that the error meets a target.

    The plan is confirmed by a run. Neither model changes.

    Args:
        reference: The model that is taken to be right: a scope, or whatever `load` takes. For an
            ONNX candidate, the float file that it was made from.
        candidate: A quantised, half-precision or compiled copy, in any of the same forms.
        *args: The positional inputs of both models.
        kwargs: The keyword inputs of both models.
        target: The most that any output's error may be: the norm of its difference from the
            reference's output, over the norm of that.

    Returns:
        The plan. If none meets the target, its headline says so and it has the closest.

    Raises:
        UsageError: An option is wrong, or the two have no modules or layers in common.
        Exception: A model's own, if it crashes.

    >>> ts.bisect(model, ts.load(model, dtype="bfloat16"), x, target=0.002).modules
    """
    if not (isinstance(target, numbers.Real) and 0 <= float(target) < math.inf):
        raise UsageError(f"`target` is a relative error from 0 up, such as 0.01, not {target!r}.")
    if isinstance(reference, Trace) or isinstance(candidate, Trace):
        raise UsageError("A bisection runs both models, so it takes no trace.")
    sides = loaded_side(reference), loaded_side(candidate)
    plan = bisect_loaded(*sides, call_arguments(args, kwargs), float(target))
    return announce_compared(Bisection(plan), reference, candidate)


def plan_of(bisection: Bisection) -> Plan:
    """The engine's side of a bisection."""
    return bisection._plan  # noqa: SLF001
