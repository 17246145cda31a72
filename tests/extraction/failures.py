"""Runs a reproducer's script in this process, which is a hundred times faster than a new one."""

import runpy
import traceback

import pytest
import torch

from tensorscope.api.trace import run_of
from tensorscope.extraction.reproducing import confirmation
from tensorscope.extraction.reproducing.planning import plan
from tensorscope.session.reproducer import reproducible_finding


def run_in_process(trace, directory, row=None):
    """The script's text and its error, having checked that it would be confirmed."""
    run = run_of(trace)
    found = reproducible_finding(run, None if row is None else run.findings()[row])
    reproducer = plan(run.require_replayer(), found, trace.error)
    confirmation.reproducer_folder(directory).write(reproducer.files)
    text = reproducer.files.source
    with torch.random.fork_rng(), pytest.raises(Exception) as raised:  # noqa: PT011
        runpy.run_path(str(directory / "repro.py"))
    message = "".join(traceback.format_exception_only(raised.value))
    assert reproducer.failure.search(message), f"{text}\n{message}\n{trace.error!r}"
    assert len(text.splitlines()) < 40, text
    return text, raised.value
