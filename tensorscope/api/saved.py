"""Traces in files."""

import os

from tensorscope.api.job_trace import JobTrace
from tensorscope.api.trace import Trace
from tensorscope.record.file.container import file_path
from tensorscope.session.saved_job import SavedJob
from tensorscope.session.saving import open_run
from tensorscope.session.workspace import workspace


def open(path: str | os.PathLike[str]) -> Trace:
    """Open what `trace.save` wrote. It needs no model, and runs no code from the file.

    >>> ts.open("failure.tscope").findings

    Args:
        path: A `.tscope` file, or a directory that a watch saved in.

    Returns:
        The trace. For a directory, a `JobTrace` of the latest job there, its ranks merged.

    Raises:
        LoadError: The file is missing, is damaged, is not a trace, or needs a newer release.
    """
    file = file_path(path)
    trace = JobTrace(SavedJob(file)) if os.path.isdir(file) else Trace(open_run(file))
    return workspace.announce(trace)
