"""Writes a run to a file, and reads it back."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorscope.errors import warn
from tensorscope.graph.attributes import attributes_of
from tensorscope.inspection.source.saved import lines_to_save
from tensorscope.record.file.container import SUFFIX
from tensorscope.record.file.contents import SavedLine
from tensorscope.record.file.reading import read
from tensorscope.record.file.writing import Describers, write
from tensorscope.record.findings import Finding
from tensorscope.record.graph import Attachment, Attribute
from tensorscope.record.paths import file_to_write
from tensorscope.record.steps import Gap, Step
from tensorscope.session.run import Run, opened_from
from tensorscope.session.source import listing_of_run
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.source import excerpt

_TAKE_DATA = ("tensor", "as_tensor", "asarray", "new_tensor", "getitem")


def save_run(
    run: Run,
    path: str | os.PathLike[str],
    measured: tuple[Attachment, ...],
    earlier: Sequence[Finding] = (),
    gaps: Sequence[Gap] = (),
) -> Path:
    """The parameters in `measured` keep the statistics that they have. `earlier` has the findings
    of the watch that made the run, and `gaps` what that has left unchecked."""
    run.require_finished("save")
    file, contents = file_to_write(path, f"run{SUFFIX}"), run.to_contents(measured)
    known = {(x.check, x.site) for x in contents.findings}
    findings = [*contents.findings, *(x for x in earlier if (x.check, x.site) not in known)]
    record = replace(contents.record, gaps=list(dict.fromkeys([*contents.record.gaps, *gaps])))
    attributes = attributes_of if run.provenance.iteration is None else _attributes_without_data
    describers = Describers(excerpt, attributes, describe)
    contents = replace(contents, record=record, findings=findings, lines=_lines(run))
    for note in write(file, contents, describers):
        warn(note)
    return file


def open_run(file: Path) -> Run:
    return Run.saved(read(file), opened_from(file))


def _lines(run: Run) -> Sequence[SavedLine]:
    if run.contents is not None:
        return run.contents.lines
    try:
        return list(lines_to_save(listing_of_run(run)))
    except Exception as error:  # a failing job gets one chance to save its trace
        warn(f"The shapes of the source lines could not be saved: {error!r}")
        return ()


def _attributes_without_data(step: Step) -> dict[str, Attribute]:
    """A model that tokenizes for itself has its batch in lists, which a watch is not to save."""
    named = attributes_of(step)
    if step.op not in _TAKE_DATA or (step.op == "getitem" and type(step.args[-1]) is not list):
        return named
    return {name: "<list>" if isinstance(x, tuple) else x for name, x in named.items()}
