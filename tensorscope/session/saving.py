"""Writes a run to a file, and reads it back."""

import os
from pathlib import Path

from tensorscope.errors import warn
from tensorscope.graph.attributes import attributes_of
from tensorscope.record.file.container import SUFFIX
from tensorscope.record.file.reading import read
from tensorscope.record.file.writing import Describers, write
from tensorscope.record.graph import Attachment
from tensorscope.record.paths import file_to_write
from tensorscope.session.run import Run, opened_from
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.source import excerpt


def save_run(run: Run, path: str | os.PathLike[str], measured: tuple[Attachment, ...]) -> Path:
    """The parameters in `measured` keep the statistics that they have."""
    run.require_finished("save")
    file = file_to_write(path, f"run{SUFFIX}")
    for note in write(
        file, run.to_contents(measured), Describers(excerpt, attributes_of, describe)
    ):
        warn(note)
    return file


def open_run(file: Path) -> Run:
    return Run.saved(read(file), opened_from(file))
