"""The traces that the ranks of one job saved, as one."""

import functools
import operator
from dataclasses import replace
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

from tensorscope.api.trace import Trace
from tensorscope.errors import UsageError
from tensorscope.record.file.directory import latest_job
from tensorscope.record.file.reading import read
from tensorscope.session.run import Run, opened_from
from tensorscope.training.distributed import ranks as comparing
from tensorscope.views import ranks_view


class JobTrace(Trace):
    """What `ts.open` gives for a directory: the trace of the rank where the latest failure was
    born, which also knows the other ranks.

    >>> ts.open("failures").ranks
    """

    def __init__(self, directory: Path) -> None:
        listing = latest_job(directory)
        self._files = listing.files
        files = tqdm(self._files.items(), "Reading ranks", delay=2, leave=False)
        self._ranks = {rank: read(file) for rank, file in files}
        self._born = comparing.births(self._ranks)
        rank = self._born[0] if self._born else min(self._ranks)
        contents = self._ranks[rank]
        self._size = contents.provenance.world_size
        name = f"{contents.name}, rank {rank}" if self._size > 1 else contents.name
        record = replace(contents.record, notes=[*contents.record.notes, *listing.notes])
        shown = replace(contents, name=name, record=record)
        super().__init__(Run.saved(shown, opened_from(self._files[rank])))

    @property
    def rank(self) -> int | None:
        """The rank where the fault was born: the earliest if several, None if no file shows it."""
        return self._born[0] if self._born else None

    @property
    def ranks(self) -> pd.DataFrame:
        """A row per rank. `fault` is "born", "received", "clear" or, with no file, "missing"."""
        return ranks_view.ranks_table(self._ranks, self._born, self._size)

    @property
    def differences(self) -> pd.DataFrame:
        """A row per module call or gradient in which some ranks are unlike the others."""
        return ranks_view.differences_table(self._overview.differences)

    @property
    def notes(self) -> list[str]:
        """Which rank the fault was born on, and what could not be seen or kept there."""
        return [self._overview.verdict] * (self._size > 1) + super().notes

    def of_rank(self, rank: int) -> Trace:
        """The trace that one rank saved.

        >>> trace.of_rank(0).modules
        """
        if not hasattr(rank, "__index__") or (number := operator.index(rank)) not in self._ranks:
            saved = comparing.ranks_text(self._ranks)
            raise UsageError(f"There is no trace of rank {rank!r}, only of {saved}.")
        return Trace(Run.saved(self._ranks[number], opened_from(self._files[number])))

    def __repr__(self) -> str:
        if self._size == 1:
            return super().__repr__()
        return f"{ranks_view.overview_text(self._overview)}\n\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        above = ranks_view.overview_html(self._overview) if self._size > 1 else ""
        return above + super()._repr_html_()

    @functools.cached_property
    def _overview(self) -> ranks_view.Overview:
        verdict = comparing.verdict(self._ranks, self._born, self._size)
        differences = comparing.differences(self._ranks, self._born)
        return ranks_view.Overview(verdict, self.ranks, differences)
