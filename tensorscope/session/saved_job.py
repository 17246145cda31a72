"""The traces that the ranks of one job saved, read and merged."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tqdm.auto import tqdm

from tensorscope.errors import UsageError
from tensorscope.record.file.contents import Contents
from tensorscope.record.file.directory import latest_job
from tensorscope.record.file.reading import read
from tensorscope.record.steps import Gap
from tensorscope.session.run import Run, opened_from
from tensorscope.training.distributed import ranks as comparing
from tensorscope.training.distributed.merged_findings import MergedFinding, merged


class SavedJob:
    """What the latest job saved in a directory: a failure, its watch's findings, or both.

    Attributes:
        ranks: What each rank that left a file saved: its trace or, if none has one, its findings.
        origins: The ranks where the fault began, the earliest first.
        findings: Those of the failure and then the watch's, each with the ranks that had it.
        run: That of the first origin, or else of the lowest rank, with the whole job's findings
            and gaps.
    """

    def __init__(self, directory: Path) -> None:
        listing = latest_job(directory)
        self.has_failed = bool(listing.traces)
        self._files = listing.traces or listing.findings
        self.ranks = _read_all(self._files)
        self._watches = _read_all(listing.findings) if self.has_failed else self.ranks
        self.origins = comparing.origin_ranks(self.ranks) if self.has_failed else []
        shown = self.origins[0] if self.origins else min(self.ranks)
        contents = self.ranks[shown]
        self.world_size = contents.provenance.world_size
        self.findings = self._findings_beside(shown)
        name = contents.name + f", rank {shown}" * (self.world_size > 1 and self.has_failed)
        gaps = [*contents.record.gaps, *self._gaps_beside(shown), *listing.gaps]
        record = replace(contents.record, notes=[*contents.record.notes, *listing.notes], gaps=gaps)
        findings = [row.finding for row in self.findings]
        whole = replace(contents, name=name, record=record, findings=findings)
        self.run = Run.saved(whole, opened_from(self._files[shown]))

    @functools.cached_property
    def summary(self) -> str:
        """Which ranks the fault began on, and which only received it."""
        if not self.has_failed:
            return "No iteration failed on a rank that left a file."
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

    def _findings_beside(self, shown: int) -> list[MergedFinding]:
        """Of a failure only the shown rank's errors count, since the others may only echo them."""
        traces = {n: self.ranks[n].findings for n in (shown, *self.ranks) if self.has_failed}
        rows = {x.fault: x for x in merged(traces) if shown in x.ranks}
        for row in merged({rank: x.findings for rank, x in self._watches.items()}):
            found = rows[row.fault].finding if row.fault in rows else row.finding
            if self.world_size > 1:
                where = f"Found on {comparing.ranks_text(row.ranks)}."
                found = replace(found, details=f"{found.details} {where}")
            rows[row.fault] = row._replace(finding=found)
        return list(rows.values())

    def _gaps_beside(self, shown: int) -> Iterator[Gap]:
        ranks_with: dict[Gap, set[int]] = {}
        for rank, contents in (*self.ranks.items(), *self._watches.items()):
            for gap in (x for x in contents.record.gaps if x not in self.ranks[shown].record.gaps):
                ranks_with.setdefault(gap, set()).add(rank)
        for gap, ranks in ranks_with.items():
            where = f"On {comparing.ranks_text(sorted(ranks))}: " * (self.world_size > 1)
            yield replace(gap, text=where + gap.text)
        if missing := [rank for rank in range(self.world_size) if rank not in self.ranks]:
            yield Gap("missing", f"There is no trace of {comparing.ranks_text(missing)}.")


def _read_all(files: dict[int, Path]) -> dict[int, Contents]:
    bar = tqdm(files.items(), "Reading ranks", delay=2, leave=False, disable=None)
    return {rank: read(file) for rank, file in bar}
