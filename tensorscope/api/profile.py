"""Where the time and the memory of one call go."""

import functools
from typing import TYPE_CHECKING

import pandas as pd

from tensorscope.api.graph import Graph
from tensorscope.api.source import SourceView
from tensorscope.errors import UsageError
from tensorscope.profiling.graph import cost_graph
from tensorscope.record.notation import listed
from tensorscope.session.profiling import Profiled
from tensorscope.views.profile_source import profile_listing
from tensorscope.views.profile_text import MEASURES
from tensorscope.views.reports.parts import PlainText
from tensorscope.views.reports.profile import profile_report
from tensorscope.views.tables import profile_tables

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Profile:
    """The time, FLOPs and memory of one call. `scope.profile` makes one. It holds no activation.

    A number that was not measured is None, or missing in a table, and `gaps` says why.

    >>> profile = scope.profile(ids, backward=True)
    >>> profile.lines.nlargest(5, "seconds")
    """

    def __init__(self, profiled: Profiled) -> None:
        self._profiled, self._found = profiled, profiled.found

    @property
    def seconds(self) -> float | None:
        """The median time of a plain forward call, with no tracer."""
        return self._found.seconds

    @property
    def backward_seconds(self) -> float | None:
        """The same for the backward pass."""
        return self._found.backward_seconds

    @property
    def flops(self) -> int | None:
        """2 for each multiply-add of the forward's matrix products, convolutions and attention."""
        return self._found.flops

    @property
    def backward_flops(self) -> int | None:
        """The same for the backward pass, with what checkpoints compute again."""
        return self._found.backward_flops

    @property
    def saved_bytes(self) -> int | None:
        """The storages that autograd keeps for the backward pass, each once, parameters aside."""
        return self._found.saved_bytes

    @property
    def peak_bytes(self) -> int | None:
        """The most memory that the pass holds at once, on top of the weights and the inputs."""
        return self._found.peak_bytes

    @property
    def parameter_bytes(self) -> int:
        """The size of the weights, with tied ones counted once."""
        return self._found.parameter_bytes

    @property
    def modules(self) -> pd.DataFrame:
        """A row per module, for all its calls and the modules inside. "" is the whole call."""
        return profile_tables.modules_table(self._found)

    @property
    def lines(self) -> pd.DataFrame:
        """A row per source line. Each cost is at its innermost line outside torch."""
        return profile_tables.lines_table(self._found)

    @property
    def steps(self) -> pd.DataFrame:
        """A row per step, with the cost of its backward beside its own."""
        return profile_tables.steps_table(self._found)

    @property
    def memory(self) -> pd.DataFrame:
        """A row per step and per step's backward, in order, with the memory in use."""
        return profile_tables.memory_table(self._found)

    @property
    def alive(self) -> pd.DataFrame:
        """A row per block of memory that is alive at the peak, the largest first."""
        return profile_tables.alive_table(self._found)

    @functools.cached_property
    def graph(self) -> Graph:
        """The call's graph, to be coloured by time, backward time, FLOPs or saved bytes."""
        return Graph(cost_graph(self._found, self._profiled.names), setup=self._profiled.setup)

    @property
    def gaps(self) -> list[str]:
        """What could not be measured, such as the FLOPs of a custom kernel."""
        return [gap.text for gap in self._found.record.gaps]

    @property
    def notes(self) -> list[str]:
        """What else bears on the numbers."""
        return list(self._found.record.notes)

    def report(self) -> str:
        """The totals, the modules and lines that cost most, and what is alive at the peak.

        Returns:
            The report as plain text.

        >>> print(profile.report())
        """
        return PlainText(profile_report(self._found).text())

    def source(self, libraries: bool | None = None) -> SourceView:
        """Show the source that ran, each line with its cost and that of the calls that it makes.

        Args:
            libraries: Whether to show installed and generated code too. By default, only if none
                of your own ran.

        Returns:
            A view that a notebook displays and `print` writes as text.

        >>> profile.source()
        """
        return SourceView(self._found.name, profile_listing(self._found, libraries))

    def plot(self, by: str = "seconds") -> "Figure":
        """Draw the modules and their ops as an icicle, or the memory over the pass.

        Args:
            by: The column that sizes the tiles at first: "seconds", "backward_seconds", "flops",
                "backward_flops", "saved_bytes" or "bytes_at_peak". "memory" draws the memory in
                use at each step instead, above what is alive at the peak.

        Returns:
            A Plotly figure. In an icicle, a click drills into a tile.

        Raises:
            UsageError: There is no such column.

        >>> profile.plot("memory")
        """
        from tensorscope.views.figures import profile_figure

        if by == "memory":
            return profile_figure.memory_figure(self._found)
        if by not in list(MEASURES):
            choices = listed(map(repr, [*MEASURES, "memory"]), "or", 7)
            raise UsageError(f"A profile is plotted by {choices}, not by {by!r}.")
        return profile_figure.icicle_figure(self._found, by)

    def __repr__(self) -> str:
        return profile_report(self._found).text()

    def _repr_html_(self) -> str:
        return profile_report(self._found).html()


def profiled_of(profile: Profile) -> Profiled:
    """The engine's side of a profile."""
    return profile._profiled  # noqa: SLF001
