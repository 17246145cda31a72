"""Traces in files."""

import os

from tensorscope.api.job_trace import JobTrace
from tensorscope.api.trace import Trace
from tensorscope.record.file.container import file_path
from tensorscope.record.file.reading import read
from tensorscope.session.run import Run, opened_from
from tensorscope.session.workspace import workspace


def open(path: str | os.PathLike[str]) -> Trace:
    """Open what `trace.save` wrote. It needs no model, and runs no code from the file.

    For a directory it gives the latest failure there, as a `JobTrace` with the ranks merged.

    >>> ts.open("failure.tscope").findings
    """
    file = file_path(path)
    if os.path.isdir(file):
        return workspace.announce(JobTrace(file))
    return workspace.announce(Trace(Run.saved(read(file), opened_from(file))))
