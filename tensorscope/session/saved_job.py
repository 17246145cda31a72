"""The traces that the ranks of one job saved, read and merged."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tqdm.auto import tqdm

from tensorscope.errors import UsageError
from tensorscope.record.file.directory import latest_job
from tensorscope.record.file.reading import read
from tensorscope.record.steps import Gap
from tensorscope.session.run import Run, opened_from
from tensorscope.training.distributed import ranks as comparing


class SavedJob:
    """The latest failure in a directory.

    Attributes:
        ranks: What each rank that left a file saved.
        origins: The ranks where the fault began, the earliest first.
        run: That of the first of those, or else of the lowest rank, with the whole job's gaps.
    """

    def __init__(self, directory: Path) -> None:
        listing = latest_job(directory)
        self._files = listing.files
        files = tqdm(self._files.items(), "Reading ranks", delay=2, leave=False)
        self.ranks = {rank: read(file) for rank, file in files}
        self.origins = comparing.origin_ranks(self.ranks)
        shown = self.origins[0] if self.origins else min(self.ranks)
        contents = self.ranks[shown]
        self.world_size = contents.provenance.world_size
        name = f"{contents.name}, rank {shown}" if self.world_size > 1 else contents.name
        gaps = [*contents.record.gaps, *self._gaps_beside(shown), *listing.gaps]
        record = replace(contents.record, notes=[*contents.record.notes, *listing.notes], gaps=gaps)
        merged = replace(contents, name=name, record=record)
        self.run = Run.saved(merged, opened_from(self._files[shown]))

    @functools.cached_property
    def summary(self) -> str:
        """Which ranks the fault began on, and which only received it."""
        return comparing.verdict(self.ranks, self.origins, self.world_size)

    @functools.cached_property
    def differences(self) -> list[comparing.Difference]:
        return comparing.differences(self.ranks, self.origins)

    def role(self, rank: int) -> str:
        return comparing.role(rank, self.ranks, self.origins)

    def run_of_rank(self, rank: int) -> Run:
        if not hasattr(rank, "__index__") or (number := operator.index(rank)) not in self.ranks:
            saved = comparing.ranks_text(self.ranks)
            raise UsageError(f"There is no trace of rank {rank!r}, only of {saved}.")
        return Run.saved(self.ranks[number], opened_from(self._files[number]))

    def _gaps_beside(self, shown: int) -> Iterator[Gap]:
        ranks_with: dict[Gap, list[int]] = {}
        for rank, contents in self.ranks.items():
            for gap in contents.record.gaps if rank != shown else ():
                ranks_with.setdefault(gap, []).append(rank)
        for gap, ranks in ranks_with.items():
            yield replace(gap, text=f"On {comparing.ranks_text(ranks)}: {gap.text}")
        if missing := [rank for rank in range(self.world_size) if rank not in self.ranks]:
            yield Gap("missing", f"There is no trace of {comparing.ranks_text(missing)}.")
