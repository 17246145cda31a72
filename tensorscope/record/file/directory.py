"""Finds the files of the latest job in a directory that many jobs may have saved in."""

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
    """The files of one job in a directory, by rank and in order, and what else lay there."""

    traces: dict[int, Path]
    findings: dict[int, Path]  # of its watch, which has them whether or not an iteration failed
    notes: list[str]
    gaps: list[Gap]


def latest_job(directory: Path) -> JobFiles:
    """Times come from the files' headers, so copying the directory changes nothing."""
    found, unreadable = _headers(directory)
    if not found:
        raise LoadError(next(iter(unreadable), f"{directory} holds no {SUFFIX} file."))
    by_time = sorted(found, key=lambda path: found[path].time or path.stat().st_mtime)
    latest = found[by_time[-1]]
    traces: dict[int, Path] = {}
    findings: dict[int, Path] = {}
    for path in sorted(by_time, key=lambda path: found[path].rank):
        if (found[path].job, found[path].world_size) == (latest.job, latest.world_size):
            (findings if found[path].findings_only else traces)[found[path].rank] = path
    # A file that cannot be read may hold a later failure.
    gaps = [Gap("unreadable", f"A file was left out. {reason}") for reason in unreadable]
    notes = []
    if earlier := len(found) - len(traces) - len(findings):
        what = "failure" if traces else "watch"
        notes.append(f"This is the latest {what}. Left out: {counted(earlier, 'earlier trace')}.")
    return JobFiles(traces, findings, notes, gaps)


def has_findings_of(directory: Path, job: str) -> bool:
    """Whether any rank of this job has saved its watch's findings there."""
    found = (
        _headers(directory)[0] if os.path.isdir(directory) and os.access(directory, os.R_OK) else {}
    )
    return any(x.findings_only and x.job == job for x in found.values())


def _headers(directory: Path) -> tuple[dict[Path, Provenance], list[str]]:
    """And why each of the other files could not be read."""
    found, unreadable = {}, []
    for path in _traces_in(directory):
        try:
            found[path] = read_provenance(path)
        except LoadError as error:
            unreadable.append(str(error))
    return found, unreadable


def _traces_in(directory: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise LoadError(f"{directory} cannot be read: {error.strerror}.") from error
    return [directory / x for x in names if x.lower().endswith(SUFFIX) and not x.startswith(".")]
