"""Finds the files of the latest failure in a directory that many jobs may have saved in."""

import os
from dataclasses import dataclass
from pathlib import Path

from tensorscope.errors import LoadError
from tensorscope.record.file.container import SUFFIX
from tensorscope.record.file.contents import Provenance
from tensorscope.record.file.reading import read_provenance
from tensorscope.record.notation import counted
from tensorscope.record.steps import Gap


@dataclass(frozen=True)
class JobFiles:
    """The files of one job in a directory, and what else lay there."""

    files: dict[int, Path]  # by rank, in order
    notes: list[str]
    gaps: list[Gap]


def latest_job(directory: Path) -> JobFiles:
    """Times come from the files' headers, so copying the directory changes nothing."""
    found: dict[Path, Provenance] = {}
    unreadable: list[str] = []
    for path in _traces_in(directory):
        try:
            found[path] = read_provenance(path)
        except LoadError as error:
            unreadable.append(str(error))
    if not found:
        raise LoadError(next(iter(unreadable), f"{directory} holds no {SUFFIX} file."))
    by_time = sorted(found, key=lambda path: found[path].time or path.stat().st_mtime)
    latest = found[by_time[-1]]
    files = {
        found[path].rank: path
        for path in by_time
        if (found[path].job, found[path].world_size) == (latest.job, latest.world_size)
    }
    # A file that cannot be read may hold a later failure.
    gaps = [Gap("unreadable", f"A file was left out. {reason}") for reason in unreadable]
    notes = []
    if earlier := len(found) - len(files):
        notes.append(f"This is the latest failure. Left out: {counted(earlier, 'earlier trace')}.")
    return JobFiles(dict(sorted(files.items())), notes, gaps)


def _traces_in(directory: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise LoadError(f"{directory} cannot be read: {error.strerror}.") from error
    return [directory / x for x in names if x.lower().endswith(SUFFIX) and not x.startswith(".")]
